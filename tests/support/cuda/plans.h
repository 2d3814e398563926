/* Names cuDNN's plans, logs what becomes of them, and makes up their times. spy.c lists the
 * variables. Whoever includes this defines NEXT(name), which gives one of cuDNN's functions. */
#pragma once

#include <cudnn_graph.h>
#include <fnmatch.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef cudnnBackendDescriptor_t descriptor;
enum { KNOBS = 32, NAME_BYTES = 512 };

static void note(const char *event, const char *name) {
    FILE *log = getenv("SPY_LOG") ? fopen(getenv("SPY_LOG"), "a") : NULL;
    if (log) fprintf(log, "%s %s\n", event, name), fclose(log);
}

static bool matches(const char *variable, const char *name) {
    return getenv(variable) && !fnmatch(getenv(variable), name, FNM_EXTMATCH);
}

static uint32_t hash_of(uint32_t hash, const char *name) {
    for (const char *c = name; *c; c++) hash = (hash + *c) * 2654435761u, hash ^= hash >> 15;
    return hash;
}

static descriptor create(int kind) {
    descriptor created;
    NEXT(cudnnBackendCreateDescriptor)(kind, &created);
    return created;
}

static int64_t get(descriptor d, int name, int type, int64_t room, void *values) {
    int64_t count = 0;
    NEXT(cudnnBackendGetAttribute)(d, name, type, room, &count, values);
    return count;
}

static void write_knobs(descriptor config, char *name) {
    descriptor knobs[KNOBS];
    for (int i = 0; i < KNOBS; i++) knobs[i] = create(CUDNN_BACKEND_KNOB_CHOICE_DESCRIPTOR);
    int types[KNOBS], count = get(config, CUDNN_ATTR_ENGINECFG_KNOB_CHOICES,
                                  CUDNN_TYPE_BACKEND_DESCRIPTOR, KNOBS, knobs);
    for (int i = 0; i < count; i++)
        get(knobs[i], CUDNN_ATTR_KNOB_CHOICE_KNOB_TYPE, CUDNN_TYPE_KNOB_TYPE, 1, &types[i]);
    for (int type = 0, written = 0; written < count; type++)
        for (int i = 0; i < count; i++) {
            if (types[i] != type) continue;
            int64_t value;
            get(knobs[i], CUDNN_ATTR_KNOB_CHOICE_KNOB_VALUE, CUDNN_TYPE_INT64, 1, &value);
            name += sprintf(name, "%ck%d=%ld", written++ ? ',' : '{', type, value);
        }
    strcpy(name, count ? "}" : "");
    for (int i = 0; i < KNOBS; i++) NEXT(cudnnBackendDestroyDescriptor)(knobs[i]);
}

/* Writes a configuration's name as convcache spells it. Returns whether its engine compiles. */
static bool read_config(descriptor config, char *name) {
    descriptor engine = create(CUDNN_BACKEND_ENGINE_DESCRIPTOR);
    int64_t number = -1;
    get(config, CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, &engine);
    get(engine, CUDNN_ATTR_ENGINE_GLOBAL_INDEX, CUDNN_TYPE_INT64, 1, &number);
    write_knobs(config, name + sprintf(name, "%ld", number));

    int notes[KNOBS], count = get(engine, CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE,
                                  CUDNN_TYPE_BEHAVIOR_NOTE, KNOBS, notes);
    bool compiles = false;
    while (count--) compiles |= notes[count] == CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION;
    NEXT(cudnnBackendDestroyDescriptor)(engine);
    return compiles;
}

static void read_plan(descriptor plan, char *name) {
    descriptor config = create(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR);
    get(plan, CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, &config);
    read_config(config, name);
    NEXT(cudnnBackendDestroyDescriptor)(config);
}

static void pause_if_asked(void) {
    while (getenv("SPY_PAUSE_WHILE") && !access(getenv("SPY_PAUSE_WHILE"), F_OK)) usleep(10000);
}

static float made_up_ms(const char *name) {
    static _Atomic uint32_t readings;
    uint32_t hash = hash_of(atoi(getenv("SPY_SEED") ?: "0"), name);
    uint32_t noise = hash_of(atoi(getenv("SPY_NOISE") ?: "0") * 7919 + readings++, "noise");
    int tick = atoi(getenv("SPY_TICK_NS") ?: "0");
    float ms = tick ? tick * (20 + hash % 6 + noise % 2) / 1e6f : 0.1f + hash % 9000 / 1e4f;
    FILE *times = getenv("SPY_TIMES") ? fopen(getenv("SPY_TIMES"), "a") : NULL;
    if (times) fprintf(times, "%s %.0f\n", name, ms * 1e6), fclose(times);
    return ms;
}
