/* A stand-in for PyTorch's libc10_cuda.so: an allocator with the same shape in memory, and no GPU behind it.
 * -DGAP=N moves the counters N words further into each device's allocator, as another release might.
 * -DBETWEEN=N puts N words after the reserved bytes, where PyTorch 2.13 has a hash map. */
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>

#ifndef GAP
#define GAP 0
#endif

#ifndef BETWEEN
#define BETWEEN 0
#endif

typedef struct { int64_t current, peak, allocated, freed; } Stat;
enum { ALL, SMALL, LARGE };
enum { ALLOCATION, SEGMENT, ACTIVE, SPLIT, ALLOCATED_BYTES, RESERVED_BYTES, ACTIVE_BYTES, SPLIT_BYTES, REQUESTED, ARRAYS };

typedef struct {
    pthread_mutex_t lock;
    int64_t gap[GAP];
    Stat first[ACTIVE_BYTES][3];
    void *between[BETWEEN];
    Stat later[ARRAYS - ACTIVE_BYTES][3];
    /* The rest of a real allocator. */
    int64_t rest[32];
} Device;

static Stat *stats(Device *device, int array) {
    return array < ACTIVE_BYTES ? device->first[array] : device->later[array - ACTIVE_BYTES];
}

typedef struct { Device **begin, **end, **capacity; } Vector;

static struct {
    char shards[22000];
    /* Another vector of pointers, which a search meets first. */
    Vector other;
    Vector devices;
} native;

void *_ZN3c104cuda20CUDACachingAllocator9allocatorE = &native;

static Vector make(int count) {
    Device **devices = calloc(count, sizeof *devices);
    /* Side by side, so that a search that reads too far meets a neighbour's counters. */
    Device *block = calloc(count + 1, sizeof *block);
    for (int i = 0; i < count; i++) devices[i] = &block[i];
#if BETWEEN
    for (int i = 0; i < count; i++) block[i].between[0] = block;
#endif
    return (Vector){devices, devices + count, devices + count};
}

void standin_init(int count) {
    native.other = make(3);
    native.devices = make(count);
}

static void move(Stat array[3], int64_t to) {
    int64_t by = to - array[ALL].current;
    for (int type = ALL; type <= LARGE; type += LARGE) {
        Stat *stat = &array[type];
        stat->current += by;
        *(by > 0 ? &stat->allocated : &stat->freed) += llabs(by);
        if (stat->current > stat->peak) stat->peak = stat->current;
    }
}

/* Sizes are in MiB. */
void standin_set(int ordinal, int allocated, int reserved, int split) {
    int64_t mib = 1 << 20;
    int64_t values[ARRAYS] = {allocated > 0,  reserved > 0,    allocated > 0, split > 0,      allocated * mib,
                              reserved * mib, allocated * mib, split * mib,   allocated * mib};
    for (int array = 0; array < ARRAYS; array++) move(stats(native.devices.begin[ordinal], array), values[array]);
}

/* As torch.cuda.reset_accumulated_memory_stats does. */
void standin_reset_accumulated(int ordinal) {
    for (int array = 0; array < ARRAYS; array++)
        for (int type = ALL; type <= LARGE; type++) {
            Stat *stat = &stats(native.devices.begin[ordinal], array)[type];
            stat->allocated = stat->freed = 0;
        }
}
