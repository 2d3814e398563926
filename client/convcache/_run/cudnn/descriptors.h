/* Describes cuDNN's descriptors as JSON fields, and makes engine configurations from numbers.
 * `site` is an address in the job's library, whose cuDNN these functions use. */
#pragma once

#include "../preload/channel.h"
#include "api.h"

enum { MAX_KNOBS = 32 };

struct engine {
    int64_t index, knob_count;
    struct {
        int64_t type, value;
    } knobs[MAX_KNOBS];
};

void describe_tensor(const void *site, struct text *text, descriptor tensor);
void describe_convolution(const void *site, struct text *text, descriptor convolution);
void describe_config(const void *site, struct text *text, descriptor config);
void describe_plan(const void *site, struct text *text, descriptor plan);

/* Makes an empty configuration that of `engine`. If that fails, it stays empty. */
int configure(const void *site, descriptor config, descriptor graph, const struct engine *engine);
