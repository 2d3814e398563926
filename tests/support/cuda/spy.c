/* Logs what a job asks of cuDNN, and makes plans fail. It is preloaded behind convcache's library,
 * and works alike on a real GPU and on the stand-in.
 *
 * These are read at each call, so a job can set them as it goes. A pattern is a shell's, and is
 * matched with a plan's name, such as 28{k2=4,k3=0}.
 *
 *   SPY_LOG          a file that gets a line for each graph, list, plan, run and time
 *   SPY_SEED         replaces each time with a hash of this number and the plan's name
 *   SPY_TICK_NS      with a seed, makes the clock as coarse as a real one, so that many times tie
 *   SPY_NOISE        seeds the tick that a coarse time is late by, or is not, at each reading
 *   SPY_FLAKY        the percentage of plans that fail to build, and of those that fail to run
 *   SPY_FLAKY_LATER  the percentage of plans that fail to run once they have been timed
 *   SPY_TIMES        a file that gets each plan's name and time, in nanoseconds
 *   SPY_RELOADS      if set, a plan that has run for real is serialized, and another thread
 *                    loads and runs it through whatever library is in front of this one
 *   SPY_NO_BUILD     a pattern of plans that fail to build
 *   SPY_NO_RUN       a pattern of plans that fail to run
 *   SPY_NO_REAL_RUN  a pattern of plans that fail to run once they have been timed
 *   SPY_FAULT        a pattern of plans that break the context, so that every later call fails
 *   SPY_NO_COMPILE   if set, plans that compile a kernel fail to build, which saves a second each
 *   SPY_PAUSE_WHILE  a file. While it exists, reading a time does not return
 */
#include <cudnn_graph.h>
#include <dlfcn.h>
#include <pthread.h>

#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
#define NEXT(name)                                           \
    ({                                                       \
        static __typeof__(name) *_Atomic next;               \
        next ?: (next = next_function(#name));               \
    })

static void *next_function(const char *name) {
    void *library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
    return dlsym(RTLD_NEXT, name) ?: dlsym(library, name);
}

#include "plans.h"

enum { JSON_BYTES = 4096, UNBUILT = 256 };

/* The plans that have a configuration, and have not been built. */
static __thread struct unbuilt {
    descriptor plan;
    bool compiles;
    char name[NAME_BYTES];
} *unbuilt;
static __thread char last_run[NAME_BYTES];
static bool has_faulted;
static __thread int packs_of_graph; /* A search times its plans with the first. */

static bool is_among(const char *percentage, uint32_t salt, const char *name) {
    return (int)(hash_of(salt, name) % 100) < atoi(getenv(percentage) ?: "0");
}

static struct unbuilt *find_unbuilt(descriptor plan) {
    if (!unbuilt) unbuilt = calloc(UNBUILT, sizeof *unbuilt);
    for (int i = 0; i < UNBUILT; i++)
        if (unbuilt[i].plan == plan) return &unbuilt[i];
    return NULL;
}

/* Returns cuDNN's description of the first GPU. */
const char *device_json(void) {
    static char json[JSON_BYTES];
    descriptor device = create(CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR);
    NEXT(cudnnBackendSetAttribute)
    (device, CUDNN_ATTR_DEVICEPROP_DEVICE_ID, CUDNN_TYPE_INT32, 1, &(int){0});
    NEXT(cudnnBackendFinalize)(device);
    get(device, CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION, CUDNN_TYPE_CHAR, JSON_BYTES, json);
    return json;
}

cudnnStatus_t cudnnBackendSetAttribute(descriptor d, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t count,
                                       const void *values) {
    if (name == CUDNN_ATTR_OPERATIONGRAPH_OPS) note("graph", ""), packs_of_graph = 0;
    if (name == CUDNN_ATTR_VARIANT_PACK_WORKSPACE) note("pack", ""), packs_of_graph++;
    if (name == CUDNN_ATTR_ENGINEHEUR_MODE)
        note(*(const int *)values == CUDNN_HEUR_MODE_FALLBACK ? "fallback" : "list", "");
    if (name == CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG) {
        struct unbuilt *added = find_unbuilt(NULL);
        added->plan = d;
        added->compiles = read_config(*(const descriptor *)values, added->name);
    }
    return NEXT(cudnnBackendSetAttribute)(d, name, type, count, values);
}

cudnnStatus_t cudnnBackendDestroyDescriptor(descriptor d) {
    struct unbuilt *found = d ? find_unbuilt(d) : NULL;
    if (found) found->plan = NULL;
    return NEXT(cudnnBackendDestroyDescriptor)(d);
}

cudnnStatus_t cudnnBackendFinalize(descriptor d) {
    struct unbuilt *found = find_unbuilt(d);
    if (found) {
        found->plan = NULL;
        note(found->compiles ? "compiled" : "built", found->name);
        if (matches("SPY_NO_BUILD", found->name) || is_among("SPY_FLAKY", 1, found->name) ||
            (found->compiles && getenv("SPY_NO_COMPILE")))
            return CUDNN_STATUS_NOT_SUPPORTED_SHARED_MEMORY_INSUFFICIENT;
    }
    return NEXT(cudnnBackendFinalize)(d);
}

struct reloading {
    cudnnHandle_t handle;
    descriptor pack;
    int64_t size;
    char *json;
};

static void *reload(void *argument) {
    struct reloading *r = argument;
    descriptor plan = create(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR);
    int json = CUDNN_ATTR_EXECUTION_PLAN_JSON_REPRESENTATION;
    intptr_t status =
        cudnnBackendSetAttribute(plan, json, CUDNN_TYPE_CHAR, r->size, r->json)
            ?: cudnnBackendSetAttribute(plan, CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE,
                                        1, &r->handle)
            ?: cudnnBackendFinalize(plan) ?: cudnnBackendExecute(r->handle, plan, r->pack);
    if (!status) note("reloaded", last_run);
    cudnnBackendDestroyDescriptor(plan);
    return NULL;
}

static void reload_on_another_thread(cudnnHandle_t handle, descriptor plan, descriptor pack) {
    int json = CUDNN_ATTR_EXECUTION_PLAN_JSON_REPRESENTATION;
    struct reloading r = {handle, pack, get(plan, json, CUDNN_TYPE_CHAR, 0, NULL), NULL};
    get(plan, json, CUDNN_TYPE_CHAR, r.size, r.json = malloc(r.size));
    pthread_t thread;
    pthread_create(&thread, NULL, reload, &r);
    pthread_join(thread, NULL);
    free(r.json);
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, descriptor plan, descriptor pack) {
    read_plan(plan, last_run);
    bool fails = has_faulted |= matches("SPY_FAULT", last_run);
    fails |= matches("SPY_NO_RUN", last_run) || is_among("SPY_FLAKY", 2, last_run);
    if (packs_of_graph > 1)
        fails |= matches("SPY_NO_REAL_RUN", last_run) || is_among("SPY_FLAKY_LATER", 3, last_run);
    cudnnStatus_t status =
        fails ? CUDNN_STATUS_EXECUTION_FAILED : NEXT(cudnnBackendExecute)(handle, plan, pack);
    note(status ? "failed" : "ran", last_run);
    if (packs_of_graph > 1 && getenv("SPY_RELOADS")) reload_on_another_thread(handle, plan, pack);
    return status;
}

cudaError_t cudaMemGetInfo(size_t *available, size_t *total) {
    return has_faulted ? cudaErrorIllegalAddress : NEXT(cudaMemGetInfo)(available, total);
}

cudaError_t cudaEventElapsedTime(float *ms, cudaEvent_t start, cudaEvent_t stop) {
    note("timed", last_run);
    pause_if_asked();
    if (!getenv("SPY_SEED")) return NEXT(cudaEventElapsedTime)(ms, start, stop);
    *ms = made_up_ms(last_run);
    return cudaSuccess;
}
