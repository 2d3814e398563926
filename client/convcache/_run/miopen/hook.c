/* Stands between a job and MIOpen. It tells `convcache run` of each convolution for which the job
 * wants a solver, and obeys the reply. ../miopen/finding.py makes the decisions.
 *
 *   find       the job has called Find, in either of its versions
 *   immediate  it has asked for solutions without a search, for the first time
 *   opened     we have had MIOpen open its find-db
 *   found      we have called Find
 *
 * A reply is OPEN, or FIND and a find mode. With no reply, the call goes on as it would alone. */
#include <stdlib.h>
#include <string.h>

#include "descriptors.h"
#include "../preload/symbols.h"

enum { OPEN = 1, FIND = 2 };
enum { FORWARD, DATA, WEIGHTS }; /* As in miopenProblemDirection_t. */
enum { MAX_STEPS = 8, SEEN = 1 << 14, PROBLEMS = 4 };

struct call {
    const void *site;
    struct problem problem;
    object conv; /* NULL if the find mode cannot be set. */
    int steps, status;
    bool has_run;
    struct conversation {
        struct text question;
        struct channel channel;
    } *conversation;
};

static void begin(struct call *call, const char *event) {
    if (!(call->conversation = calloc(1, sizeof *call->conversation))) return;
    struct text *question = &call->conversation->question;
    add(question, "{\"event\":\"%s\",\"can_set_mode\":%d", event, call->conv != NULL);
    describe_problem(call->site, &call->problem, question);
    add(question, "}");
}

/* Returns whether to call Find, perhaps again. `call->status` holds the result of the last time. */
static bool must_find(struct call *call) {
    struct conversation *c = call->conversation;
    int own_mode = call->problem.find_mode;
    if (c && call->has_run) {
        if (call->conv && own_mode) set_find_mode(call->site, call->conv, own_mode);
        c->question.length = 0;
        add(&c->question, "{\"event\":\"found\",\"status\":%d}", call->status);
    }
    while (c && call->steps++ < MAX_STEPS && ask(&c->channel, &c->question)) {
        if (take(&c->channel) == FIND) {
            int mode = take(&c->channel);
            if (call->conv && mode != own_mode) set_find_mode(call->site, call->conv, mode);
            return call->has_run = true;
        }
        open_database(call->site, call->problem.handle);
        c->question.length = 0;
        add(&c->question, "{\"event\":\"opened\"}");
    }
    if (c) hang_up(&c->channel);
    free(c);
    call->conversation = NULL;
    return call->has_run ? false : (call->has_run = true);
}

static void read_problem(struct call *call, object handle, int direction, object conv, object x,
                         object w, object y) {
    memset(&call->problem, 0, sizeof call->problem);
    call->problem.handle = handle;
    call->problem.direction = direction;
    read_convolution(call->site, conv, &call->problem);
    read_tensor(call->site, x, &call->problem.x);
    read_tensor(call->site, w, &call->problem.w);
    read_tensor(call->site, y, &call->problem.y);
}

/* Immediate mode may ask before every convolution, so `run` hears of a problem about once. */
static void note_immediate(struct call *call) {
    static _Atomic uint64_t seen[SEEN];
    uint64_t hash = 0;
    for (size_t at = 0; at < sizeof call->problem; at++)
        hash = (hash ^ ((unsigned char *)&call->problem)[at]) * 0x100000001b3;
    size_t slot = (hash >> 32) % SEEN;
    if (seen[slot] == hash || seen[slot ^ 1] == hash) return;
    begin(call, "immediate");
    must_find(call); /* `run` never replies FIND to that. */
    seen[seen[slot] ? slot ^ 1 : slot] = hash;
}

/* The functions that the job calls. Each direction passes its tensors in another order. */

#define FIND_1(name, direction, x, w, y)                                                          \
    EXPORT int name(object handle, object a, void *p, object b, void *q, object conv, object c,   \
                    void *r, int room, int *count, void *results, void *workspace, size_t size,   \
                    bool is_exhaustive) {                                                         \
        BIND(name, miopenStatusNotInitialized);                                                   \
        struct call call = {.site = __builtin_return_address(0), .conv = conv};                   \
        read_problem(&call, handle, direction, conv, x, w, y);                                    \
        for (begin(&call, "find"); must_find(&call);)                                             \
            call.status = real(handle, a, p, b, q, conv, c, r, room, count, results, workspace,   \
                               size, is_exhaustive);                                              \
        return call.status;                                                                       \
    }

#define IMMEDIATE(name, direction, x, w, y)                                                       \
    EXPORT int name(object handle, object a, object b, object conv, object c, size_t room,        \
                    size_t *count, void *solutions) {                                             \
        BIND(name, miopenStatusNotInitialized);                                                   \
        struct call call = {.site = __builtin_return_address(0)};                                 \
        read_problem(&call, handle, direction, conv, x, w, y);                                    \
        note_immediate(&call);                                                                    \
        return real(handle, a, b, conv, c, room, count, solutions);                               \
    }

FIND_1(miopenFindConvolutionForwardAlgorithm, FORWARD, a, b, c)
FIND_1(miopenFindConvolutionBackwardDataAlgorithm, DATA, c, b, a)
FIND_1(miopenFindConvolutionBackwardWeightsAlgorithm, WEIGHTS, b, c, a)
IMMEDIATE(miopenConvolutionForwardGetSolution, FORWARD, b, a, c)
IMMEDIATE(miopenConvolutionBackwardDataGetSolution, DATA, c, b, a)
IMMEDIATE(miopenConvolutionBackwardWeightsGetSolution, WEIGHTS, b, c, a)

/* A problem of Find 2.0 cannot be read back, so each thread keeps copies of its newest ones. */

static __thread struct copy {
    object owner;
    struct problem problem;
} copies[PROBLEMS];
static __thread unsigned created;

static struct copy *copy_of(object problem) {
    for (unsigned age = 1; problem && age <= PROBLEMS; age++) {
        struct copy *copy = &copies[(created - age) % PROBLEMS];
        if (copy->owner == problem) return copy;
    }
    return NULL;
}

EXPORT int miopenCreateConvProblem(object *problem, object conv, int direction) {
    BIND(miopenCreateConvProblem, miopenStatusNotInitialized);
    int status = real(problem, conv, direction);
    if (status) return status;
    struct copy *copy = &copies[created++ % PROBLEMS];
    *copy = (struct copy){*problem, {.direction = direction}};
    read_convolution(__builtin_return_address(0), conv, &copy->problem);
    return status;
}

EXPORT int miopenSetProblemTensorDescriptor(object problem, int role, object tensor) {
    BIND(miopenSetProblemTensorDescriptor, miopenStatusNotInitialized);
    int status = real(problem, role, tensor);
    struct copy *copy = status ? NULL : copy_of(problem);
    if (copy && miopenTensorConvolutionX <= role && role <= miopenTensorConvolutionY) {
        struct tensor *tensors[] = {&copy->problem.x, &copy->problem.w, &copy->problem.y};
        read_tensor(__builtin_return_address(0), tensor, tensors[role - miopenTensorConvolutionX]);
    }
    return status;
}

EXPORT int miopenDestroyProblem(object problem) {
    BIND(miopenDestroyProblem, miopenStatusNotInitialized);
    for (struct copy *copy; (copy = copy_of(problem));) copy->owner = NULL;
    return real(problem);
}

EXPORT int miopenFindSolutions(
    object handle, object problem, object options, object *solutions, size_t *count, size_t room) {
    BIND(miopenFindSolutions, miopenStatusNotInitialized);
    struct call call = {.site = __builtin_return_address(0)};
    const struct copy *copy = count ? copy_of(problem) : NULL;
    if (copy) {
        call.problem = copy->problem;
        call.problem.handle = handle;
        begin(&call, "find");
    }
    for (size_t made = 0; must_find(&call); made = call.status || !count ? 0 : *count) {
        while (made) destroy_solution(call.site, solutions[--made]);
        call.status = real(handle, problem, options, solutions, count, room);
    }
    return call.status;
}
