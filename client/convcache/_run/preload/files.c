#include "files.h"

#include <dlfcn.h>

#include "symbols.h"

enum { MAX_OPENERS = 4 };
static opener *openers[MAX_OPENERS];
static int opener_count;

void watch_openings(opener *open) {
    if (opener_count < MAX_OPENERS) openers[opener_count++] = open;
}

#define FOPEN(name)                                              \
    EXPORT FILE *name(const char *path, const char *mode) {      \
        static opener *_Atomic next;                             \
        FILE *stream = NULL;                                     \
        for (int i = 0; path && !stream && i < opener_count; i++) \
            stream = openers[i](path, mode);                     \
        if (!next) next = dlsym(RTLD_NEXT, #name);               \
        return stream ?: next(path, mode);                       \
    }

/* Releases of libstdc++ differ in which of these a stream calls. */
FOPEN(fopen)
FOPEN(fopen64)
