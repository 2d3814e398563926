#include "pytorch.h"

#include <stdlib.h>

#include "../preload/symbols.h"

static const char *const variables[] = {
    "CUDNN_CONV_WSCAP_DBG", "CUDNN_ERRATA_JSON_FILE", "NVIDIA_TF32_OVERRIDE"};

/* cuDNN is never told of these settings. The getters are C++, and no stable interface. */
static void add_settings(struct text *text) {
#define GETTER(name) loaded_symbol("libtorch_cpu.so", name)
    void *(*global_context)(void) = GETTER("_ZN2at13globalContextEv");
    bool (*benchmark)(void *) = GETTER("_ZNK2at7Context14benchmarkCuDNNEv");
    int (*limit)(void *) = GETTER("_ZNK2at7Context19benchmarkLimitCuDNNEv");
    bool (*cudnn_deterministic)(void *) = GETTER("_ZNK2at7Context18deterministicCuDNNEv");
    bool (*all_deterministic)(void *) = GETTER("_ZNK2at7Context23deterministicAlgorithmsEv");
    bool (*tf32)(void *, int64_t) =
        GETTER("_ZNK2at7Context14allowTF32CuDNNESt8optionalINS_9Float32OpEE");
    if (!(global_context && benchmark && limit && cudnn_deterministic && all_deterministic && tf32))
        return;
    const int64_t for_convolutions = 1LL << 32 | 1; /* std::optional(Float32Op::CONV) */
    void *context = global_context();
    bool is_deterministic = cudnn_deterministic(context) || all_deterministic(context);
    add(text, ",\"settings\":{\"benchmark\":%d,\"limit\":%d,\"deterministic\":%d,\"tf32\":%d}",
        benchmark(context), limit(context), is_deterministic, tf32(context, for_convolutions));
}

static void *function_of(const char *name, const void *site) {
    const struct binding *found = binding_of(name, site);
    return found ? found->function : NULL;
}

static void add_device(const void *site, struct text *text) {
    int (*current)(int *) = function_of("cudaGetDevice", site);
    int (*device_at)(int *, int) = loaded_symbol("libcuda.so.1", "cuDeviceGet");
    int (*name_of)(char *, int, int) = loaded_symbol("libcuda.so.1", "cuDeviceGetName");
    int (*attribute)(int *, int, int) = loaded_symbol("libcuda.so.1", "cuDeviceGetAttribute");
    size_t (*cudnn_version)(void) = function_of("cudnnGetVersion", site);
    size_t (*cuda_version)(void) = function_of("cudnnGetCudartVersion", site);
    const int multiprocessor_count = 16; /* CUdevice_attribute */
    int ordinal, device, sms;
    char name[256] = "";
    if (current && device_at && name_of && cudnn_version && cuda_version &&
        !current(&ordinal) && !device_at(&device, ordinal) &&
        !name_of(name, sizeof name - 1, device)) {
        add_string(text, "device", name);
        add(text, ",\"cudnn\":%zu,\"cuda\":%zu", cudnn_version(), cuda_version());
        if (attribute && !attribute(&sms, multiprocessor_count, device) && sms > 0)
            add(text, ",\"sms\":%d", sms);
    }
}

void describe_surroundings(const void *site, struct text *text) {
    add_settings(text);
    add_device(site, text);
    for (size_t i = 0; i < sizeof variables / sizeof *variables; i++) {
        const char *value = getenv(variables[i]);
        if (value && *value) add_string(text, variables[i], value);
    }
}
