/* The part of MIOpen's binary interface that we use, so that building needs no vendor's headers.
 * The names are those of miopen.h. A test compares the numbers. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef void *object;

enum {
    miopenStatusNotInitialized = 1,
    miopenFloat = 1,
    miopenTensorConvolutionX = 1,
    miopenTensorConvolutionY = 3,
    MIOPEN_CONVOLUTION_ATTRIB_DETERMINISTIC = 1,
};
/* Older headers lack these two. */
enum { MIOPEN_CONVOLUTION_ATTRIB_MATH_TYPE = 3 };
enum { miopenMathDefault = 0 };

int miopenGetVersion(size_t *major, size_t *minor, size_t *patch);

int miopenCreateTensorDescriptor(object *created);
int miopenSet4dTensorDescriptor(object tensor, int type, int n, int c, int h, int w);
int miopenGetTensorDescriptorSize(object tensor, int *rank);
int miopenGetTensorDescriptor(object tensor, int *type, int *sizes, int *strides);
int miopenDestroyTensorDescriptor(object tensor);

int miopenCreateConvolutionDescriptor(object *created);
int miopenGetConvolutionSpatialDim(object conv, int *rank);
int miopenGetConvolutionNdDescriptor(
    object conv, int room, int *rank, int *padding, int *strides, int *dilations, int *mode);
int miopenGetConvolutionGroupCount(object conv, int *groups);
int miopenGetConvolutionAttribute(object conv, int attribute, int *value);
int miopenGetConvolutionFindMode(object conv, int *mode);
int miopenSetConvolutionFindMode(object conv, int mode);
int miopenDestroyConvolutionDescriptor(object conv);

int miopenConvolutionForwardGetSolutionCount(
    object handle, object w, object x, object conv, object y, void *count);
struct solution { /* miopenConvSolution_t */
    float time;
    size_t workspace_size;
    uint64_t solution_id;
    int algorithm;
};
int miopenConvolutionForwardGetSolution(object handle, object w, object x, object conv, object y,
                                        size_t room, size_t *count, void *solutions);
int miopenConvolutionForwardGetSolutionWorkspaceSize(
    object handle, object w, object x, object conv, object y, uint64_t id, size_t *size);
int miopenDestroySolution(object solution);
