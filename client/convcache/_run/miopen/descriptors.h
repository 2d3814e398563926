/* Reads MIOpen's descriptors. `site` is an address in the job, whose MIOpen these functions use. */
#pragma once

#include "../preload/channel.h"
#include "api.h"

enum { MAX_RANK = 5 };

/* A copy of what a call is about. Whatever could not be read is left at zero. */
struct problem {
    object handle;
    int direction, rank, is_transposed, groups, is_deterministic, allows_tf32, find_mode;
    int padding[MAX_RANK], strides[MAX_RANK], dilations[MAX_RANK];
    struct tensor {
        int type, rank, sizes[MAX_RANK], strides[MAX_RANK];
    } x, w, y;
};

/* The job's own, which are valid only during its call. */
struct descriptors {
    object x, w, conv, y;
};

void read_tensor(const void *site, object tensor, struct tensor *copy);
void read_convolution(const void *site, object conv, struct problem *copy);
/* These add JSON fields: the problem and the path of its MIOpen, and the MIOPEN_ variables. */
void describe_problem(const void *site, const struct problem *problem, struct text *text);
void describe_variables(struct text *text);

/* Adds MIOpen's solutions for a problem, best first: each one's solver, time and true workspace. */
void describe_solutions(const void *site, const struct problem *problem,
                        const struct descriptors *given, struct text *text);

void destroy_solution(const void *site, object solution);
void set_find_mode(const void *site, object conv, int mode);
/* Makes MIOpen open the find-db of a handle's GPU. Its lock file then tells `run` the name. */
void open_database(const void *site, object handle);
