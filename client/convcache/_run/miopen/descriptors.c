#include "descriptors.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "../preload/symbols.h"

/* Calls a function of the job's MIOpen. An older release may lack it, which counts as a failure. */
#define CALL(name, ...)                                                \
    ({                                                                 \
        const struct binding *found = binding_of(#name, site);         \
        __typeof__(name) *function = found ? found->function : NULL;   \
        function ? function(__VA_ARGS__) : miopenStatusNotInitialized; \
    })

void read_tensor(const void *site, object tensor, struct tensor *copy) {
    int rank;
    if (tensor && !CALL(miopenGetTensorDescriptorSize, tensor, &rank) && rank <= MAX_RANK &&
        !CALL(miopenGetTensorDescriptor, tensor, &copy->type, copy->sizes, copy->strides))
        copy->rank = rank;
}

static bool allows_tf32(const void *site, object conv) {
    /* A release that lacks the attribute prints an error each time that it is asked for it. */
    static _Atomic bool is_unknown;
    size_t major, minor, patch;
    int math;
    if (is_unknown || CALL(miopenGetVersion, &major, &minor, &patch) ||
        major * 10000 + minor * 100 + patch < 30501 ||
        CALL(miopenGetConvolutionAttribute, conv, MIOPEN_CONVOLUTION_ATTRIB_MATH_TYPE, &math)) {
        is_unknown = true;
        return false;
    }
    return math == miopenMathDefault;
}

void read_convolution(const void *site, object conv, struct problem *copy) {
    int rank;
    if (!conv || CALL(miopenGetConvolutionSpatialDim, conv, &rank) || rank > MAX_RANK) return;
    CALL(miopenGetConvolutionNdDescriptor, conv, rank, &copy->rank, copy->padding, copy->strides,
         copy->dilations, &copy->is_transposed);
    CALL(miopenGetConvolutionGroupCount, conv, &copy->groups);
    CALL(miopenGetConvolutionAttribute, conv, MIOPEN_CONVOLUTION_ATTRIB_DETERMINISTIC,
         &copy->is_deterministic);
    CALL(miopenGetConvolutionFindMode, conv, &copy->find_mode);
    copy->allows_tf32 = allows_tf32(site, conv);
}

static void add_ints(struct text *text, const char *key, const int *values, int count) {
    int64_t wide[MAX_RANK];
    for (int i = 0; i < count; i++) wide[i] = values[i];
    add_numbers(text, key, wide, count);
}

static void add_tensor(struct text *text, const char *key, const struct tensor *tensor) {
    add(text, ",\"%s\":{\"type\":%d", key, tensor->type);
    add_ints(text, "sizes", tensor->sizes, tensor->rank);
    add_ints(text, "strides", tensor->strides, tensor->rank);
    add(text, "}");
}

void describe_problem(const void *site, const struct problem *p, struct text *text) {
    add(text, ",\"handle\":\"%p\",\"direction\":%d,\"transposed\":%d,\"groups\":%d", p->handle,
        p->direction, p->is_transposed, p->groups);
    add(text, ",\"deterministic\":%d,\"allows_tf32\":%d,\"mode\":%d", p->is_deterministic,
        p->allows_tf32, p->find_mode);
    add_ints(text, "padding", p->padding, p->rank);
    add_ints(text, "stride", p->strides, p->rank);
    add_ints(text, "dilation", p->dilations, p->rank);
    add_tensor(text, "x", &p->x);
    add_tensor(text, "w", &p->w);
    add_tensor(text, "y", &p->y);
    add_string(text, "library_path", library_of("miopenCreateTensorDescriptor", site));
}

void describe_variables(struct text *text) {
    for (char **variable = environ; variable && *variable; variable++) {
        char key[32];
        if (strncmp(*variable, "MIOPEN_", strlen("MIOPEN_"))) continue;
        snprintf(key, sizeof key, "variable %td", variable - environ);
        add_string(text, key, *variable);
    }
}

void describe_solutions(
    const void *site, const struct problem *p, const struct descriptors *given, struct text *text) {
#define NAMES(pass) \
    {"miopenConvolution" #pass "GetSolution", "miopenConvolution" #pass "GetSolutionWorkspaceSize"}
    static const char *const names[][2] = {
        NAMES(Forward), NAMES(BackwardData), NAMES(BackwardWeights)};
    const struct binding *list = binding_of(names[p->direction][0], site);
    const struct binding *measure = binding_of(names[p->direction][1], site);
    __typeof__(miopenConvolutionForwardGetSolution) *get = list ? list->function : NULL;
    __typeof__(miopenConvolutionForwardGetSolutionWorkspaceSize) *get_size =
        measure ? measure->function : NULL;
    /* Each direction passes its tensors in another order. */
    const object *tensors = (const object[][3]){{given->w, given->x, given->y},
                                                {given->y, given->w, given->x},
                                                {given->y, given->x, given->w}}[p->direction];
    struct solution found[16];
    size_t count = 0, room = sizeof found / sizeof *found;
    int64_t numbers[3 * sizeof found / sizeof *found], length = 0;
    if (!get || !get_size || !given->conv ||
        get(p->handle, tensors[0], tensors[1], given->conv, tensors[2], room, &count, found))
        count = 0;
    for (size_t i = 0, size; i < count && i < room; i++) {
        uint64_t id = found[i].solution_id;
        if (get_size(p->handle, tensors[0], tensors[1], given->conv, tensors[2], id, &size)) continue;
        numbers[length++] = id;
        numbers[length++] = found[i].time > 0 && found[i].time < 1e9f ? found[i].time * 100.0 : 0;
        numbers[length++] = size;
    }
    add_numbers(text, "solutions", numbers, length);
}

void destroy_solution(const void *site, object solution) { CALL(miopenDestroySolution, solution); }

void set_find_mode(const void *site, object conv, int mode) {
    CALL(miopenSetConvolutionFindMode, conv, mode);
}

void open_database(const void *site, object handle) {
    object one, conv;
    size_t count;
    if (CALL(miopenCreateTensorDescriptor, &one)) return;
    if (!CALL(miopenCreateConvolutionDescriptor, &conv)) {
        CALL(miopenSet4dTensorDescriptor, one, miopenFloat, 1, 1, 1, 1);
        CALL(miopenConvolutionForwardGetSolutionCount, handle, one, one, conv, one, &count);
        CALL(miopenDestroyConvolutionDescriptor, conv);
    }
    CALL(miopenDestroyTensorDescriptor, one);
}
