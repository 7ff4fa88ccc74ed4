// Stands in for PyTorch's caching allocator: as libc10.so with -DCORE, and as libc10_cuda.so without.
#include <stddef.h>
#include <stdint.h>

#define REPORT _ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE

#ifdef CORE
long reports;
void REPORT(uint64_t address, int64_t size, size_t allocated, size_t reserved, uint16_t device) { reports++; }
#else
void REPORT(uint64_t, int64_t, size_t, size_t, uint16_t);
int cuMemAlloc_v2(uint64_t *, size_t), cuCtxGetDevice(int *);
static size_t allocated;

uint64_t segment(size_t size) {
    uint64_t address = 0;
    cuMemAlloc_v2(&address, size);
    return address;
}

// A negative size frees the block.
void block(uint64_t address, int64_t size) {
    int ordinal;
    cuCtxGetDevice(&ordinal);
    REPORT(address, size, allocated += size, 0, ordinal << 8 | 1);
}

void churn(uint64_t address, int64_t size, long times) {
    while (times--) block(address, size), block(address, -size);
}
#endif
