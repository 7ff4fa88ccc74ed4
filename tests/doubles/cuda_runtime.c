// As much of libcudart as PyTorch needs to keep its accounts, over traced_cuda.c. Kernels do nothing, and whatever is
// copied from the device is zeros. tests/tools/install_pytorch.py adds the other functions, which only return success.
// Like the real runtime, it finds the driver by dlsym and cuGetProcAddress, and keeps the entry points in its .bss.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#define ENTRIES(X) \
    X(cuInit) X(cuDeviceGetCount) X(cuDeviceGetUuid) X(cuCtxSetCurrent) X(cuDevicePrimaryCtxGetState) \
    X(cuDevicePrimaryCtxRetain) X(cuMemGetInfo) X(cuMemAlloc) X(cuMemFree) X(cuMemAllocAsync) X(cuMemFreeAsync) \
    X(cuMemcpyHtoD) X(cuMemHostAlloc) X(cuMemFreeHost) X(cuMemHostRegister) X(cuMemHostUnregister) \
    X(cuIpcGetMemHandle) X(cuIpcOpenMemHandle) X(cuIpcCloseMemHandle) X(cuPointerGetAttributes) X(cuLaunchKernel) \
    X(cuStreamSynchronize) X(cuStreamBeginCapture) X(cuStreamEndCapture) X(cuGetProcAddress)
#define DECLARE(name) static int (*volatile name)();
ENTRIES(DECLARE)

enum { OUT_OF_MEMORY = 2, ON_HOST = 1, ON_DEVICE = 2, HOST_TO_HOST = 0, HOST_TO_DEVICE = 1, DEVICE_TO_HOST = 2 };
typedef struct { char bytes[64]; } IpcHandle;
typedef struct { unsigned x, y, z; } Dimensions;

static _Thread_local int device;
static _Atomic intptr_t last_id = 0x1000;
static _Atomic uint64_t pool_bytes, pool_peak;
static intptr_t capturing_stream, capture_id;

static void load_driver(void) {
    int (*find)() = dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuGetProcAddress_v2");
#define RESOLVE(name) find(#name, &name, CUDA_MAJOR * 1000, 0ul, NULL);
    ENTRIES(RESOLVE)
    cuGetProcAddress = find;
    cuInit(0);
}

static void start(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load_driver);
}

// Makes this thread's device current, with a context if it has none yet.
static int enter(void) {
    intptr_t context;
    int flags, active;
    start();
    cuDevicePrimaryCtxGetState(device, &flags, &active);
    return active ? cuCtxSetCurrent(device + 1l) : cuDevicePrimaryCtxRetain(&context, device);
}

static int succeed(void) { return 0; }
static int new_id(intptr_t *out) { return *out = last_id += 16, 0; }

// Devices.

int cudaGetDeviceCount(int *out) { return start(), cuDeviceGetCount(out); }
int cudaGetDevice(int *out) { return *out = device, 0; }
int cudaSetDevice(int ordinal) { return device = ordinal, enter(); }
int cudaDriverGetVersion(int *out) { return *out = 13050, 0; }
int cudaRuntimeGetVersion(int *out) { return *out = CUDA_MAJOR * 1000, 0; }
int cudaMemGetInfo(size_t *free, size_t *total) { return enter() ?: cuMemGetInfo(free, total); }
int cudaDeviceSynchronize(void) { return enter() ?: cuStreamSynchronize(NULL); }
int cudaDeviceCanAccessPeer(int *out) { return *out = 0, 0; }
int cudaDeviceGetPCIBusId(char *out, int room, int ordinal) { return snprintf(out, room, "0000:%02x:00.0", ordinal), 0; }
const char *cudaGetErrorString(int error) { return error == OUT_OF_MEMORY ? "out of memory" : "stand-in error"; }
const char *cudaGetErrorName(int error) { return cudaGetErrorString(error); }

// A cudaDeviceProp of CUDA 12 or 13, as 32-bit words. Limits that are not set here are all 2048.
int cudaGetDeviceProperties(uint32_t *words, int ordinal) {
    size_t free;
    start();
    for (int i = 0; i < 250; i++) words[i] = i < 105 ? 0 : 2048;
    strcpy((char *)words, "Stand-in GPU");
    cuDeviceGetUuid(&words[64], ordinal);
    cuMemGetInfo(&free, &words[72]);
    words[74] = 48 << 10;                                // Shared memory of a block.
    words[76] = 65536;                                   // Registers of a block.
    words[77] = 32;                                      // Warp size.
    words[80] = words[81] = words[82] = 1024;            // Threads of a block, in all and in each dimension.
    words[83] = 64;
    words[84] = INT32_MAX, words[85] = words[86] = 65535;  // Grid size.
    words[90] = 8;                                       // Compute capability 8.0.
    words[CUDA_MAJOR < 13 ? 97 : 96] = 108;              // Multiprocessors.
    memcpy(&words[CUDA_MAJOR < 13 ? 146 : 142], (int[3]){ordinal}, 12);  // PCI bus, device and domain.
    return 0;
}

int cudaGetDeviceProperties_v2(uint32_t *words, int ordinal) { return cudaGetDeviceProperties(words, ordinal); }

int cudaDeviceGetAttribute(int *out, int attribute) {
    static const int values[] = {[1] = 1024, [5] = INT32_MAX, [8] = 48 << 10, [10] = 32, [16] = 108, [39] = 2048,
                                 [75] = 8, [97] = 48 << 10, [115] = 1};
    return *out = attribute < sizeof values / sizeof *values ? values[attribute] : 0, 0;
}

int cudaGetDriverEntryPointByVersion(const char *name, void **out, unsigned version, uint64_t flags, int *status) {
    start();
    if (cuGetProcAddress(name, out, version, flags, NULL)) *out = succeed;
    if (status) *status = 0;
    return 0;
}

int cudaGetDriverEntryPoint(const char *name, void **out, uint64_t flags, int *status) {
    return cudaGetDriverEntryPointByVersion(name, out, CUDA_MAJOR * 1000, flags, status);
}

// Memory.

int cudaMalloc(void **out, size_t size) { return enter() ?: size ? cuMemAlloc(out, size) : (*out = NULL, 0); }
int cudaFree(void *address) { return enter() ?: address ? cuMemFree(address) : 0; }
int cudaHostAlloc(void **out, size_t size) { return enter() ?: cuMemHostAlloc(out, size, 0); }
int cudaFreeHost(void *address) { return cuMemFreeHost(address); }
int cudaHostRegister(void *address, size_t size) { return enter() ?: cuMemHostRegister(address, size, 0); }
int cudaHostUnregister(void *address) { return cuMemHostUnregister(address); }
int cudaIpcGetMemHandle(IpcHandle *out, void *address) { return cuIpcGetMemHandle(out, address); }
int cudaIpcOpenMemHandle(void **out, IpcHandle handle, int flags) { return enter() ?: cuIpcOpenMemHandle(out, handle, flags); }
int cudaIpcCloseMemHandle(void *address) { return cuIpcCloseMemHandle(address); }

static uint64_t attribute_of(const void *address, int attribute) {
    uint64_t value = 0;
    start();
    cuPointerGetAttributes(1, &attribute, (void *[]){&value}, address);
    return value;
}

int cudaPointerGetAttributes(struct { int type, device; void *on_device, *on_host; } *out, void *address) {
    out->type = attribute_of(address, 2), out->device = attribute_of(address, 9);
    out->on_device = out->type ? address : NULL, out->on_host = out->type == ON_DEVICE ? NULL : address;
    return 0;
}

int cudaMemcpy(void *to, const void *from, size_t size, int kind) {
    int to_device = attribute_of(to, 2) == ON_DEVICE, from_device = attribute_of(from, 2) == ON_DEVICE;
    if (to_device) return from_device || !size ? 0 : cuMemcpyHtoD(to, from, size);
    return from_device ? memset(to, 0, size) : memcpy(to, from, size), 0;
}

int cudaMemcpyAsync(void *to, const void *from, size_t size, int kind) { return cudaMemcpy(to, from, size, kind); }

int cudaMallocAsync(void **out, size_t size, void *stream) {
    int status = enter() ?: cuMemAllocAsync(out, size, stream);
    if (!status && (pool_bytes += attribute_of(*out, 18)) > pool_peak) pool_peak = pool_bytes;
    return status;
}

int cudaFreeAsync(void *address, void *stream) {
    pool_bytes -= attribute_of(address, 18);
    return cuMemFreeAsync(address, stream);
}

int cudaDeviceGetDefaultMemPool(intptr_t *out) { return *out = 1, 0; }

// 5 and 7 are the bytes reserved and used, 6 and 8 their peaks.
int cudaMemPoolGetAttribute(void *pool, int attribute, uint64_t *out) {
    if (attribute >= 5) *out = attribute % 2 ? pool_bytes : pool_peak;
    return 0;
}

// Kernels.

int cudaLaunchKernel(void) { return enter() ?: cuLaunchKernel(0ul, 1, 1, 1, 1, 1, 1, 0, NULL, NULL, 11l); }
int __cudaLaunchKernel(void) { return cudaLaunchKernel(); }
int cudaLaunchKernelExC(void) { return cudaLaunchKernel(); }
int cudaLaunchHostFunc(void *stream, void (*function)(void *), void *data) { return function(data), 0; }
int cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *out) { return *out = 2, 0; }
int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *out) { return *out = 2, 0; }

int cudaStreamAddCallback(void *stream, void (*function)(void *, int, void *), void *data) {
    return function(stream, 0, data), 0;
}

// Three sizes, then the most threads, the registers, and two versions.
int cudaFuncGetAttributes(void *out) { return memcpy(out, (int[10]){[6] = 1024, 32, 80, 80}, 40), 0; }

// Streams, events and graphs.

int cudaStreamCreate(intptr_t *out) { return enter() ?: new_id(out); }
int cudaStreamCreateWithFlags(intptr_t *out) { return cudaStreamCreate(out); }
int cudaStreamCreateWithPriority(intptr_t *out) { return cudaStreamCreate(out); }
int cudaStreamSynchronize(void *stream) { return cudaDeviceSynchronize(); }
int cudaStreamGetPriority(void *stream, int *out) { return *out = 0, 0; }
int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) { return *least = 0, *greatest = -5, 0; }
int cudaEventCreate(intptr_t *out) { return new_id(out); }
int cudaEventCreateWithFlags(intptr_t *out) { return new_id(out); }
int cudaIpcOpenEventHandle(intptr_t *out) { return new_id(out); }
int cudaEventElapsedTime(float *out) { return *out = 0, 0; }

int cudaStreamBeginCapture(intptr_t stream) {
    return cuStreamBeginCapture(stream, 0) ?: (capturing_stream = stream, new_id(&capture_id));
}

int cudaStreamEndCapture(intptr_t stream, intptr_t *graph) {
    return *graph = capture_id, capture_id = 0, cuStreamEndCapture(stream, graph);
}

int cudaStreamIsCapturing(intptr_t stream, int *out) { return *out = capture_id && stream == capturing_stream, 0; }

int cudaStreamGetCaptureInfo(intptr_t stream, int *status, intptr_t *id, intptr_t *graph) {
    if (id) *id = capture_id;
    if (graph) *graph = capture_id;
    return cudaStreamIsCapturing(stream, status);
}

int cudaStreamGetCaptureInfo_v2(intptr_t stream, int *status, intptr_t *id, intptr_t *graph) {
    return cudaStreamGetCaptureInfo(stream, status, id, graph);
}

int cudaGraphGetNodes(void *graph, void *nodes, size_t *count) { return *count = !nodes, 0; }
int cudaGraphInstantiate(intptr_t *out) { return new_id(out); }
int cudaGraphInstantiateWithFlags(intptr_t *out) { return new_id(out); }
