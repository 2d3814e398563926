/* An H100 for XLA, on which no kernel runs. XLA opens CUDA's libraries by name, so this one file
 * stands in for all of them, and any function that it leaves out succeeds.
 *
 * The variables are those of ../cuda/spy.c: SPY_LOG, SPY_SEED, SPY_TICK_NS, SPY_NOISE, SPY_TIMES,
 * SPY_NO_RUN and SPY_PAUSE_WHILE. There is one more:
 *
 *   SPY_WRONG  a pattern of plans that XLA finds to have written outside their buffers
 */
#include <cuda.h>
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#define NEXT(name) ((__typeof__(name) *)dlsym(dlopen(CUDNN, RTLD_NOW | RTLD_NOLOAD), #name))
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
#include "../cuda/defining.h"
#include "../cuda/gpus.h"
#include "../cuda/plans.h"

static const struct gpu h100 = {"NVIDIA H100 80GB HBM3", 9, 132, 232448};
const struct gpu *current_gpu(void) { return &h100; }

/* The device. */

static const int attributes[CU_DEVICE_ATTRIBUTE_MAX] = {
#define HAS(name, value) [CU_DEVICE_ATTRIBUTE_##name] = value,
    HAS(COMPUTE_CAPABILITY_MAJOR, 9) HAS(MULTIPROCESSOR_COUNT, 132) HAS(WARP_SIZE, 32)
    HAS(CLOCK_RATE, 1980000) HAS(MEMORY_CLOCK_RATE, 2619000) HAS(GLOBAL_MEMORY_BUS_WIDTH, 5120)
    HAS(L2_CACHE_SIZE, 50 << 20) HAS(VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, 1)
    HAS(MAX_BLOCK_DIM_X, 1024) HAS(MAX_BLOCK_DIM_Y, 1024) HAS(MAX_BLOCK_DIM_Z, 64)
    HAS(MAX_GRID_DIM_X, 0x7fffffff) HAS(MAX_GRID_DIM_Y, 0xffff) HAS(MAX_GRID_DIM_Z, 0xffff)
    HAS(MAX_THREADS_PER_BLOCK, 1024) HAS(MAX_THREADS_PER_MULTIPROCESSOR, 2048)
    HAS(MAX_BLOCKS_PER_MULTIPROCESSOR, 32)
    HAS(MAX_REGISTERS_PER_BLOCK, 1 << 16) HAS(MAX_REGISTERS_PER_MULTIPROCESSOR, 1 << 16)
    HAS(MAX_SHARED_MEMORY_PER_BLOCK, 48 << 10) HAS(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, 232448)
    HAS(MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, 233472) HAS(RESERVED_SHARED_MEMORY_PER_BLOCK, 1024)
};
DEFINE(cuDeviceGetAttribute, (int *value, unsigned which),
       *value = which < CU_DEVICE_ATTRIBUTE_MAX ? attributes[which] : 0)
DEFINE(cuDeviceGetName, (char *name, int room), strncpy(name, h100.name, room))
DEFINE(cuDeviceGetPCIBusId, (char *id, int room), strncpy(id, "0000:01:00.0", room))
DEFINE(nvmlSystemGetDriverVersion, (char *text, int room), strncpy(text, "580.65.6", room))
DEFINE(cublasGetProperty, (int part, int *value), *value = part ? 1 : 13)
GIVES(cuDeviceGetCount, 1) GIVES(cudaGetDeviceCount, 1) GIVES(nvmlDeviceGetCount_v2, 1)
SUCCEEDS(nvmlInit_v2) SUCCEEDS(nvmlShutdown)
GIVES(cuDeviceGet, 0) GIVES(cuCtxGetDevice, 0) GIVES(cudaGetDevice, 0)
GIVES(cuDriverGetVersion, 13000) GIVES(cudaDriverGetVersion, 13000)
GIVES(cudaRuntimeGetVersion, 13000)
DEFINE(cuGetErrorName, (int error, const char **text), *text = "STAND_IN")
DEFINE(cuGetErrorString, (int error, const char **text), *text = "the stand-in failed")

static __thread const void *context;
DEFINE(cuDevicePrimaryCtxRetain, (const void **retained), *retained = &h100)
DEFINE(cuDevicePrimaryCtxGetState, (int at, int *flags, int *active), *flags = *active = 0)
DEFINE(cuCtxSetCurrent, (const void *given), context = given)
DEFINE(cuCtxGetCurrent, (const void **current), *current = context)
DEFINE(cuCtxGetStreamPriorityRange, (int *low, int *high), *low = 0, *high = -5)

/* Memory is pages that nothing touches. XLA checks a plan's work on the device, and reads back how
 * many values are wrong. */

static __thread char last_run[NAME_BYTES];
static __thread bool is_wrong;

static void *map(size_t size) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    return mmap(NULL, size + 1, PROT_READ | PROT_WRITE, flags, -1, 0);
}

#define ALLOCATES(name) DEFINE(name, (void **pointer, size_t size), *pointer = map(size))
ALLOCATES(cuMemAlloc_v2) ALLOCATES(cuMemAllocAsync) ALLOCATES(cuMemAddressReserve)
ALLOCATES(cuMemHostAlloc) ALLOCATES(cuMemAllocHost_v2)
DEFINE(cuModuleGetGlobal_v2, (void **pointer, size_t *size), if (pointer) *pointer = map(1 << 20);
       if (size) *size = 1 << 20)
DEFINE(cuMemGetAllocationGranularity, (size_t *size), *size = 2 << 20)
DEFINE(cuDeviceTotalMem_v2, (size_t *all), *all = 80L << 30)
DEFINE(cuMemGetInfo_v2, (size_t *left, size_t *all), *left = *all = 80L << 30)
#define READS(name) DEFINE(name, (void *to, ANY from, size_t size), \
    memset(to, 0, size); if (is_wrong && size == 8) *(char *)to = 1, is_wrong = false)
READS(cuMemcpyDtoH_v2) READS(cuMemcpyDtoHAsync_v2)

/* Kernels. One that is not cuDNN's is named by its grid, so that XLA's own candidates differ. */

CREATES(cuStreamCreate) CREATES(cuStreamCreateWithPriority) CREATES(cuEventCreate)
CREATES(cuModuleLoadData) CREATES(cuModuleLoadDataEx) CREATES(cuModuleLoadFatBinary)
CREATES(cuModuleGetFunction) CREATES(cudaGetFuncBySymbol)
CREATES(cuLibraryLoadData) CREATES(cuLibraryGetKernel)
CREATES(cublasCreate_v2) CREATES(cublasLtCreate) CREATES(cudnnCreate)
CREATES(cublasLtMatmulDescCreate) CREATES(cublasLtMatrixLayoutCreate)
CREATES(cublasLtMatmulPreferenceCreate)
SUCCEEDS(cudnnSetStream) SUCCEEDS(cudnnDestroy)
GIVES_ZERO(cuStreamIsCapturing, int, ANY stream)
GIVES(cuFuncGetAttribute, 0) GIVES(cuKernelGetAttribute, 0)
GIVES(cuOccupancyMaxActiveBlocksPerMultiprocessor, 2) GIVES(cuOccupancyMaxPotentialClusterSize, 8)
GIVES(cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, 2)
DEFINE(cuLaunchHostFunc, (ANY stream, void (*function)(void *), void *argument), function(argument))
DEFINE(cuLaunchKernel, (ANY kernel, unsigned x, unsigned y, unsigned z, unsigned threads),
       if (!*last_run) sprintf(last_run, "kernel(%u,%u,%u,%u)", x, y, z, threads))

struct heuristic { /* As cublasLtMatmulHeuristicResult_t, whose header needs more than PyTorch has. */
    uint64_t algorithm[8], workspace, rest[3];
};
DEFINE(cublasLtMatmulAlgoGetHeuristic,
       (ANY handle, ANY how, ANY a, ANY b, ANY c, ANY d, ANY preference, int room,
        struct heuristic *results, int *count),
       for (*count = 0; *count < room && *count < 4; ++*count)
           results[*count] = (struct heuristic){.algorithm = {*count}})
DEFINE(cublasLtMatmulAlgoConfigGetAttribute,
       (const uint64_t *algorithm, int which, void *value, size_t size, size_t *written),
       memset(value, 0, size); if (!which) *(int *)value = *algorithm; if (written) *written = size)
DEFINE(cublasLtMatmulAlgoCapGetAttribute,
       (ANY algorithm, int which, void *value, size_t size, size_t *written),
       memset(value, 0, size); if (written) *written = size)
DEFINE(cublasLtMatmulAlgoInit, (ANY handle, int compute, int scale, int a, int b, int c, int d, int id,
                                uint64_t *algorithm), *algorithm = id)
DEFINE(cublasLtMatmulAlgoCheck, (ANY handle, ANY how, ANY a, ANY b, ANY c, ANY d, ANY algorithm,
                                 struct heuristic *result), result->workspace = result->rest[0] = 0)
DEFINE(cublasLtMatmul,
       (ANY handle, ANY how, ANY alpha, ANY a, ANY a_layout, ANY b, ANY b_layout, ANY beta, ANY c,
        ANY c_layout, ANY d, ANY d_layout, const uint64_t *algorithm),
       sprintf(last_run, "matmul%lu", *algorithm), note("ran", last_run))

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, descriptor plan, descriptor pack) {
    read_plan(plan, last_run);
    is_wrong = matches("SPY_WRONG", last_run);
    bool fails = matches("SPY_NO_RUN", last_run);
    note(fails ? "failed" : "ran", last_run);
    return fails ? CUDNN_STATUS_EXECUTION_FAILED : CUDNN_STATUS_SUCCESS;
}

/* A time is that of the plan, or else the first kernel, between the last two events. */
static __thread char timed[NAME_BYTES];
DEFINE(cuEventRecord, (void), strcpy(timed, last_run), *last_run = 0)
DEFINE(cuEventElapsedTime_v2, (float *ms), note("timed", timed), pause_if_asked(),
       *ms = made_up_ms(timed))
