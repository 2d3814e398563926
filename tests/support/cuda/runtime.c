/* GPUs that run nothing: as much of CUDA, cuBLAS and batch norm as PyTorch needs to train a ResNet.
 * Its soname is libcuda.so.1, so it also stands in for the driver.
 *
 *   STAND_IN_GPUS       the GPUs, as digits: 0 is an H100 and 1 an A100. The default is "0"
 *   STAND_IN_MEMORY_MB  each GPU's memory
 */
#include <cuda_runtime_api.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "defining.h"
#include "gpus.h"

static const struct gpu models[] = {
    {"NVIDIA H100 80GB HBM3", 9, 132, 232448},
    {"NVIDIA A100-SXM4-80GB", 8, 108, 166912},
};
static __thread int current;

static const char *installed(void) { return getenv("STAND_IN_GPUS") ?: "0"; }
static const struct gpu *gpu_at(int ordinal) { return &models[installed()[ordinal] - '0']; }
const struct gpu *current_gpu(void) { return gpu_at(current); }

GIVES(cudaGetDeviceCount, strlen(installed()))
GIVES(cuDeviceGetCount, strlen(installed()))
GIVES(cudaGetDevice, current)
GIVES(cudaDriverGetVersion, 13000)
GIVES(cudaRuntimeGetVersion, 13000)
DEFINE(cudaSetDevice, (int ordinal), current = ordinal)
DEFINE(cuDeviceGet, (int *device, int ordinal), *device = ordinal)
DEFINE(cuDeviceGetName, (char *name, int room, int at), strncpy(name, gpu_at(at)->name, room))
DEFINE(cuDeviceGetAttribute, (int *sms), *sms = atoi(getenv("STAND_IN_SMS") ?: "132"))
DEFINE(cuCtxGetCurrent, (const void **context), *context = current_gpu())
DEFINE(cuDevicePrimaryCtxGetState, (int at, int *flags, int *active), *flags = 0, *active = 1)
DEFINE(cudaDeviceGetStreamPriorityRange, (int *low, int *high), *low = 0, *high = -5)
GIVES(cudaDeviceCanAccessPeer, 0)

/* Memory is pages that nothing touches, behind one that holds their size. */

enum { PAGE = 4096 };
static _Atomic size_t allocated;

static size_t capacity(void) { return atol(getenv("STAND_IN_MEMORY_MB") ?: "81920") << 20; }

cudaError_t cudaMalloc(void **pointer, size_t size) {
    if (allocated + size > capacity()) return cudaErrorMemoryAllocation;
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    char *pages = mmap(NULL, PAGE + size, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (pages == MAP_FAILED) return cudaErrorMemoryAllocation;
    allocated += *(size_t *)pages = size;
    *pointer = pages + PAGE;
    return cudaSuccess;
}

cudaError_t cudaFree(void *pointer) {
    if (!pointer) return cudaSuccess;
    size_t *size = (size_t *)((char *)pointer - PAGE);
    allocated -= *size;
    munmap(size, PAGE + *size);
    return cudaSuccess;
}

DEFINE(cudaMemGetInfo, (size_t *left, size_t *all), *all = capacity(), *left = *all - allocated)
DEFINE(cudaHostAlloc, (void **pointer, size_t size), *pointer = malloc(size))
#define COPIES(name)                                             \
    DEFINE(name, (void *to, void *from, size_t size, int kind),  \
           if (kind != cudaMemcpyDeviceToDevice) memmove(to, from, size))
COPIES(cudaMemcpy)
COPIES(cudaMemcpyAsync)

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int ordinal) {
    const struct gpu *gpu = gpu_at(ordinal);
    *properties = (struct cudaDeviceProp){
        .major = gpu->major,
        .multiProcessorCount = gpu->processors,
        .totalGlobalMem = capacity(),
        .l2CacheSize = 40 << 20,
        .warpSize = 32,
        .maxThreadsPerBlock = 1024,
        .maxThreadsPerMultiProcessor = 2048,
        .maxBlocksPerMultiProcessor = 32,
        .maxThreadsDim = {1024, 1024, 64},
        .maxGridSize = {0x7fffffff, 0xffff, 0xffff},
        .regsPerBlock = 1 << 16,
        .regsPerMultiprocessor = 1 << 16,
        .sharedMemPerBlock = 48 << 10,
        .sharedMemPerBlockOptin = gpu->shared_memory,
        .sharedMemPerMultiprocessor = gpu->shared_memory + 1024,
    };
    strcpy(properties->name, gpu->name);
    return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int ordinal) {
    switch (attribute) {
        case cudaDevAttrMultiProcessorCount: *value = gpu_at(ordinal)->processors; break;
        case cudaDevAttrComputeCapabilityMajor: *value = gpu_at(ordinal)->major; break;
        case cudaDevAttrComputeCapabilityMinor: *value = 0; break;
        default: *value = 1024;
    }
    return cudaSuccess;
}

/* Streams, events and kernels. */

DEFINE(cudaFuncGetAttributes, (struct cudaFuncAttributes *out),
       *out = (struct cudaFuncAttributes){
           .maxThreadsPerBlock = 1024, .numRegs = 32, .ptxVersion = 80, .binaryVersion = 80})
GIVES(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, 2)
GIVES(cuOccupancyMaxPotentialClusterSize, 8)
GIVES(cuKernelGetAttribute, 0)
GIVES_ZERO(cudaStreamIsCapturing, int, ANY stream)
GIVES_ZERO(cudaStreamGetCaptureInfo, int, ANY stream)
DEFINE(cudaEventElapsedTime, (float *ms), *ms = 1)
CREATES(cudaEventCreate) CREATES(cudaEventCreateWithFlags) CREATES(cudaStreamCreate)
CREATES(cudaStreamCreateWithFlags) CREATES(cudaStreamCreateWithPriority)
CREATES(cuLibraryLoadData) CREATES(cuLibraryGetKernel)
SUCCEEDS(cudaDeviceSynchronize) SUCCEEDS(cudaGetLastError) SUCCEEDS(cudaPeekAtLastError)
SUCCEEDS(cudaStreamDestroy) SUCCEEDS(cudaStreamQuery) SUCCEEDS(cudaStreamSynchronize)
SUCCEEDS(cudaStreamWaitEvent) SUCCEEDS(cudaThreadExchangeStreamCaptureMode)
SUCCEEDS(cudaEventDestroy) SUCCEEDS(cudaEventQuery) SUCCEEDS(cudaEventRecord)
SUCCEEDS(cudaEventRecordWithFlags) SUCCEEDS(cudaEventSynchronize)
SUCCEEDS(cudaFreeHost) SUCCEEDS(cudaMemset) SUCCEEDS(cudaMemsetAsync)
SUCCEEDS(cudaFuncSetAttribute) SUCCEEDS(cudaLaunchKernel) SUCCEEDS(cudaLaunchKernelExC)
SUCCEEDS(__cudaGetKernel) SUCCEEDS(__cudaLaunchKernel) SUCCEEDS(__cudaPopCallConfiguration)
SUCCEEDS(__cudaPushCallConfiguration) SUCCEEDS(cuCtxSetCurrent) SUCCEEDS(cuKernelSetAttribute)
SUCCEEDS(cuLibraryUnload)
/* cuDNN prints a line for each of these that the driver lacks. */
UNSUPPORTED(cuCtxGetLimit) UNSUPPORTED(cuCtxPopCurrent) UNSUPPORTED(cuCtxPushCurrent)
UNSUPPORTED(cuDriverGetVersion) UNSUPPORTED(cuGetErrorName) UNSUPPORTED(cuGetErrorString)
UNSUPPORTED(cuLaunchCooperativeKernel) UNSUPPORTED(cuLaunchKernel) UNSUPPORTED(cuLaunchKernelEx)
UNSUPPORTED(cuLibraryLoadFromFile) UNSUPPORTED(cuLinkAddData) UNSUPPORTED(cuLinkComplete)
UNSUPPORTED(cuLinkCreate) UNSUPPORTED(cuLinkDestroy) UNSUPPORTED(cuStreamGetCtx)

/* cuBLAS, and the parts of cuDNN that run kernels. */

CREATES(cublasCreate_v2) CREATES(cudnnCreate)
GIVES_ZERO(cublasGetMathMode, int, ANY handle)
GIVES_ZERO(cudnnGetStream, void *, ANY handle)
DEFINE(cublasLtMatmulAlgoGetHeuristic,
       (ANY a, ANY b, ANY c, ANY d, ANY e, ANY f, ANY g, int room, ANY results, int *count),
       *count = 1)
SUCCEEDS(cublasDestroy_v2) SUCCEEDS(cublasSetMathMode) SUCCEEDS(cublasSetStream_v2)
SUCCEEDS(cublasSetWorkspace_v2) SUCCEEDS(cublasGemmEx) SUCCEEDS(cublasGemmStridedBatchedEx)
SUCCEEDS(cublasLtMatmul) SUCCEEDS(cublasSgemm_v2) SUCCEEDS(cublasSgemmStridedBatched)
SUCCEEDS(cudnnBackendExecute)
SUCCEEDS(cudnnDestroy) SUCCEEDS(cudnnSetStream) SUCCEEDS(cudnnBatchNormalizationBackwardEx)
SUCCEEDS(cudnnBatchNormalizationForwardInference) SUCCEEDS(cudnnBatchNormalizationForwardTrainingEx)
GIVES_ZERO(cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize, size_t,
           ANY a, int b, int c, ANY d, ANY e, ANY f, ANY g, ANY h)
GIVES_ZERO(cudnnGetBatchNormalizationBackwardExWorkspaceSize, size_t,
           ANY a, int b, int c, ANY d, ANY e, ANY f, ANY g, ANY h, ANY i, ANY j)
GIVES_ZERO(cudnnGetBatchNormalizationTrainingExReserveSpaceSize, size_t,
           ANY a, int b, int c, ANY d, ANY e)
