// The few functions of cuBLAS, cuBLASLt and NVRTC whose results PyTorch reads. One of CUBLAS, CUBLASLT and NVRTC is defined.
#include <stddef.h>
#include <string.h>

#ifdef CUBLAS
int cudaMalloc(void **, size_t), cudaFree(void *);

// A handle holds 64 MiB, as the real one does.
int cublasCreate_v2(void **handle) { return cudaMalloc(handle, 64 << 20) ? 3 : 0; }
int cublasDestroy_v2(void *handle) { return cudaFree(handle); }
int cublasGetMathMode(void *handle, int *out) { return *out = 0; }
int cublasGetPointerMode_v2(void *handle, int *out) { return *out = 0; }
#endif

#ifdef CUBLASLT
size_t cublasLtGetVersion(void) { return CUDA_MAJOR * 10000; }

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d, void *preference,
                                   int wanted, void *results, int *found) {
    return memset(results, 0, 96), *found = 1, 0;
}
#endif

#ifdef NVRTC
int nvrtcVersion(int *major, int *minor) { return *major = CUDA_MAJOR, *minor = 0; }
int nvrtcGetPTXSize(void *program, size_t *out) { return *out = 1, 0; }
int nvrtcGetCUBINSize(void *program, size_t *out) { return *out = 1, 0; }
#endif
