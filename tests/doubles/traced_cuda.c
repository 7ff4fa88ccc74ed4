// A libcuda that makes the real one's ioctl calls, and tells the stand-in NVML what it holds. No kernel runs.
// A context is 100 MiB of its own and a 400 MiB stack block. A device address is a range with no access, as in the
// real driver. A request over 64 GiB is refused, and so is one that takes the process past STANDIN_LIMIT_MIB.
// STANDIN_ODD_LAYOUT gives its allocation call a size that no driver has had. STANDIN_FULL refuses a context.
#define _GNU_SOURCE
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

int ioctl(int, unsigned long, void *);

enum { MIB = 1 << 20, PAGE = 2 * MIB, FIRST_HANDLE = 0x5c000000, MOST = 1 << 16 };
enum { SUBDEVICE = FIRST_HANDLE + 3, DEVICE = FIRST_HANDLE + 0x10 };
enum { INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_INITIALIZED = 3, NOT_FOUND = 500 };
enum { ON_HOST = 1, ON_DEVICE = 2, MANAGED = 3 };

// `handle` is 0 where the memory belongs to something else: a `cuMemCreate`.
static struct range { uint64_t address, size; uint32_t handle, type, ordinal, id; } ranges[MOST];
static struct { uint64_t size; int ordinal; } blocks[MOST];
static int visible[16], active[16], count, latest, range_count;
static _Thread_local int chosen = -1;
// A restore makes a new root handle.
static uint32_t ROOT = 0xc1;
static uint64_t used[16];
static _Atomic uint32_t handles = FIRST_HANDLE + 0x20;
static uint32_t stack[16], range_ids;
static _Atomic int captures, capture_is_spoiled;
// In cuda_checkpoint.c, where that is linked in.
__attribute__((weak, visibility("hidden"))) void serve_checkpoints(void (*)(int));
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

// A thread that has chosen no device follows the latest choice of any thread.
static int current(void) { return chosen < 0 ? latest : chosen; }
static uint64_t whole_pages(uint64_t size) { return (size + PAGE - 1) / PAGE * PAGE; }

static void call(unsigned number, unsigned size, void *fields) {
    ioctl(-4242, 3ul << 30 | (unsigned long)size << 16 | 'F' << 8 | number, fields);
}

static void make(uint32_t parent, uint32_t handle, uint32_t class, void *parameters) {
    uint32_t fields[14] = {ROOT, parent, handle, class == 0x40 && getenv("STANDIN_GB10") ? 0x3e : class};
    memcpy(&fields[4], &parameters, 8);
    fields[10] = class == 0x40 && getenv("STANDIN_FULL") ? 0x51 : 0;
    call(0x2b, getenv("STANDIN_ODD_LAYOUT") ? 56 : 48, fields);
}

static void destroy(uint32_t handle) { call(0x29, 16, (uint32_t[4]){ROOT, 0, handle}); }

static void control(uint32_t object, uint32_t command, void *parameters, uint32_t size) {
    uint32_t fields[8] = {ROOT, object, command, 0, 0, 0, size};
    memcpy(&fields[4], &parameters, 8);
    call(0x2a, 32, fields);
}

static void publish(int ordinal, int64_t change) {
    char path[4096], fresh[4096];
    snprintf(path, sizeof path, "%s/usage/%d/%d", getenv("STANDIN_DIR"), visible[ordinal], getpid());
    snprintf(fresh, sizeof fresh, "%s/next%d", getenv("STANDIN_DIR"), getpid());
    pthread_mutex_lock(&lock);
    FILE *file = fopen(fresh, "w");
    fprintf(file, "%lu", used[ordinal] += change);
    fclose(file);
    rename(fresh, path);
    pthread_mutex_unlock(&lock);
}

static __attribute__((noinline)) uint32_t allocate(int ordinal, uint64_t size) {
    uint64_t parameters[16] = {[8] = size};
    uint32_t handle = ++handles;
    blocks[handle % MOST].size = size;
    blocks[handle % MOST].ordinal = ordinal;
    make(DEVICE + ordinal, handle, 0x40, parameters);
    publish(ordinal, size);
    return handle;
}

static void release(uint32_t handle) {
    publish(blocks[handle % MOST].ordinal, -blocks[handle % MOST].size);
    blocks[handle % MOST].size = 0;
    capture_is_spoiled |= captures > 0;
    destroy(handle);
}

static uint64_t limit(void) {
    const char *mib = getenv("STANDIN_LIMIT_MIB");
    return mib ? strtoull(mib, NULL, 10) * MIB : UINT64_MAX;
}

static int fits(int ordinal, uint64_t size) { return size <= 64ul << 30 && used[ordinal] + size <= limit(); }

static uint64_t reserve(uint64_t size) {
    char *start = mmap(NULL, size + PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) abort();
    char *aligned = (char *)whole_pages((uint64_t)start);
    munmap(start, aligned - start);
    munmap(aligned + size, start + PAGE - aligned);
    return (uint64_t)aligned;
}

static uint64_t remember(uint64_t address, uint64_t size, uint32_t handle, uint32_t type) {
    pthread_mutex_lock(&lock);
    if (range_count == MOST) abort();
    ranges[range_count++] = (struct range){address, size, handle, type, current(), ++range_ids};
    pthread_mutex_unlock(&lock);
    return address;
}

// The range that holds an address, or all zeros.
static struct range find(uint64_t address, int forget) {
    struct range found = {0};
    pthread_mutex_lock(&lock);
    for (int i = range_count; i-- && !found.size;)
        if (address - ranges[i].address < ranges[i].size) {
            found = ranges[i];
            if (forget) ranges[i] = ranges[--range_count];
        }
    pthread_mutex_unlock(&lock);
    return found;
}

// What the driver's own thread does in a process that is checkpointed, or else restored. As in the real driver, it has a
// staging buffer meanwhile. With STANDIN_HOST_COPY it also takes as much host memory as the process had on its GPUs.
static void checkpoint_or_restore(int restoring) {
    static char *copy;
    static uint64_t copied;
    uint32_t staging = handles + 1;
    if (restoring) ROOT++;
    for (int ordinal = 0; restoring && ordinal < count; ordinal++)
        if (active[ordinal]) make(ROOT, DEVICE + ordinal, 0x80, (uint32_t[16]){7 + visible[ordinal]});
    for (uint32_t handle = handles; restoring && handle > FIRST_HANDLE + 0x20; handle--)
        if (blocks[handle % MOST].size)
            make(DEVICE + blocks[handle % MOST].ordinal, handle, 0x40, (uint64_t[16]){[8] = blocks[handle % MOST].size});
    make(DEVICE + latest, staging, 0x40, (uint64_t[16]){[8] = PAGE});
    if (copy) munmap(copy, copied), copy = NULL;
    if (!restoring && getenv("STANDIN_HOST_COPY"))
        copy = mmap(NULL, copied = used[latest], PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    destroy(staging);
    if (!restoring) destroy(ROOT);
}

// Devices and contexts.

int cuInit(unsigned flags) {
    const char *list = getenv("CUDA_VISIBLE_DEVICES");
    count = 0;
    for (list = list ? list : "0"; *list; list++)
        if (*list != ',') visible[count++] = *list - '0';
    for (int ordinal = 0; ordinal < count; ordinal++) {
        uint32_t info[8] = {0x500 + visible[ordinal], 0, 7 + visible[ordinal]};
        control(ROOT, 0x205, info, sizeof info);
        make(DEVICE + ordinal, SUBDEVICE + ordinal, 0x2080, NULL);
    }
    return flags;
}

int cuDeviceGetCount(int *out) { return count ? *out = count, 0 : NOT_INITIALIZED; }
int cuDeviceGet(int *out, int ordinal) { return *out = ordinal, 0; }
int cuCtxGetDevice(int *out) { return *out = current(), 0; }
int cuCtxGetCurrent(intptr_t *out) { return *out = active[current()] ? current() + 1 : 0, 0; }
int cuCtxSetCurrent(intptr_t context) { return latest = chosen = context - 1, 0; }
int cuDevicePrimaryCtxGetState(int ordinal, unsigned *flags, int *out) { return *flags = 0, *out = active[ordinal], 0; }
int cuMemGetInfo_v2(size_t *free, size_t *total) { return *total = limit(), *free = *total - used[current()], 0; }

// Only the clock rate (13) is asked of the kernel each time.
int cuDeviceGetAttribute(int *out, int attribute, int ordinal) {
    if (attribute == 13) control(SUBDEVICE + ordinal, 0x20801002, (uint64_t[2]){0}, 16);
    return *out = attribute == 13, 0;
}

int cuDeviceGetUuid(char *uuid, int ordinal) {
    memset(uuid, 0, 16);
    return uuid[3] = visible[ordinal], 0;
}

int cuDevicePrimaryCtxRetain(intptr_t *context, int ordinal) {
    uint32_t instance[16] = {7 + visible[ordinal]};
    *context = (latest = chosen = ordinal) + 1;
    if (active[ordinal]) return 0;
    make(ROOT, DEVICE + ordinal, 0x80, instance);
    uint64_t first[16] = {[8] = 100 * MIB};
    if (getenv("STANDIN_FULL")) return make(DEVICE + ordinal, 1, 0x40, first), OUT_OF_MEMORY;
    active[ordinal] = 1;
    // A context has some of the host's RAM too, which is not counted.
    if (!getenv("STANDIN_GB10")) make(DEVICE + ordinal, ++handles, 0x3e, (uint64_t[16]){[8] = 8 * MIB});
    allocate(ordinal, 100 * MIB);
    stack[ordinal] = allocate(ordinal, 400 * MIB);
    if (serve_checkpoints) serve_checkpoints(checkpoint_or_restore);
    return 0;
}

int cuDevicePrimaryCtxRelease_v2(int ordinal) {
    latest = chosen = ordinal;
    active[ordinal] = 0;
    publish(ordinal, -used[ordinal]);
    for (int i = 0; i < MOST; i++)
        if (blocks[i].size && blocks[i].ordinal == ordinal) blocks[i].size = 0;
    return destroy(DEVICE + ordinal), 0;
}

// Buffers.

static int new_buffer(uint64_t *address, size_t size) {
    if (!fits(current(), size)) return OUT_OF_MEMORY;
    uint64_t whole = whole_pages(size);
    return *address = remember(reserve(whole), size, allocate(current(), whole), ON_DEVICE), 0;
}

static int free_buffer(uint64_t address) {
    struct range range = find(address, 1);
    if (!range.size) return INVALID_VALUE;
    if (range.handle) release(range.handle);
    return munmap((void *)range.address, whole_pages(range.size));
}

int cuMemAlloc_v2(uint64_t *address, size_t size) { return new_buffer(address, size); }
int cuMemFree_v2(uint64_t address) { return free_buffer(address); }
// The stream-ordered pool keeps nothing that has been freed.
int cuMemAllocAsync(uint64_t *address, size_t size, void *stream) { return new_buffer(address, size); }
int cuMemFreeAsync(uint64_t address, void *stream) { return free_buffer(address); }
int cuMemcpyHtoD_v2(uint64_t address, const void *source, size_t size) { return !address || !size; }

int cuMemcpyBatchAsync_v2(void) { return 0; }

// NVML does not charge the process for it.
int cuMemAllocManaged(void **address, size_t size) {
    *address = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    return remember((uint64_t)*address, size, 0, MANAGED), 0;
}

// Memory that is created and mapped in separate steps, as for PyTorch's expandable segments.

int cuMemGetAllocationGranularity(size_t *out, void *properties, int option) { return *out = PAGE, 0; }
int cuMemAddressReserve(uint64_t *address, size_t size) { return *address = reserve(size), 0; }
int cuMemAddressFree(uint64_t address, size_t size) { return munmap((void *)address, size); }

int cuMemCreate(uint64_t *handle, size_t size, const int properties[4]) {
    return fits(properties[3], size) ? *handle = allocate(properties[3], size), 0 : OUT_OF_MEMORY;
}

int cuMemSetAccess(void) { return 0; }
// vLLM looks these up, and does not call them.
int cuMemExportToShareableHandle(void) { return NOT_FOUND; }
int cuMemImportFromShareableHandle(void) { return NOT_FOUND; }
int cuGetErrorString(int error, const char **out) { return *out = "stand-in error", 0; }
int cuMemRelease(uint64_t handle) { return release(handle), 0; }
int cuMemMap(uint64_t address, size_t size) { return remember(address, size, 0, ON_DEVICE), 0; }

int cuMemUnmap(uint64_t address, size_t size) {
    for (uint64_t done = 0, step; done < size; done += step)
        if (!(step = find(address + done, 1).size)) return INVALID_VALUE;
    return 0;
}

// Pinned host memory.

int cuMemHostRegister_v2(void *address, size_t size) {
    uint32_t fields[12] = {ROOT, DEVICE + current(), ++handles, 0x71};
    memcpy(&fields[8], &(uint64_t){size - 1}, 8);
    call(0x27, 48, fields);
    return remember((uint64_t)address, size, fields[2], ON_HOST), 0;
}

int cuMemHostUnregister(void *address) { return destroy(find((uint64_t)address, 1).handle), 0; }

int cuMemHostAlloc(void **address, size_t size) {
    *address = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    return *address == MAP_FAILED ? OUT_OF_MEMORY : cuMemHostRegister_v2(*address, size);
}

int cuMemFreeHost(void *address) {
    size_t size = find((uint64_t)address, 0).size;
    return cuMemHostUnregister(address), munmap(address, size);
}

// Memory shared with another process. The importer is not charged for it.

typedef struct { uint64_t size, address, pid, on_peer, unused[4]; } IpcHandle;

int cuIpcGetMemHandle(IpcHandle *out, uint64_t address) {
    *out = (IpcHandle){find(address, 0).size, address, getpid()};
    return out->size ? 0 : INVALID_VALUE;
}

int cuIpcOpenMemHandle_v2(uint64_t *address, IpcHandle handle, unsigned flags) {
    uint32_t fields[7] = {ROOT, DEVICE + (handle.on_peer ? !current() : current()), ++handles, 0, whole_pages(handle.size) >> 12};
    call(0x34, 28, fields);
    return *address = remember(reserve(whole_pages(handle.size)), handle.size, fields[2], ON_DEVICE), 0;
}

int cuIpcCloseMemHandle(uint64_t address) { return free_buffer(address); }

// Like the real one, it succeeds with zeros for an address that it does not know.
int cuPointerGetAttributes(unsigned count, const int *attributes, void **values, uint64_t address) {
    struct range range = find(address, 0);
    for (unsigned i = 0; i < count; i++) switch (attributes[i]) {
        case 2: *(uint32_t *)values[i] = range.type == MANAGED ? ON_DEVICE : range.type; break;
        case 8: *(uint32_t *)values[i] = range.type == MANAGED; break;
        case 9: *(uint32_t *)values[i] = range.ordinal; break;
        case 11: case 19: *(uint64_t *)values[i] = range.address; break;
        case 12: *(uint64_t *)values[i] = range.size; break;
        case 18: *(uint64_t *)values[i] = whole_pages(range.size); break;
        case 20: *(uint64_t *)values[i] = range.id; break;
        default: return INVALID_VALUE;
    }
    return 0;
}

// A kernel that the job has compiled for itself.
enum { COMPILED = 1 << 30 };
int cuModuleGetFunction(uint64_t *out) { return *out = COMPILED, 0; }

// Any other kernel is a number: the MiB that the stack block must grow to. The last argument must arrive too.
int cuLaunchKernel(uint64_t kernel, int a, int b, int c, int d, int e, int f, int g, void *h, void *i, long extra) {
    if (kernel == COMPILED) return 0;
    if (kernel) {
        release(stack[current()]);
        stack[current()] = allocate(current(), kernel * MIB);
    }
    return extra != 11;
}

int cuStreamSynchronize(void *stream) { return 0; }

// As in the real driver, freeing memory from any thread during a capture makes the capture fail.
int cuStreamBeginCapture_v2(void *stream, int mode) { return captures++, capture_is_spoiled = 0; }
int cuStreamEndCapture(void *stream, void *graph) { return captures--, capture_is_spoiled ? 901 : 0; }

int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, void *status) {
#define V1(entry) {#entry, entry}
#define V2(entry) {#entry, entry##_v2}
    static const struct { const char *name; void *function; } entries[] = {
        V1(cuInit), V1(cuDeviceGetCount), V1(cuDeviceGet), V1(cuDeviceGetAttribute), V1(cuDeviceGetUuid),
        V1(cuCtxGetCurrent), V1(cuCtxSetCurrent), V1(cuDevicePrimaryCtxGetState), V1(cuDevicePrimaryCtxRetain),
        V2(cuMemGetInfo), V2(cuMemAlloc), V2(cuMemFree), V1(cuMemAllocAsync), V1(cuMemFreeAsync), V2(cuMemcpyHtoD),
        V1(cuMemGetAllocationGranularity), V1(cuMemAddressReserve), V1(cuMemAddressFree), V1(cuMemCreate),
        V1(cuMemRelease), V1(cuMemMap), V1(cuMemUnmap), V2(cuMemHostRegister), V1(cuMemHostUnregister),
        V1(cuMemHostAlloc), V1(cuMemFreeHost), V1(cuIpcGetMemHandle), V2(cuIpcOpenMemHandle), V1(cuIpcCloseMemHandle),
        V1(cuPointerGetAttributes), V1(cuLaunchKernel), V1(cuStreamSynchronize), V2(cuStreamBeginCapture),
        V1(cuStreamEndCapture),
    };
    for (unsigned i = 0; i < sizeof entries / sizeof *entries; i++)
        if (!strcmp(name, entries[i].name)) return *function = entries[i].function, 0;
    return *function = NULL, NOT_FOUND;
}
