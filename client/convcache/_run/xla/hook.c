/* Stands between XLA and the files that `run` names in XLA_FLAGS. compiler.py makes the decisions.
 *
 *   key        XLA is about to look for a key's file, and will tune the key if there is none
 *   described  these are the process's GPUs and libraries, which `run` has asked for
 *   errata     XLA is about to read the list of cuDNN's engines that it must not try
 *   wrote      it has written its log or its results, which are in a file in memory
 *
 * Every program of the job calls these functions, so any other path costs one search for a string.
 * With no reply, XLA finds no key and no errata, and tunes as it would alone. */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "../preload/channel.h"
#include "../preload/files.h"
#include "../preload/symbols.h"

enum { MISS, HIT, DESCRIBE, ASK_AGAIN };
enum { MAX_GPUS = 16, MAX_STEPS = 10 };

/* Returns the part of a path that lies inside our folder, or NULL. */
static const char *name_in_folder(const char *path) {
    const char *folder = path ? strstr(path, "/convcache-xla-") : NULL;
    const char *slash = folder ? strchr(folder + 1, '/') : NULL;
    return slash ? slash + 1 : NULL;
}

static void describe(const void *site, struct text *text) {
    /* The compute capability, the cores, both clocks, the bus's width and the L2 cache. */
    static const int attributes[] = {75, 76, 16, 13, 36, 37, 38};
    enum { COUNT = sizeof attributes / sizeof *attributes };
    int (*attribute)(int *, int, int) = loaded_symbol("libcuda.so.1", "cuDeviceGetAttribute");
    int (*count_gpus)(int *) = loaded_symbol("libcuda.so.1", "cuDeviceGetCount");
    int64_t values[MAX_GPUS * COUNT];
    int gpus = 0, count = 0;
    if (!attribute || !count_gpus || count_gpus(&gpus)) gpus = 0;
    for (int value = 0; count < gpus * COUNT && count < MAX_GPUS * COUNT; count++)
        values[count] = attribute(&value, attributes[count % COUNT], count / COUNT) ? 0 : value;
    add_numbers(text, "gpus", values, count);

    size_t (*cudnn)(void) = loaded_symbol("libcudnn.so.9", "cudnnGetVersion");
    int (*runtime)(int *) = loaded_symbol("libcudart.so.13", "cudaRuntimeGetVersion")
                                ?: loaded_symbol("libcudart.so.12", "cudaRuntimeGetVersion");
    int cuda = 0;
    if (runtime) runtime(&cuda);
    add(text, ",\"cudnn\":%zu,\"cuda\":%d", cudnn ? cudnn() : 0, cuda);
    Dl_info caller;
    add_string(text, "compiler", dladdr(site, &caller) && caller.dli_fname ? caller.dli_fname : "");
    add_string(text, "flags", getenv("XLA_FLAGS") ?: "");
}

static bool has_key(const void *site, const char *name) {
    struct channel *channel = calloc(1, sizeof *channel);
    if (!channel) return false;
    int reply = ASK_AGAIN;
    for (int step = 0; step < MAX_STEPS && reply > HIT; step++) {
        struct text *text = begin_event(channel, "xla", reply == DESCRIBE ? "described" : "key");
        add_string(text, "name", name);
        if (reply == DESCRIBE) describe(site, text);
        reply = ask(channel) ? take(channel) : MISS;
    }
    hang_up(channel);
    free(channel);
    return reply == HIT;
}

static int (*next_access)(const char *, int);

/* It has a name of its own here, since the header's promise of no NULL would remove our check. */
EXPORT int our_access(const char *path, int mode) __asm__("access");
int our_access(const char *path, int mode) {
    const char *name = name_in_folder(path);
    if (name && !strncmp(name, "keys/", 5) && strchr(name, '.') &&
        !has_key(__builtin_return_address(0), name + 5)) {
        errno = ENOENT;
        return -1;
    }
    /* An earlier library's constructor may call this before ours has run. */
    return next_access ? next_access(path, mode) : syscall(SYS_faccessat, AT_FDCWD, path, mode);
}

/* XLA fails a compile if it cannot write its output, and processes would overwrite each other's.
 * So each output goes into a file in memory, and no failure of that is reported. */

struct output {
    int file;
    bool is_log, is_cut_short;
};

static ssize_t write_output(void *cookie, const char *bytes, size_t size) {
    struct output *output = cookie;
    output->is_cut_short |= write(output->file, bytes, size) != (ssize_t)size;
    return size;
}

static int close_output(void *cookie) {
    struct output *output = cookie;
    struct channel *channel = output->is_cut_short ? NULL : calloc(1, sizeof *channel);
    if (channel) {
        struct text *text = begin_event(channel, "xla", "wrote");
        add(text, ",\"is_log\":%d,\"file\":%d", output->is_log, output->file);
        ask(channel);
        hang_up(channel);
    }
    if (output->file >= 0) close(output->file);
    free(channel);
    free(output);
    return 0;
}

static FILE *open_output(bool is_log) {
    struct output *output = malloc(sizeof *output);
    if (!output) return NULL;
    *output = (struct output){syscall(SYS_memfd_create, "xla", MFD_CLOEXEC), is_log, false};
    cookie_io_functions_t functions = {.write = write_output, .close = close_output};
    return fopencookie(output, "w", functions);
}

static FILE *open_errata(void) {
    struct channel *channel = calloc(1, sizeof *channel);
    if (!channel) return NULL;
    describe(NULL, begin_event(channel, "xla", "errata"));
    FILE *rules = ask(channel) && channel->reply[0] ? fopen((char *)channel->reply, "r") : NULL;
    hang_up(channel);
    free(channel);
    return rules;
}

static FILE *open_ours(const char *path, const char *mode) {
    const char *name = name_in_folder(path) ?: "";
    if (!strcmp(name, "errata.json")) return open_errata();
    bool is_log = !strcmp(name, "log.txt");
    return *mode != 'r' && (is_log || !strcmp(name, "results.pb")) ? open_output(is_log) : NULL;
}

__attribute__((constructor)) static void begin(void) {
    next_access = dlsym(RTLD_NEXT, "access");
    watch_openings(open_ours);
}
