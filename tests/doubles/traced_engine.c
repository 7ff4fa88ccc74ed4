// A native inference engine's life, linked to libcuda directly.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stddef.h>
#include <stdint.h>

int cuInit(unsigned), cuDevicePrimaryCtxRetain(void *, int), cuDevicePrimaryCtxRelease_v2(int);
int cuMemAlloc_v2(uint64_t *, size_t), cuMemFree_v2(uint64_t), cuMemcpyHtoD_v2(uint64_t, void *, size_t);
int cuLaunchKernel(uint64_t, int, int, int, int, int, int, int, void *, void *, long);

#define MIB (1ul << 20)

int main(void) {
    void (*mark)(const char *) = dlsym(RTLD_DEFAULT, "vramscope_mark");
    uint64_t context, spike, weights, input;
    cuInit(0);
    cuDevicePrimaryCtxRetain(&context, 0);
    cuMemAlloc_v2(&spike, 4096 * MIB);
    cuMemFree_v2(spike);
    mark("built");
    cuMemAlloc_v2(&weights, 300 * MIB);
    cuMemAlloc_v2(&input, 64 * MIB);
    for (int part = 0; part < 3; part++) {
        cuMemcpyHtoD_v2(weights + part * 100 * MIB, &context, 100 * MIB);
        cuMemcpyHtoD_v2(input, &context, 64 * MIB);
    }
    mark("serving");
    int status = cuLaunchKernel(1200, 1, 1, 1, 1, 1, 1, 0, 0, 0, 11);
    mark("deep stack");
    cuDevicePrimaryCtxRelease_v2(0);
    mark("destroyed");
    return status;
}
