/* Lets cuDNN's real planner work with no GPU, by giving it a description of the device wherever it
 * wants a handle. */
#include <cudnn_graph.h>
#include <dlfcn.h>
#include <stdio.h>

#include "gpus.h"

#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
#ifndef CUDNN
#define CUDNN "libcudnn.so.9"
#endif
#define REAL(name)                                                                      \
    ({                                                                                  \
        static __typeof__(name) *_Atomic real;                                          \
        real ?: (real = dlsym(dlopen(CUDNN, RTLD_NOW | RTLD_NOLOAD), #name));           \
    })

typedef cudnnBackendDescriptor_t descriptor;

static descriptor create(int kind) {
    descriptor created;
    REAL(cudnnBackendCreateDescriptor)(kind, &created);
    return created;
}

static int describe_device(descriptor d) {
    const struct gpu *gpu = current_gpu();
    char json[1024];
    int length = sprintf(
        json,
        "{\"deviceName\":\"%s\",\"deviceVer\":%d00,\"multiProcessorCount\":%d,"
        "\"maxSharedMemoryPerBlockOptin\":%d,\"maxSharedMemoryPerBlock\":49152,"
        "\"reservedSharedMemoryPerBlock\":1024,\"oversizedSharedMemoryPerBlock\":0,"
        "\"cudaDeviceId\":0,\"pciDeviceId\":0,\"driverVer\":13000,\"isTccDriver\":0,"
        "\"maxBlockSize\":[1024,1024,64],\"maxGridSize\":[2147483647,65535,65535],"
        "\"maxCtasPerSM\":32,\"maxThreadsPerBlock\":1024,\"maxThreadsPerSM\":2048,\"warpSize\":32,"
        "\"maxRegistersPerSM\":65536,\"regsPerBlock\":65536,\"supportCoopLaunch\":1,"
        "\"totalGlobalMem\":85899345920,\"l2CacheSize\":52428800,\"memoryBusWidth\":5120,"
        "\"memClockRateKHz\":2619000,\"smClockRateKHz\":1980000}",
        gpu->name, gpu->major, gpu->processors, gpu->shared_memory);
    return REAL(cudnnBackendSetAttribute)(
        d, CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION, CUDNN_TYPE_CHAR, length + 1, json);
}

static int attach_device(descriptor d, int name) {
    static __thread descriptor by_major[16];
    descriptor *device = &by_major[current_gpu()->major];
    if (!*device) {
        describe_device(*device = create(CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR));
        REAL(cudnnBackendFinalize)(*device);
    }
    return REAL(cudnnBackendSetAttribute)(d, name, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, device);
}

cudnnStatus_t cudnnBackendSetAttribute(descriptor d, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t count,
                                       const void *values) {
    switch ((int)name) {
        case CUDNN_ATTR_OPERATIONGRAPH_HANDLE: return CUDNN_STATUS_SUCCESS;
        case CUDNN_ATTR_DEVICEPROP_HANDLE:
        case CUDNN_ATTR_DEVICEPROP_DEVICE_ID: return describe_device(d);
        case CUDNN_ATTR_EXECUTION_PLAN_HANDLE:
            return attach_device(d, CUDNN_ATTR_EXECUTION_PLAN_DEVICEPROP);
        case CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH:
            attach_device(d, CUDNN_ATTR_ENGINEHEUR_DEVICEPROP);
            break;
        case CUDNN_ATTR_ENGINE_OPERATION_GRAPH: attach_device(d, CUDNN_ATTR_ENGINE_DEVICEPROP);
    }
    return REAL(cudnnBackendSetAttribute)(d, name, type, count, values);
}
