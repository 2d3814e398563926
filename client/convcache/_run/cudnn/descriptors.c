#include "descriptors.h"

#include "../preload/symbols.h"

enum { MAX_VALUES = 32 };

#define CALL(name, ...)                                                                       \
    __extension__({                                                                           \
        const struct binding *found = binding_of(#name, site);                                \
        found ? ((__typeof__(name) *)found->function)(__VA_ARGS__) : STATUS_NOT_INITIALIZED; \
    })

static descriptor create(const void *site, int kind) {
    descriptor created;
    return CALL(cudnnBackendCreateDescriptor, kind, &created) ? NULL : created;
}

static void destroy(const void *site, descriptor d) {
    if (d) CALL(cudnnBackendDestroyDescriptor, d);
}

/* Returns the number of values that it read, which is 0 on any failure. */
static int64_t get(const void *site, descriptor d, int name, int type, int64_t room, void *values) {
    int64_t count = 0;
    if (CALL(cudnnBackendGetAttribute, d, name, type, room, &count, values)) return 0;
    return count < room ? count : room;
}

static int set(const void *site, descriptor d, int name, int type, int64_t n, const void *values) {
    return CALL(cudnnBackendSetAttribute, d, name, type, n, values);
}

/* Adds an attribute that holds int64s or enums, as a list. */
static void add_attribute(
    const void *site, struct text *text, const char *key, descriptor d, int name, int type) {
    int64_t values[MAX_VALUES];
    int enums[MAX_VALUES];
    void *target = type == TYPE_INT64 ? (void *)values : enums;
    int64_t count = get(site, d, name, type, MAX_VALUES, target);
    for (int64_t i = 0; type != TYPE_INT64 && i < count; i++) values[i] = enums[i];
    add_numbers(text, key, values, count);
}

/* Adds an attribute that holds one value, which is -1 if cuDNN does not give it. */
static void add_one(
    const void *site, struct text *text, const char *key, descriptor d, int name, int type) {
    int64_t value = -1;
    int as_enum = -1;
    if (!get(site, d, name, type, 1, type == TYPE_INT64 ? (void *)&value : &as_enum)) value = -1;
    add(text, ",\"%s\":%lld", key, type == TYPE_INT64 ? (long long)value : as_enum);
}

void describe_tensor(const void *site, struct text *text, descriptor tensor) {
    add_one(site, text, "type", tensor, ATTR_TENSOR_DATA_TYPE, TYPE_DATA_TYPE);
    add_attribute(site, text, "sizes", tensor, ATTR_TENSOR_DIMENSIONS, TYPE_INT64);
    add_attribute(site, text, "strides", tensor, ATTR_TENSOR_STRIDES, TYPE_INT64);
}

void describe_convolution(const void *site, struct text *text, descriptor conv) {
    add_one(site, text, "type", conv, ATTR_CONVOLUTION_COMP_TYPE, TYPE_DATA_TYPE);
    add_attribute(site, text, "before", conv, ATTR_CONVOLUTION_PRE_PADDINGS, TYPE_INT64);
    add_attribute(site, text, "after", conv, ATTR_CONVOLUTION_POST_PADDINGS, TYPE_INT64);
    add_attribute(site, text, "strides", conv, ATTR_CONVOLUTION_FILTER_STRIDES, TYPE_INT64);
    add_attribute(site, text, "dilations", conv, ATTR_CONVOLUTION_DILATIONS, TYPE_INT64);
}

static void add_knobs(const void *site, struct text *text, descriptor config) {
    descriptor knobs[MAX_KNOBS];
    for (int i = 0; i < MAX_KNOBS; i++) knobs[i] = create(site, BACKEND_KNOB_CHOICE_DESCRIPTOR);
    int64_t pairs[2 * MAX_KNOBS] = {0};
    int64_t count =
        get(site, config, ATTR_ENGINECFG_KNOB_CHOICES, TYPE_BACKEND_DESCRIPTOR, MAX_KNOBS, knobs);
    for (int64_t i = 0; i < count; i++) {
        int type = -1;
        get(site, knobs[i], ATTR_KNOB_CHOICE_KNOB_TYPE, TYPE_KNOB_TYPE, 1, &type);
        get(site, knobs[i], ATTR_KNOB_CHOICE_KNOB_VALUE, TYPE_INT64, 1, &pairs[2 * i + 1]);
        pairs[2 * i] = type;
    }
    add_numbers(text, "knobs", pairs, 2 * count);
    for (int i = 0; i < MAX_KNOBS; i++) destroy(site, knobs[i]);
}

void describe_config(const void *site, struct text *text, descriptor config) {
    descriptor engine = create(site, BACKEND_ENGINE_DESCRIPTOR);
    get(site, config, ATTR_ENGINECFG_ENGINE, TYPE_BACKEND_DESCRIPTOR, 1, &engine);
    add_one(site, text, "engine", engine, ATTR_ENGINE_GLOBAL_INDEX, TYPE_INT64);
    add_attribute(site, text, "notes", engine, ATTR_ENGINE_NUMERICAL_NOTE, TYPE_NUMERICAL_NOTE);
    destroy(site, engine);
    add_knobs(site, text, config);
}

static int64_t workspace_of(const void *site, descriptor d, int name) {
    int64_t size;
    return get(site, d, name, TYPE_INT64, 1, &size) ? size : -1;
}

int64_t workspace_of_config(const void *site, descriptor config) {
    return workspace_of(site, config, ATTR_ENGINECFG_WORKSPACE_SIZE);
}

int64_t workspace_of_plan(const void *site, descriptor plan) {
    return workspace_of(site, plan, ATTR_EXECUTION_PLAN_WORKSPACE_SIZE);
}

int finalize(const void *site, descriptor d) { return CALL(cudnnBackendFinalize, d); }

static int fill(const void *site, descriptor config, descriptor engine, descriptor *knobs, int n) {
    return set(site, config, ATTR_ENGINECFG_ENGINE, TYPE_BACKEND_DESCRIPTOR, 1, &engine)
               ?: set(site, config, ATTR_ENGINECFG_KNOB_CHOICES, TYPE_BACKEND_DESCRIPTOR, n, knobs)
               ?: finalize(site, config);
}

int configure(const void *site, descriptor config, descriptor graph, const struct engine *wanted) {
    descriptor engine = create(site, BACKEND_ENGINE_DESCRIPTOR), knobs[MAX_KNOBS];
    int status = set(site, engine, ATTR_ENGINE_OPERATION_GRAPH, TYPE_BACKEND_DESCRIPTOR, 1, &graph)
                     ?: set(site, engine, ATTR_ENGINE_GLOBAL_INDEX, TYPE_INT64, 1, &wanted->index)
                     ?: finalize(site, engine);
    int count = 0;
    for (; !status && count < wanted->knob_count; count++) {
        descriptor knob = knobs[count] = create(site, BACKEND_KNOB_CHOICE_DESCRIPTOR);
        int type = wanted->knobs[count].type;
        const int64_t *value = &wanted->knobs[count].value;
        status = set(site, knob, ATTR_KNOB_CHOICE_KNOB_TYPE, TYPE_KNOB_TYPE, 1, &type)
                     ?: set(site, knob, ATTR_KNOB_CHOICE_KNOB_VALUE, TYPE_INT64, 1, value)
                     ?: finalize(site, knob);
    }
    /* A failure would spoil the caller's descriptor, so one of our own goes first. */
    descriptor trial = create(site, BACKEND_ENGINECFG_DESCRIPTOR);
    status = status ?: fill(site, trial, engine, knobs, count)
                    ?: fill(site, config, engine, knobs, count);
    destroy(site, trial);
    while (count--) destroy(site, knobs[count]);
    destroy(site, engine);
    return status;
}

bool has_gpu_faulted(const void *site) {
    size_t available, total;
    return CALL(cudaMemGetInfo, &available, &total);
}
