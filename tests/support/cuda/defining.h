#pragma once

/* Defines a function under a vendor's name, with whichever leading arguments it needs. */
#define DEFINE(name, arguments, ...)              \
    int our_##name arguments __asm__(#name);      \
    int our_##name arguments {                    \
        __VA_ARGS__;                              \
        return 0;                                 \
    }
#define SUCCEEDS(name) DEFINE(name, (void), )
#define UNSUPPORTED(name) DEFINE(name, (void), return cudaErrorNotSupported)
#define CREATES(name) DEFINE(name, (void **created), *created = calloc(1, 64))
#define GIVES(name, value) DEFINE(name, (int *out), *out = (value))
#define GIVES_ZERO(name, type, ...) DEFINE(name, (__VA_ARGS__, type *out), *out = 0)
#define ANY void *
#pragma GCC diagnostic ignored "-Wunused-parameter"
