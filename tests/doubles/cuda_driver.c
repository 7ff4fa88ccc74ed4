/* A stand-in libcuda.so.1 for the probe. It tells the stand-in NVML what it holds, in $STANDIN_DIR/usage/GPU/PID.
 *
 * STANDIN_CUDA_DEVICES lists the devices in CUDA's order: "NVML-INDEX=UUID NVML-INDEX=UUID".
 * STANDIN_CUDA_FULL makes every context fail for lack of memory.
 * A context costs 400 MiB, or 900 with eager loading, and 48 MiB of host memory. Starting takes 16 more, for good. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define MIB (1L << 20)
enum { OK = 0, OUT_OF_MEMORY = 2, NO_DEVICE = 100, INVALID_CONTEXT = 201 };

static struct { int index; unsigned char uuid[16]; } devices[16];
static int count, device, is_current;
static long held;
static void *primary;

/* The stand-in libraries call these two as well. */
void *standin_host(long mib) {
    return mmap(NULL, mib * MIB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
}

void standin_take(long mib) {
    char folder[2048], file[4096], draft[4096];
    held += mib * MIB;
    snprintf(folder, sizeof folder, "%s/usage", getenv("STANDIN_DIR"));
    mkdir(folder, 0777);
    snprintf(draft, sizeof draft, "%s/draft-%d", folder, getpid());
    snprintf(folder, sizeof folder, "%s/usage/%d", getenv("STANDIN_DIR"), devices[device].index);
    mkdir(folder, 0777);
    snprintf(file, sizeof file, "%s/%d", folder, getpid());
    if (held == 0) {
        unlink(file);
        return;
    }
    FILE *out = fopen(draft, "w");
    fprintf(out, "%ld", held);
    fclose(out);
    rename(draft, file);
}

static long context_mib(void) {
    const char *loading = getenv("CUDA_MODULE_LOADING");
    return loading && !strcmp(loading, "EAGER") ? 900 : 400;
}

int cuInit(unsigned flags) {
    (void)flags;
    if (count) return OK;
    const char *text = getenv("STANDIN_CUDA_DEVICES");
    for (int used; text && sscanf(text, "%d=GPU%n", &devices[count].index, &used) == 1; count++) {
        text += used;
        for (int byte = 0; byte < 16; byte++, text += 2) {
            text += *text == '-';
            sscanf(text, "%2hhx", &devices[count].uuid[byte]);
        }
    }
    standin_host(16);
    return count ? OK : NO_DEVICE;
}

int cuGetErrorName(int error, const char **name) {
    *name = error == OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY" : error == NO_DEVICE ? "CUDA_ERROR_NO_DEVICE" : NULL;
    return OK;
}

int cuDeviceGetCount(int *out) { *out = count; return OK; }
int cuDeviceGet(int *out, int ordinal) { *out = ordinal; return OK; }

#ifndef WITHOUT_UUID
int cuDeviceGetUuid(void *out, int ordinal) { memcpy(out, devices[ordinal].uuid, 16); return OK; }
#endif

int cuCtxCreate_v2(void **context, unsigned flags, int ordinal) {
    (void)flags;
    if (getenv("STANDIN_CUDA_FULL")) return OUT_OF_MEMORY;
    device = ordinal;
    standin_take(context_mib());
    *context = standin_host(48);
    return OK;
}

int cuCtxDestroy_v2(void *context) {
    standin_take(-context_mib());
    munmap(context, 48 * MIB);
    is_current = 0;
    return OK;
}

int cuDevicePrimaryCtxRetain(void **context, int ordinal) {
    int status = cuCtxCreate_v2(&primary, 0, ordinal);
    *context = primary;
    return status;
}

int cuDevicePrimaryCtxRelease_v2(int ordinal) { (void)ordinal; return cuCtxDestroy_v2(primary); }
int cuCtxSetCurrent(void *context) { is_current = context != NULL; return OK; }
int cuCtxSynchronize(void) { return is_current ? OK : INVALID_CONTEXT; }

int cuMemAlloc_v2(unsigned long long *address, size_t bytes) {
    standin_take((bytes + MIB - 1) / MIB);
    *address = 1ULL << 40;
    return cuCtxSynchronize();
}

int cuMemsetD32_v2(unsigned long long address, unsigned value, size_t words) {
    (void)address, (void)value, (void)words;
    return cuCtxSynchronize();
}
