/* Stands between a job and MIOpen. It tells `convcache run` of each convolution for which the job
 * wants a solver, and obeys the reply. finding.py makes the decisions.
 *
 *   workspace  the job has asked how much workspace Find needs, for the first time
 *   find       it has called Find, in either of its versions
 *   immediate  it has asked for solutions without a search, for the first time
 *   opened     we have had MIOpen open its find-db
 *   found      we have called Find
 *   listed     we have asked MIOpen for its solutions, which searches nothing
 *   open       MIOpen is about to read its find-db, for a caller that goes past these functions
 *
 * A reply is OPEN, LIST, or FIND and a find mode. With none, the call goes on as it would alone. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../preload/files.h"
#include "../preload/symbols.h"
#include "descriptors.h"

enum { OPEN = 1, FIND = 2, LIST = 3 };
enum { FORWARD, DATA, WEIGHTS }; /* As in miopenProblemDirection_t. */
enum { MAX_STEPS = 20, SEEN = 1 << 14, PROBLEMS = 4 };

/* Whether this process calls MIOpen through the functions below, and not through `dlsym`. */
static _Atomic bool is_linked;

struct call {
    const void *site;
    struct problem problem;
    struct descriptors given; /* Find 2.0 gives none. */
    object conv; /* NULL if the find mode cannot be set. */
    long long workspace; /* How much the job has given to Find. */
    int steps, status;
    bool is_exhaustive, has_run;
    struct channel *channel;
};

static void begin(struct call *call, const char *event) {
    is_linked = true;
    if (!(call->channel = calloc(1, sizeof *call->channel))) return;
    struct text *text = begin_event(call->channel, "miopen", event);
    add(text, ",\"can_set_mode\":%d,\"exhaustive\":%d", call->conv != NULL, call->is_exhaustive);
    if (call->conv) add(text, ",\"workspace\":%lld", call->workspace);
    describe_problem(call->site, &call->problem, text);
    describe_variables(text);
}

/* Returns whether to call Find, perhaps again. `call->status` holds the result of the last time. */
static bool must_find(struct call *call) {
    struct channel *channel = call->channel;
    int own_mode = call->problem.find_mode;
    if (channel && call->has_run) {
        if (call->conv && own_mode) set_find_mode(call->site, call->conv, own_mode);
        add(begin_event(channel, "miopen", "found"), ",\"status\":%d", call->status);
    }
    while (channel && call->steps++ < MAX_STEPS && ask(channel)) {
        int64_t step = take(channel);
        if (step == FIND) {
            int mode = take(channel);
            if (call->conv && mode != own_mode) set_find_mode(call->site, call->conv, mode);
            return call->has_run = true;
        }
        if (step == LIST) {
            struct text *text = begin_event(channel, "miopen", "listed");
            describe_solutions(call->site, &call->problem, &call->given, text);
        } else {
            open_database(call->site, call->problem.handle);
            begin_event(channel, "miopen", "opened");
        }
    }
    if (channel) hang_up(channel);
    free(channel);
    call->channel = NULL;
    return call->has_run ? false : (call->has_run = true);
}

static void read_problem(struct call *call, object handle, int direction, object conv, object x,
                         object w, object y) {
    memset(&call->problem, 0, sizeof call->problem);
    call->given = (struct descriptors){x, w, conv, y};
    call->problem.handle = handle;
    call->problem.direction = direction;
    read_convolution(call->site, conv, &call->problem);
    read_tensor(call->site, x, &call->problem.x);
    read_tensor(call->site, w, &call->problem.w);
    read_tensor(call->site, y, &call->problem.y);
}

/* A job may ask before every convolution, so `run` hears of a problem about once. */
static void note_once(struct call *call, const char *event) {
    static _Atomic uint64_t seen[SEEN];
    uint64_t hash = *event;
    for (size_t at = 0; at < sizeof call->problem; at++)
        hash = (hash ^ ((unsigned char *)&call->problem)[at]) * 0x100000001b3;
    size_t slot = (hash >> 32) % SEEN;
    if (seen[slot] == hash || seen[slot ^ 1] == hash) return;
    begin(call, event);
    must_find(call); /* `run` never replies FIND to these. */
    seen[seen[slot] ? slot ^ 1 : slot] = hash;
}

/* The functions that the job calls. Each direction passes its tensors in another order. */

#define FIND_1(name, direction, x, w, y)                                                          \
    EXPORT int name(object handle, object a, void *p, object b, void *q, object conv, object c,   \
                    void *r, int room, int *count, void *results, void *workspace, size_t size,   \
                    bool is_exhaustive) {                                                         \
        BIND(name, miopenStatusNotInitialized);                                                   \
        struct call call = {.site = __builtin_return_address(0), .conv = conv};                   \
        call.is_exhaustive = is_exhaustive;                                                       \
        call.workspace = workspace ? size : 0;                                                    \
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
        note_once(&call, "immediate");                                                            \
        return real(handle, a, b, conv, c, room, count, solutions);                               \
    }

/* These read the find-db too, so the problem's line must be there first. */
#define QUERY(name, event, direction, x, w, y)                                                    \
    EXPORT int name(object handle, object a, object b, object conv, object c, void *result) {     \
        BIND(name, miopenStatusNotInitialized);                                                   \
        struct call call = {.site = __builtin_return_address(0)};                                 \
        read_problem(&call, handle, direction, conv, x, w, y);                                    \
        note_once(&call, event);                                                                  \
        return real(handle, a, b, conv, c, result);                                               \
    }

QUERY(miopenConvolutionForwardGetWorkSpaceSize, "workspace", FORWARD, b, a, c)
QUERY(miopenConvolutionBackwardDataGetWorkSpaceSize, "workspace", DATA, c, b, a)
QUERY(miopenConvolutionBackwardWeightsGetWorkSpaceSize, "workspace", WEIGHTS, b, c, a)
QUERY(miopenConvolutionForwardGetSolutionCount, "immediate", FORWARD, b, a, c)
QUERY(miopenConvolutionBackwardDataGetSolutionCount, "immediate", DATA, c, b, a)
QUERY(miopenConvolutionBackwardWeightsGetSolutionCount, "immediate", WEIGHTS, b, c, a)
FIND_1(miopenFindConvolutionForwardAlgorithm, FORWARD, a, b, c)
FIND_1(miopenFindConvolutionBackwardDataAlgorithm, DATA, c, b, a)
FIND_1(miopenFindConvolutionBackwardWeightsAlgorithm, WEIGHTS, b, c, a)
IMMEDIATE(miopenConvolutionForwardGetSolution, FORWARD, b, a, c)
IMMEDIATE(miopenConvolutionBackwardDataGetSolution, DATA, c, b, a)
IMMEDIATE(miopenConvolutionBackwardWeightsGetSolution, WEIGHTS, b, c, a)

/* That MIOpen opens its find-db is the first sign of a caller that uses `dlsym`. */
static FILE *note_opening(const char *path, const char *mode) {
    (void)mode;
    const char *suffix = is_linked ? NULL : strstr(path, ".ufdb.txt");
    if (!suffix || suffix[strlen(".ufdb.txt")]) return NULL;
    struct channel *channel = calloc(1, sizeof *channel);
    if (!channel) return NULL;
    struct text *text = begin_event(channel, "miopen", "open");
    add_string(text, "path", path);
    describe_variables(text);
    ask(channel);
    hang_up(channel);
    free(channel);
    return NULL;
}

__attribute__((constructor)) static void watch(void) { watch_openings(note_opening); }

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
