/* Stands between PyTorch and cuDNN. It tells `convcache run` of each step in which PyTorch chooses
 * an engine for a convolution, and obeys the reply. ../cudnn/search.py makes the decisions.
 *
 *   graph    PyTorch has made a graph of one convolution
 *   list     it has been given a list of engine configurations, each of which gets a slot
 *   built    it has tried to build a slot's plan
 *   ran      it has tried to run one
 *   timed    it has read that run's time
 *   closed   it has destroyed the graph
 *
 * A reply holds the slots that must not build or run, those that need not be timed, and engines to
 * offer: in front of cuDNN's list in a reply to `graph`, and behind it in a reply to `list`. With
 * no reply, the search is over for us, and every call passes through. It stays on one thread. */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "descriptors.h"
#include "pytorch.h"
#include "../preload/symbols.h"

enum { MAX_SLOTS = 512, MAX_ADDED = 64, REMEMBERED = 16 };

struct slot {
    descriptor config, plan;
    bool is_refused, is_untimed;
};

struct search {
    descriptor graph, heuristics;
    descriptor timed_pack; /* The tensors of the last run that was timed. */
    descriptor pack;
    bool is_fallback, has_front, has_skipped;
    struct engine front;
    struct slot *running;
    int slot_count;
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
    struct text parts, question;
    struct channel channel;
    struct search search;
};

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

static bool is_following(void) { return t && t->channel.owner; }

static struct text *begin_question(const char *event) {
    t->question.length = 0;
    add(&t->question, "{\"event\":\"%s\"", event);
    return &t->question;
}

static struct text *begin_question_about(struct slot *slot, const char *event, int status) {
    struct text *question = begin_question(event);
    add(question, ",\"slot\":%d,\"status\":%d", (int)(slot - t->search.slots), status);
    return question;
}

/* Asks, and obeys the refusals. Returns the number of engines to offer, for `take_engine`. */
static int64_t send_question(void) {
    struct search *s = &t->search;
    add(&t->question, "}");
    ask(&t->channel, &t->question);
    for (int i = 0; i < s->slot_count; i++)
        s->slots[i].is_refused = s->slots[i].is_untimed = false;
    for (int64_t left = take(&t->channel), i = 0; i < left && i < MAX_SLOTS; i++)
        s->slots[(uint64_t)take(&t->channel) % MAX_SLOTS].is_refused = true;
    for (int64_t left = take(&t->channel), i = 0; i < left && i < MAX_SLOTS; i++)
        s->slots[(uint64_t)take(&t->channel) % MAX_SLOTS].is_untimed = true;
    return take(&t->channel);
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

static void begin_search(descriptor graph) {
    t->search = (struct search){.graph = graph};
    struct text *question = begin_question("graph");
    add(question, "%s", t->parts.bytes);
    describe_surroundings(t->site, question);
    t->search.has_front = send_question() > 0;
    t->search.front = take_engine();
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
        if (!t->new_graph) hang_up(&t->channel);
    } else if (name == ATTR_ENGINEHEUR_OPERATION_GRAPH) {
        s->heuristics = first == s->graph ? d : NULL;
    } else if (name == ATTR_ENGINEHEUR_MODE) {
        s->is_fallback = *(const int *)values == HEUR_MODE_FALLBACK;
    } else if (name == ATTR_EXECUTION_PLAN_ENGINE_CONFIG) {
        for (int i = 0; i < s->slot_count; i++)
            if (s->slots[i].config == first) s->slots[i].plan = d;
    }
}

/* Following the search. */

static struct slot *slot_of(descriptor plan) {
    for (int i = 0; plan && is_following() && i < t->search.slot_count; i++)
        if (t->search.slots[i].plan == plan) return &t->search.slots[i];
    return NULL;
}

static int list_configs(
    __typeof__(cudnnBackendGetAttribute) *get, int64_t room, int64_t *count, descriptor *configs) {
    struct search *s = &t->search;
    bool has_front = s->has_front && !s->is_fallback;
    int front_status = has_front ? configure(t->site, configs[0], s->graph, &s->front) : 0;
    int64_t given = has_front && !front_status, real = 0;
    int status = 0;
    if (given < room)
        status = get(s->heuristics, ATTR_ENGINEHEUR_RESULTS, TYPE_BACKEND_DESCRIPTOR, room - given,
                     &real, configs + given);
    *count = given += real;
    if (status || given > room || s->slot_count + given + MAX_ADDED > MAX_SLOTS) {
        hang_up(&t->channel);
        return status;
    }

    struct text *question = begin_question("list");
    add(question, ",\"fallback\":%d,\"front_status\":%d", s->is_fallback, front_status);
    /* As PyTorch itself does next, and only in a search, where no CUDA graph is being captured. */
    if (s->is_fallback && s->slot_count) describe_memory(t->site, question);
    add(question, ",\"configs\":[");
    for (int64_t i = 0; i < given; i++) {
        add(question, "%s{\"slot\":%d", i ? "," : "", s->slot_count);
        describe_config(t->site, question, configs[i]);
        add(question, "}");
        s->slots[s->slot_count++] = (struct slot){.config = configs[i]};
    }
    add(question, "]");

    for (int64_t offered = send_question(), i = 0; i < offered && i < MAX_ADDED; i++) {
        struct engine engine = take_engine();
        bool is_made = *count < room && !configure(t->site, configs[*count], s->graph, &engine);
        s->slots[s->slot_count++].config = is_made ? configs[(*count)++] : NULL;
    }
    return 0;
}

static void forget(descriptor d) {
    struct search *s = &t->search;
    if (d == t->operation) t->operation = NULL;
    if (d == t->new_graph) t->new_graph = NULL;
    if (!is_following()) return;
    /* Addresses are used again at once, so a destroyed descriptor must match nothing. */
    for (int i = 0; i < s->slot_count; i++) {
        if (s->slots[i].config == d) s->slots[i].config = NULL;
        if (s->slots[i].plan == d) s->slots[i].plan = NULL;
    }
    if (d == s->heuristics) s->heuristics = NULL;
    if (d == s->timed_pack || d == s->graph) s->timed_pack = s->pack = NULL;
    if (d == s->graph) {
        s->graph = s->heuristics = NULL;
        begin_question("closed");
        send_question();
    }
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
    if (name != ATTR_ENGINEHEUR_RESULTS || !is_following() || d != t->search.heuristics || !count)
        return real(d, name, type, room, count, values);
    if (room > 0) return list_configs(real, room, count, values);
    /* The caller asks how much room to make, and will keep only what we then fill. */
    int status = real(d, name, type, room, count, values);
    if (!status) *count += MAX_ADDED;
    return status;
}

EXPORT int cudnnBackendFinalize(descriptor d) {
    BIND(cudnnBackendFinalize, STATUS_NOT_INITIALIZED);
    struct slot *slot = slot_of(d);
    if (slot && slot->is_refused) return STATUS_NOT_SUPPORTED;
    int status = real(d);
    if (slot) {
        struct text *question = begin_question_about(slot, "built", status);
        if (!status) describe_plan(t->site, question, d);
        send_question();
    } else if (!status && t && d == t->new_graph) {
        begin_search(d);
    }
    return status;
}

EXPORT int cudnnBackendExecute(void *handle, descriptor plan, descriptor pack) {
    BIND(cudnnBackendExecute, STATUS_NOT_INITIALIZED);
    struct slot *slot = slot_of(plan);
    if (slot && slot->is_refused) return STATUS_NOT_SUPPORTED;
    if (slot) {
        /* Only a run for timing is ever skipped. The real one has its own pack, and no graph. */
        struct search *s = &t->search;
        s->has_skipped = slot->is_untimed && s->graph && pack && pack == s->timed_pack;
        if (s->has_skipped) return 0;
        s->pack = pack;
    }
    int status = real(handle, plan, pack);
    /* A plan's second run in a row is being timed, and a question would add to its time. */
    if (slot && (status || slot != t->search.running)) {
        t->search.running = status ? NULL : slot;
        begin_question_about(slot, "ran", status);
        send_question();
    }
    return status;
}

EXPORT int cudaEventElapsedTime(float *ms, void *start, void *stop) {
    BIND(cudaEventElapsedTime, STATUS_NOT_INITIALIZED);
    bool is_ours = is_following() && !strcmp(binding->caller, PYTORCH_LIBRARY);
    if (is_ours && t->search.has_skipped) {
        t->search.has_skipped = false;
        *ms = 1e9; /* So PyTorch keeps the plan, behind all those that ran. */
        return 0;
    }
    int status = real(ms, start, stop);
    if (is_ours && t->search.running) {
        t->search.timed_pack = t->search.pack;
        /* In whole nanoseconds, since the job's locale may write a comma for the point. */
        add(begin_question_about(t->search.running, "timed", status), ",\"ns\":%.0f",
            status ? 0 : *ms * 1e6);
        t->search.running = NULL;
        send_question();
    }
    return status;
}

EXPORT int cudnnBackendDestroyDescriptor(descriptor d) {
    BIND(cudnnBackendDestroyDescriptor, STATUS_NOT_INITIALIZED);
    if (t && d) forget(d);
    return real(d);
}
