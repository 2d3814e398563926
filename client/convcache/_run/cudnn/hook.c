/* Stands between PyTorch and cuDNN. It tells `convcache run` of the steps in which PyTorch chooses
 * an engine for a convolution, and obeys the replies. search.py makes the decisions.
 *
 *   graph     PyTorch has made a graph of one convolution
 *   unusable  an engine that `run` offered cannot be configured for that graph
 *   list      PyTorch has been given a list of engine configurations, each of which gets a slot
 *   built     a slot's plan was built, or failed to build
 *   plans     PyTorch is about to time the plans that it still holds
 *   ran       it has run a plan, or failed to
 *   timed     it has read that run's time
 *   closed    it has destroyed the graph. Every later run is a real one
 *
 * PyTorch runs the first plan that works, in the order of their times. So we serve an answer by
 * giving it times, and its other plans stay behind the served one. Three rules hold whatever `run`
 * replies, and also once it has gone:
 *
 *   - No two plans get the same time, since PyTorch would drop the second.
 *   - A run is skipped only if another has already computed the same output.
 *   - A plan that has worked is refused only while PyTorch holds two others that have worked.
 *
 * A plan that was not made from a slot, such as a deserialized one, passes through. */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "../preload/symbols.h"
#include "descriptors.h"
#include "pytorch.h"

enum { MAX_SLOTS = 512, MAX_IN_FRONT = 10, MAX_BEHIND = 64, REMEMBERED = 16 };

struct slot {
    descriptor config, plan;
    int64_t estimate; /* Of its workspace, or -1. */
    int64_t given_ms; /* If it is not 0, PyTorch gets this in place of a measured time. */
    float reported_ms;
    bool is_refused, is_last_resort; /* These two are `run`'s to say. */
    bool is_deferred, exceeds_estimate, passed_filters, has_worked, is_timed;
};

/* One graph's search. It stays on one thread. */
struct search {
    descriptor graph, heuristics;
    descriptor computed_pack; /* The tensors of a run that has worked. */
    bool is_fallback, asks_about_lists, may_defer, has_checked_room, has_begun_timing;
    int list_count, front_count, slot_count;
    struct slot *running;
    struct engine front[MAX_IN_FRONT];
    struct slot slots[MAX_SLOTS];
};

struct thread {
    const void *site;
    /* cuDNN does not give back a tensor's alignment or a convolution's mode. */
    struct {
        descriptor owner;
        int64_t value;
    } remembered[REMEMBERED];
    unsigned remembered_count;
    descriptor operation, new_graph;
    struct text parts;
    struct channel channel;
    struct search search;
};

#define FOR_EACH_SLOT(name) \
    for (struct slot *name = t->search.slots; name < t->search.slots + t->search.slot_count; name++)

static __thread struct thread *t;
static pthread_key_t exit_key;
static bool has_exit_key;

static void end_thread(void *ended) {
    hang_up(&t->channel);
    t = NULL;
    free(ended);
}

static void create_exit_key(void) { has_exit_key = !pthread_key_create(&exit_key, end_thread); }

static bool begin_thread(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, create_exit_key);
    if (has_exit_key && (t = calloc(1, sizeof *t))) pthread_setspecific(exit_key, t);
    return t;
}

/* Talking to `run`. */

static bool is_connected(void) { return t->channel.owner; }
static int index_of(const struct slot *slot) { return slot - t->search.slots; }
static struct text *note(const char *event) { return begin_event(&t->channel, "cudnn", event); }

static struct text *note_status(const char *event, const struct slot *slot, int status) {
    struct text *text = note(event);
    add(text, ",\"slot\":%d,\"status\":%d", index_of(slot), status);
    return text;
}

static struct slot *take_slot(void) {
    return &t->search.slots[(uint64_t)take(&t->channel) % MAX_SLOTS];
}

static int64_t take_count(int64_t limit) {
    int64_t count = take(&t->channel);
    return count < limit ? count : limit;
}

static struct engine take_engine(void) {
    struct engine engine = {.index = take(&t->channel)};
    for (int64_t count = take(&t->channel); engine.knob_count < count;) {
        if (engine.knob_count == MAX_KNOBS) return (struct engine){.index = -1};
        engine.knobs[engine.knob_count].type = take(&t->channel);
        engine.knobs[engine.knob_count++].value = take(&t->channel);
    }
    return engine;
}

/* Asks about the last event, and obeys. Any engines to offer are left for `take_engine`. */
static void consult(void) {
    if (!is_connected() || !ask(&t->channel)) {
        hang_up(&t->channel);
        FOR_EACH_SLOT(slot) slot->is_refused = false;
        return;
    }
    for (int64_t left = take_count(MAX_SLOTS); left > 0; left--) take_slot()->is_refused = true;
    for (int64_t left = take_count(MAX_SLOTS); left > 0; left--) take_slot()->is_last_resort = true;
    for (int64_t left = take_count(MAX_SLOTS); left > 0; left--) {
        struct slot *slot = take_slot();
        slot->given_ms = take(&t->channel);
    }
}

static void end_search(void) {
    hang_up(&t->channel);
    memset(&t->search, 0, offsetof(struct search, front));
}

static void begin_search(descriptor graph) {
    struct search *s = &t->search;
    /* With `cudnn.benchmark` off, PyTorch may make the same graph again in one conversation. */
    if (!is_connected()) hang_up(&t->channel);
    memset(s, 0, offsetof(struct search, front));
    struct text *text = note("graph");
    add(text, "%s", t->parts.bytes);
    describe_surroundings(t->site, text);
    if (!ask(&t->channel)) return;
    s->graph = graph;
    s->asks_about_lists = take(&t->channel);
    for (int64_t count = take_count(MAX_IN_FRONT); s->front_count < count;)
        s->front[s->front_count++] = take_engine();
}

/* Reading the problem, as PyTorch puts it together. */

static void remember(descriptor owner, int64_t value) {
    unsigned at = t->remembered_count++ % REMEMBERED;
    t->remembered[at].owner = owner;
    t->remembered[at].value = value;
}

static int64_t recall(descriptor owner) {
    for (unsigned age = 1; age <= REMEMBERED; age++) {
        unsigned at = (t->remembered_count - age) % REMEMBERED;
        if (t->remembered[at].owner == owner) return t->remembered[at].value;
    }
    return -1;
}

static void add_part(descriptor operation, int name, descriptor part) {
    /* Each direction has six attributes in a row. The first two are scalars. */
    static const char *const roles[] = {"", "", "conv", "w", "x", "y"};
    int offset = name - ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA;
    if (operation != t->operation) {
        t->operation = operation;
        t->parts.length = 0;
        add(&t->parts, ",\"direction\":%d", offset / 6);
    }
    bool is_tensor = offset % 6 > 2;
    add(&t->parts, ",\"%s\":{\"%s\":%lld", roles[offset % 6], is_tensor ? "alignment" : "mode",
        (long long)recall(part));
    (is_tensor ? describe_tensor : describe_convolution)(t->site, &t->parts, part);
    add(&t->parts, "}");
}

static void note_attribute(descriptor d, int name, int type, int64_t count, const void *values) {
    struct search *s = &t->search;
    descriptor first = type == TYPE_BACKEND_DESCRIPTOR ? *(const descriptor *)values : NULL;
    if (name == ATTR_TENSOR_BYTE_ALIGNMENT) {
        remember(d, *(const int64_t *)values);
    } else if (name == ATTR_CONVOLUTION_CONV_MODE) {
        remember(d, *(const int *)values);
    } else if (ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA <= name &&
               name <= ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY) {
        if (first) add_part(d, name, first);
    } else if (name == ATTR_OPERATIONGRAPH_OPS) {
        t->new_graph = count == 1 && first == t->operation ? d : NULL;
        if (!t->new_graph) end_search();
    } else if (name == ATTR_ENGINEHEUR_OPERATION_GRAPH) {
        s->heuristics = first == s->graph ? d : NULL;
    } else if (name == ATTR_ENGINEHEUR_MODE) {
        s->is_fallback = *(const int *)values == HEUR_MODE_FALLBACK;
    } else if (name == ATTR_EXECUTION_PLAN_ENGINE_CONFIG && first) {
        FOR_EACH_SLOT(slot) if (slot->config == first) slot->plan = d;
    }
}

/* Following the search. */

static struct slot *slot_of(descriptor plan) {
    if (t && plan) FOR_EACH_SLOT(slot) if (slot->plan == plan) return slot;
    return NULL;
}

/* With `cudnn.benchmark` off, PyTorch takes one list for a graph, and closes that before a run. */
static bool is_timing(void) { return t->search.graph && t->search.list_count == 2; }

static struct slot *add_slot(descriptor config) {
    struct slot *slot = &t->search.slots[t->search.slot_count++];
    *slot = (struct slot){config, .estimate = config ? workspace_of_config(t->site, config) : -1};
    return slot;
}

static int64_t offer_in_front(int64_t room, descriptor *configs) {
    struct search *s = &t->search;
    int64_t given = 0;
    for (int i = 0; i < s->front_count && given < room; i++) {
        int status = configure(t->site, configs[given], s->graph, &s->front[i]);
        if (status) add(note("unusable"), ",\"offer\":%d,\"status\":%d", i, status);
        given += !status;
    }
    return given;
}

static int list_configs(
    __typeof__(cudnnBackendGetAttribute) *get, int64_t room, int64_t *count, descriptor *configs) {
    struct search *s = &t->search;
    int64_t given = s->is_fallback ? 0 : offer_in_front(room, configs), real = 0;
    int status = 0;
    if (given < room)
        status = get(s->heuristics, ATTR_ENGINEHEUR_RESULTS, TYPE_BACKEND_DESCRIPTOR, room - given,
                     &real, configs + given);
    *count = given += real;
    if (status || given > room || s->slot_count + given + MAX_BEHIND > MAX_SLOTS) {
        end_search();
        return status;
    }

    s->list_count++;
    struct text *text = note("list");
    add(text, ",\"fallback\":%d,\"configs\":[", s->is_fallback);
    for (int64_t i = 0; i < given; i++) {
        long long estimate = add_slot(configs[i])->estimate;
        add(text, "%s{\"workspace\":%lld", i ? "," : "", estimate);
        describe_config(t->site, text, configs[i]);
        add(text, "}");
    }
    add(text, "]");
    if (!s->asks_about_lists) return 0;

    consult();
    for (int64_t left = take_count(MAX_BEHIND); left > 0; left--) {
        struct engine engine = take_engine();
        bool is_made = *count < room && !configure(t->site, configs[*count], s->graph, &engine);
        add_slot(is_made ? configs[(*count)++] : NULL)->is_last_resort = true;
    }
    return 0;
}

static int build(struct slot *slot) {
    int status = finalize(t->site, slot->plan);
    long long workspace = status ? -1 : workspace_of_plan(t->site, slot->plan);
    add(note_status("built", slot, status), ",\"workspace\":%lld", workspace);
    /* Behind a served plan, the others are built only if they must run, since some take a second
     * to compile. PyTorch then allocates their estimates, so this one's must have been right. */
    if (t->search.front_count && index_of(slot) == 0)
        t->search.may_defer = !status && workspace == slot->estimate;
    slot->exceeds_estimate = slot->is_deferred && workspace > slot->estimate;
    slot->is_deferred = false;
    return status;
}

static void begin_timing(void) {
    t->search.has_begun_timing = true;
    int64_t held[MAX_SLOTS], passed[MAX_SLOTS], held_count = 0, passed_count = 0;
    FOR_EACH_SLOT(slot) {
        if (slot->plan) held[held_count++] = index_of(slot);
        if (slot->passed_filters) passed[passed_count++] = index_of(slot);
    }
    struct text *text = note("plans");
    add_numbers(text, "held", held, held_count);
    if (t->search.has_checked_room) add_numbers(text, "passed_filters", passed, passed_count);
    consult();
}

static bool must_pass_over(const struct slot *slot) {
    if (!slot->has_worked) return slot->is_last_resort && t->search.computed_pack;
    int others = 0;
    FOR_EACH_SLOT(other) others += other->plan && other->has_worked && !other->is_refused;
    return slot->is_refused && others >= 2;
}

static float unlike_earlier_times(float ms) {
    FOR_EACH_SLOT(slot) {
        if (slot->is_timed && slot->reported_ms == ms)
            return unlike_earlier_times(ms + (ms < 0 ? -ms : ms) * 1e-6f + 1e-9f);
    }
    return ms;
}

static void close_graph(void) {
    struct search *s = &t->search;
    bool was_timing = is_timing(), has_worked = false, has_measured = false;
    s->graph = s->heuristics = s->computed_pack = s->running = NULL;
    if (!was_timing) return;
    FOR_EACH_SLOT(slot) {
        has_worked |= slot->has_worked;
        has_measured |= slot->is_timed && !slot->given_ms;
    }
    note("closed");
    if (has_measured) consult();
    if (!has_worked) end_search(); /* PyTorch will now raise, and `run` must free its lease. */
}

static void forget(descriptor d) {
    struct search *s = &t->search;
    if (d == t->operation) t->operation = NULL;
    if (d == t->new_graph) t->new_graph = NULL;
    /* Addresses are used again at once, so a destroyed descriptor must match nothing. */
    FOR_EACH_SLOT(slot) {
        if (slot->config == d) slot->config = NULL;
        if (slot->plan == d) slot->plan = NULL;
    }
    if (d == s->heuristics) s->heuristics = NULL;
    if (d == s->computed_pack) s->computed_pack = NULL;
    if (d == s->graph) close_graph();
}

/* The functions that the job calls. */

EXPORT int cudnnBackendSetAttribute(
    descriptor d, int name, int type, int64_t count, const void *values) {
    BIND(cudnnBackendSetAttribute, STATUS_NOT_INITIALIZED);
    int status = real(d, name, type, count, values);
    if (status || count <= 0 || strcmp(binding->caller, PYTORCH_LIBRARY)) return status;
    if (t || begin_thread()) {
        t->site = __builtin_return_address(0);
        note_attribute(d, name, type, count, values);
    }
    return status;
}

EXPORT int cudnnBackendGetAttribute(
    descriptor d, int name, int type, int64_t room, int64_t *count, void *values) {
    BIND(cudnnBackendGetAttribute, STATUS_NOT_INITIALIZED);
    struct slot *slot = slot_of(d);
    if (slot && slot->is_deferred) {
        if (name == ATTR_EXECUTION_PLAN_WORKSPACE_SIZE && room > 0) {
            *(int64_t *)values = slot->estimate;
            if (count) *count = 1;
            return 0;
        }
        build(slot);
    }
    if (name != ATTR_ENGINEHEUR_RESULTS || !t || !d || d != t->search.heuristics || !count)
        return real(d, name, type, room, count, values);
    if (room > 0) return list_configs(real, room, count, values);
    /* The caller asks how much room to make, and will keep only what we then fill. */
    struct search *s = &t->search;
    int status = real(d, name, type, room, count, values);
    if (!status) *count += s->is_fallback ? s->asks_about_lists * MAX_BEHIND : s->front_count;
    return status;
}

EXPORT int cudnnBackendFinalize(descriptor d) {
    BIND(cudnnBackendFinalize, STATUS_NOT_INITIALIZED);
    struct slot *slot = slot_of(d);
    if (slot) {
        if (slot->is_refused) return STATUS_NOT_SUPPORTED;
        slot->is_deferred = is_timing() && t->search.may_defer && slot->estimate >= 0;
        return slot->is_deferred ? 0 : build(slot);
    }
    int status = real(d);
    if (!status && t && d == t->new_graph) begin_search(d);
    return status;
}

/* PyTorch asks this after it has dropped plans by its errata, and before it drops any for room. */
EXPORT int cudaMemGetInfo(size_t *available, size_t *total) {
    BIND(cudaMemGetInfo, STATUS_NOT_INITIALIZED);
    if (t && is_timing() && !t->search.has_checked_room) {
        t->search.has_checked_room = true;
        FOR_EACH_SLOT(slot) slot->passed_filters = slot->plan;
    }
    return real(available, total);
}

EXPORT int cudnnBackendExecute(void *handle, descriptor plan, descriptor pack) {
    BIND(cudnnBackendExecute, STATUS_NOT_INITIALIZED);
    struct slot *slot = slot_of(plan);
    if (!slot) return real(handle, plan, pack);

    struct search *s = &t->search;
    if (is_timing() && !s->has_begun_timing) begin_timing();
    if (must_pass_over(slot)) return STATUS_NOT_SUPPORTED;
    if (is_timing() && slot->given_ms && pack && pack == s->computed_pack) {
        s->running = slot;
        return 0;
    }
    if ((slot->is_deferred && build(slot)) || slot->exceeds_estimate) return STATUS_NOT_SUPPORTED;

    int status = real(handle, plan, pack);
    /* A plan's second run in a row is being timed, and an event would add to its time. */
    if (status || slot != s->running) {
        bool has_faulted = status && has_gpu_faulted(t->site);
        add(note_status("ran", slot, status), ",\"faulted\":%d", has_faulted);
    }
    slot->has_worked = !status;
    if (is_timing()) {
        s->running = status ? NULL : slot;
        if (!status) s->computed_pack = pack;
    } else if (!status) {
        if (is_connected()) tell(&t->channel);
        end_search();
    }
    return status;
}

EXPORT int cudaEventElapsedTime(float *ms, void *start, void *stop) {
    BIND(cudaEventElapsedTime, STATUS_NOT_INITIALIZED);
    struct slot *slot = t && !strcmp(binding->caller, PYTORCH_LIBRARY) ? t->search.running : NULL;
    if (!slot) return real(ms, start, stop);

    t->search.running = NULL;
    if (!slot->given_ms) {
        int status = real(ms, start, stop);
        /* In whole nanoseconds, since the job's locale may write a comma for the point. */
        add(note_status("timed", slot, status), ",\"ns\":%.0f", status ? 0 : *ms * 1e6);
        consult();
    }
    *ms = slot->reported_ms = unlike_earlier_times(slot->given_ms ?: *ms);
    slot->is_timed = true;
    return 0;
}

EXPORT int cudnnBackendDestroyDescriptor(descriptor d) {
    BIND(cudnnBackendDestroyDescriptor, STATUS_NOT_INITIALIZED);
    if (t && d) forget(d);
    return real(d);
}
