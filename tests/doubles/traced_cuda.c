// A libcuda that makes the real one's ioctl calls, and tells the stand-in NVML what it holds.
// A context is 100 MiB of its own and a 400 MiB stack block. Over 64 GiB is refused.
// STANDIN_ODD_LAYOUT gives its allocation call a size that no driver has had. STANDIN_FULL refuses a context.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int ioctl(int, unsigned long, void *);

enum { MIB = 1 << 20, ROOT = 0xc1, DEVICE = 0x100, MOST = 1 << 16 };
static int visible[16], count, current;
static uint64_t used[16], sizes[MOST];
static uint32_t handles = 0x1000, stack[16];

static void call(unsigned number, unsigned size, void *fields) {
    ioctl(-4242, 3ul << 30 | (unsigned long)size << 16 | 'F' << 8 | number, fields);
}

static void make(uint32_t parent, uint32_t handle, uint32_t class, void *parameters) {
    uint32_t fields[14] = {ROOT, parent, handle, class};
    memcpy(&fields[4], &parameters, 8);
    fields[10] = class == 0x40 && getenv("STANDIN_FULL") ? 0x51 : 0;
    call(0x2b, getenv("STANDIN_ODD_LAYOUT") ? 56 : 48, fields);
}

static void control(uint32_t command, void *parameters, uint32_t size) {
    uint32_t fields[8] = {ROOT, ROOT, command, 0, 0, 0, size};
    memcpy(&fields[4], &parameters, 8);
    call(0x2a, 32, fields);
}

static void publish(int64_t change) {
    char path[4096], fresh[4096];
    snprintf(path, sizeof path, "%s/usage/%d/%d", getenv("STANDIN_DIR"), visible[current], getpid());
    snprintf(fresh, sizeof fresh, "%s/next%d", getenv("STANDIN_DIR"), getpid());
    FILE *file = fopen(fresh, "w");
    fprintf(file, "%lu", used[current] += change);
    fclose(file);
    rename(fresh, path);
}

static __attribute__((noinline)) uint32_t allocate(uint64_t size) {
    uint64_t parameters[16] = {[8] = size};
    uint32_t handle = ++handles;
    sizes[handle % MOST] = size;
    make(DEVICE + current, handle, 0x40, parameters);
    publish(size);
    return handle;
}

static void release(uint32_t handle, int64_t size) {
    uint32_t fields[4] = {ROOT, 0, handle};
    publish(-size);
    call(0x29, 16, fields);
}

int cuInit(unsigned flags) {
    const char *list = getenv("CUDA_VISIBLE_DEVICES");
    count = 0;
    for (list = list ? list : "0"; *list; list++)
        if (*list != ',') visible[count++] = *list - '0';
    for (int ordinal = 0; ordinal < count; ordinal++) {
        uint32_t info[8] = {0x500 + visible[ordinal], 0, 7 + visible[ordinal]};
        control(0x205, info, sizeof info);
    }
    return flags;
}

int cuDeviceGetCount(int *out) { return *out = count, 0; }
int cuCtxGetDevice(int *out) { return *out = current, 0; }
int cuCtxSetCurrent(intptr_t context) { return current = context - 1, 0; }

int cuDeviceGetUuid(char *uuid, int ordinal) {
    memset(uuid, 0, 16);
    return uuid[3] = visible[ordinal], 0;
}

int cuDevicePrimaryCtxRetain(intptr_t *context, int ordinal) {
    uint32_t instance[16] = {7 + visible[ordinal]};
    *context = (current = ordinal) + 1;
    make(ROOT, DEVICE + ordinal, 0x80, instance);
    uint64_t first[16] = {[8] = 100 * MIB};
    if (getenv("STANDIN_FULL")) return make(DEVICE + ordinal, 1, 0x40, first), 2;
    allocate(100 * MIB);
    stack[ordinal] = allocate(400 * MIB);
    return 0;
}

int cuDevicePrimaryCtxRelease_v2(int ordinal) {
    current = ordinal;
    return release(DEVICE + ordinal, used[ordinal]), 0;
}

int cuMemAlloc_v2(uint64_t *address, size_t size) {
    if (size > 64ul << 30) return 2;
    return *address = (uint64_t)allocate((size + 2 * MIB - 1) / (2 * MIB) * (2 * MIB)) << 40, 0;
}

int cuMemFree_v2(uint64_t address) { return release(address >> 40, sizes[(address >> 40) % MOST]), 0; }
int cuMemcpyHtoD_v2(uint64_t address, const void *source, size_t size) { return !address || !size; }

// The kernel is a number: the MiB that the stack block must grow to. The last argument must arrive too.
int cuLaunchKernel(uint64_t kernel, int a, int b, int c, int d, int e, int f, int g, void *h, void *i, long extra) {
    if (kernel) {
        release(stack[current], sizes[stack[current] % MOST]);
        stack[current] = allocate(kernel * MIB);
    }
    return extra != 11;
}

int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, void *status) {
    return *function = strcmp(name, "cuMemAlloc") ? NULL : (void *)cuMemAlloc_v2, *function ? 0 : 500;
}
