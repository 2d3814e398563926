/* Makes MIOpen claim to be a release in which every convolution may use TF32. */
#include <dlfcn.h>
#include <stddef.h>

int miopenGetVersion(size_t *major, size_t *minor, size_t *patch) {
    *major = 3, *minor = 6, *patch = 0;
    return 0;
}

int miopenGetConvolutionAttribute(void *conv, int attribute, int *value) {
    void *miopen = dlopen("libMIOpen.so.1", RTLD_LAZY | RTLD_NOLOAD);
    __typeof__(miopenGetConvolutionAttribute) *real = dlsym(miopen, __func__);
    return attribute == 3 ? *value = 0 : real(conv, attribute, value);
}
