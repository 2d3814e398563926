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

/* These return -1 if cuDNN does not say. A configuration's workspace is known before its build. */
int64_t workspace_of_config(const void *site, descriptor config);
int64_t workspace_of_plan(const void *site, descriptor plan);

int finalize(const void *site, descriptor d);

/* Makes an empty configuration that of `engine`. If that fails, it stays empty. */
int configure(const void *site, descriptor config, descriptor graph, const struct engine *engine);

/* Returns whether a kernel has broken the CUDA context, after which every call fails. */
bool has_gpu_faulted(const void *site);
