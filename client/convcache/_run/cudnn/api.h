/* The part of cuDNN's binary interface that we use, so that building needs no vendor's headers.
 * The names are those of cudnn_graph.h, less "CUDNN_". A test compares the numbers. */
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef void *descriptor;

enum {
    STATUS_NOT_INITIALIZED = 1001,
    STATUS_NOT_SUPPORTED = 3000,

    HEUR_MODE_FALLBACK = 2,

    BACKEND_ENGINE_DESCRIPTOR = 2,
    BACKEND_ENGINECFG_DESCRIPTOR = 3,
    BACKEND_KNOB_CHOICE_DESCRIPTOR = 7,

    TYPE_DATA_TYPE = 1,
    TYPE_INT64 = 3,
    TYPE_KNOB_TYPE = 9,
    TYPE_NUMERICAL_NOTE = 11,
    TYPE_BACKEND_DESCRIPTOR = 15,

    ATTR_CONVOLUTION_COMP_TYPE = 100,
    ATTR_CONVOLUTION_CONV_MODE = 101,
    ATTR_CONVOLUTION_DILATIONS = 102,
    ATTR_CONVOLUTION_FILTER_STRIDES = 103,
    ATTR_CONVOLUTION_POST_PADDINGS = 104,
    ATTR_CONVOLUTION_PRE_PADDINGS = 105,
    ATTR_ENGINEHEUR_MODE = 200,
    ATTR_ENGINEHEUR_OPERATION_GRAPH = 201,
    ATTR_ENGINEHEUR_RESULTS = 202,
    ATTR_ENGINECFG_ENGINE = 300,
    ATTR_ENGINECFG_KNOB_CHOICES = 302,
    ATTR_ENGINECFG_WORKSPACE_SIZE = 303,
    ATTR_EXECUTION_PLAN_ENGINE_CONFIG = 401,
    ATTR_EXECUTION_PLAN_WORKSPACE_SIZE = 402,
    ATTR_KNOB_CHOICE_KNOB_TYPE = 600,
    ATTR_KNOB_CHOICE_KNOB_VALUE = 601,
    ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA = 700,
    ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY = 717,
    ATTR_OPERATIONGRAPH_OPS = 801,
    ATTR_TENSOR_BYTE_ALIGNMENT = 900,
    ATTR_TENSOR_DATA_TYPE = 901,
    ATTR_TENSOR_DIMENSIONS = 902,
    ATTR_TENSOR_STRIDES = 903,
    ATTR_ENGINE_OPERATION_GRAPH = 1300,
    ATTR_ENGINE_GLOBAL_INDEX = 1301,
    ATTR_ENGINE_NUMERICAL_NOTE = 1303,
};

int cudnnBackendCreateDescriptor(int kind, descriptor *created);
int cudnnBackendDestroyDescriptor(descriptor d);
int cudnnBackendSetAttribute(descriptor d, int name, int type, int64_t count, const void *values);
int cudnnBackendGetAttribute(
    descriptor d, int name, int type, int64_t room, int64_t *count, void *values);
int cudnnBackendFinalize(descriptor d);
int cudnnBackendExecute(void *handle, descriptor plan, descriptor pack);
int cudaEventElapsedTime(float *ms, void *start, void *stop);
int cudaMemGetInfo(size_t *available, size_t *total);
