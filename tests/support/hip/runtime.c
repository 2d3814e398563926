/* A GPU that runs nothing: as much of HIP, rocBLAS and roctx as the real MIOpen needs to search.
 * A kernel's time is a hash of its name.
 *
 *   STAND_IN_ARCH         the architecture. The default is gfx90a's
 *   STAND_IN_SEED         changes every time, as another host's noise would
 *   STAND_IN_TICK_NS      makes the clock as coarse as a real one, so that many times tie
 *   STAND_IN_NOISE        seeds the tick that a coarse time is late by, or is not, at each reading
 *   STAND_IN_FLAKY        the percentage of kernels that fail to launch
 *   STAND_IN_LOG          a file that gets the name of each kernel that is launched
 *   STAND_IN_PAUSE_WHILE  a file. While it exists, a launch creates FILE.PID, and does not return
 */
#define __HIP_PLATFORM_AMD__
#include <dlfcn.h>
#include <hip/hip_runtime_api.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#pragma GCC diagnostic ignored "-Wunused-parameter"
/* Defines a function under a vendor's name, with whichever leading arguments it needs. */
#define DEFINE(name, arguments, ...)         \
    int our_##name arguments __asm__(#name); \
    int our_##name arguments {               \
        __VA_ARGS__;                         \
        return 0;                            \
    }
#define CREATES(name) DEFINE(name, (void **created), *created = calloc(1, 8))
#define MULTIPLIES(name) DEFINE(name, (void), launch(#name))

static const size_t memory = 64UL << 30;
static __thread long launched;
static __thread const char *last_kernel = "";

long launches(void) { return launched; }
const char *last_launched(void) { return last_kernel; }

static uint32_t hash_of(uint32_t hash, const char *name) {
    for (const char *c = name; *c; c++) hash = (hash + *c) * 2654435761u, hash ^= hash >> 15;
    return hash;
}

static int setting(const char *name) { return atoi(getenv(name) ?: "0"); }

static void launch(const char *kernel) {
    launched++, last_kernel = kernel;
    FILE *log = getenv("STAND_IN_LOG") ? fopen(getenv("STAND_IN_LOG"), "a") : NULL;
    if (log) fprintf(log, "%s\n", kernel), fclose(log);
    const char *pause = getenv("STAND_IN_PAUSE_WHILE");
    if (!pause || access(pause, F_OK)) return;
    char mark[4096];
    snprintf(mark, sizeof mark, "%s.%d", pause, getpid());
    fclose(fopen(mark, "w"));
    while (!access(pause, F_OK)) usleep(10000);
}

hipError_t hipEventElapsedTime(float *ms, hipEvent_t start, hipEvent_t stop) {
    static _Atomic uint32_t readings;
    uint32_t hash = hash_of(setting("STAND_IN_SEED"), last_kernel);
    uint32_t noise = hash_of(setting("STAND_IN_NOISE") * 7919 + readings++, "noise");
    int tick = setting("STAND_IN_TICK_NS");
    *ms = tick ? tick * (20 + hash % 6 + noise % 2) / 1e6f : 0.1f + hash % 9000 / 1e4f;
    return hipSuccess;
}

hipError_t hipGetDeviceProperties(hipDeviceProp_t *properties, int device) {
    *properties = (hipDeviceProp_t){.warpSize = 64, .multiProcessorCount = 104};
    strcpy(properties->gcnArchName, getenv("STAND_IN_ARCH") ?: "gfx90a:sramecc+:xnack-");
    return hipSuccess;
}

hipError_t hipDeviceGetAttribute(int *value, hipDeviceAttribute_t attribute, int device) {
    switch (attribute) {
        case hipDeviceAttributeMultiprocessorCount: *value = 104; break;
        case hipDeviceAttributeWarpSize: *value = 64; break;
        case hipDeviceAttributeMaxSharedMemoryPerBlock: *value = 64 << 10; break;
        case hipDeviceAttributeMaxGridDimX: *value = INT32_MAX; break;
        default: *value = 1;
    }
    return hipSuccess;
}

const char *hipGetErrorString(hipError_t error) { return "an error of the stand-in"; }
DEFINE(hipGetDevice, (int *device), *device = 0)
DEFINE(hipDeviceTotalMem, (size_t *all), *all = memory)
DEFINE(hipMemGetInfo, (size_t *left, size_t *all), *left = *all = memory)
DEFINE(hipMemPtrGetInfo, (void *pointer, size_t *size), *size = memory)
DEFINE(hipModuleGetFunction, (char **kernel, void *module, char *name), *kernel = strdup(name))
DEFINE(hipExtModuleLaunchKernel, (const char *kernel), launch(kernel);
       if ((int)(hash_of(1, kernel) % 100) < setting("STAND_IN_FLAKY"))
           return hipErrorLaunchFailure)
DEFINE(hipModuleLaunchCooperativeKernel, (const char *kernel), launch(kernel))
MULTIPLIES(rocblas_gemm_ex) MULTIPLIES(rocblas_gemm_ex3) MULTIPLIES(rocblas_sgemv)
MULTIPLIES(rocblas_gemm_strided_batched_ex) MULTIPLIES(rocblas_gemm_strided_batched_ex3)
CREATES(hipEventCreate) CREATES(hipEventCreateWithFlags) CREATES(hipStreamCreateWithFlags)
CREATES(hipMalloc) CREATES(hipHostMalloc) CREATES(hipModuleLoad) CREATES(hipModuleLoadData)
CREATES(rocblas_create_handle)

/* MIOpen starts its compiler and its assembler with popen. Each must leave its output behind. */
FILE *popen(const char *command, const char *mode) {
    __typeof__(popen) *next = dlsym(RTLD_NEXT, "popen");
    if (!strstr(command, "clang") && !strstr(command, "/bin/true")) return next(command, mode);
    if (strstr(command, "--version"))
        return next("echo clang version 21; echo Target: amdgcn", mode);
    char folder[1024] = ".", output[1024] = "/dev/null", instead[4096];
    sscanf(command, "cd %1023[^;]", folder);
    sscanf(strstr(command, " -o ") ?: "", " -o %1023s", output);
    const char *drain = *mode == 'w' ? "cat >/dev/null" : "";
    snprintf(instead, sizeof instead, "cd %s; echo code >%s; %s", folder, output, drain);
    return next(instead, mode);
}

/* miopen::GetKernelSrc, which returns a string_view. Debian leaves some kernels' sources out. */
struct view {
    size_t size;
    const char *text;
} kernel_source(void) __asm__("_ZN6miopen12GetKernelSrcERKNSt10filesystem7__cxx114pathE");
struct view kernel_source(void) { return (struct view){2, "//"}; }
