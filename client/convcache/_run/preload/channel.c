#include "channel.h"

#include <errno.h>
#include <poll.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

/* Set once `run` has failed to reply in time, so that it delays a process only once. */
static _Atomic bool is_abandoned;
static struct sockaddr_un address = {.sun_family = AF_UNIX};
static long patience_ms;

/* Reads $CONVCACHE_CHANNEL, which is SECONDS:NAME, before the job can start threads or clear it. */
__attribute__((constructor)) static void read_variable(void) {
    const char *text = getenv("CONVCACHE_CHANNEL");
    for (int digits = 0; text && digits < 6 && '0' <= *text && *text <= '9'; digits++)
        patience_ms = 10 * patience_ms + 1000 * (*text++ - '0');
    /* The first byte stays 0, which makes it an abstract name: no file is left behind. */
    is_abandoned = !text || *text != ':';
    if (!is_abandoned) snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "%s", text);
}

void add(struct text *text, const char *format, ...) {
    size_t room = TEXT_BYTES - text->length;
    va_list arguments;
    va_start(arguments, format);
    size_t needed = vsnprintf(text->bytes + text->length, room, format, arguments);
    va_end(arguments);
    text->length += needed < room ? needed : room;
}

void add_string(struct text *text, const char *key, const char *value) {
    add(text, ",\"%s\":\"", key);
    for (const unsigned char *c = (const unsigned char *)value; *c; c++)
        add(text, *c < ' ' || *c > '~' || *c == '"' || *c == '\\' ? "\\u%04x" : "%c", *c);
    add(text, "\"");
}

void add_numbers(struct text *text, const char *key, const int64_t *values, int64_t count) {
    add(text, ",\"%s\":[", key);
    for (int64_t i = 0; i < count; i++) add(text, i ? ",%lld" : "%lld", (long long)values[i]);
    add(text, "]");
}

static long now_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

static bool dial(struct channel *channel) {
    channel->socket = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (channel->socket < 0) return false;
    channel->owner = getpid();
    struct ucred peer;
    socklen_t size = offsetof(struct sockaddr_un, sun_path) + 1 + strlen(address.sun_path + 1);
    if (connect(channel->socket, (struct sockaddr *)&address, size)) return false;
    /* Once `run` has gone, another user could take its name. Root's job may have dropped root. */
    size = sizeof peer;
    return !getsockopt(channel->socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) &&
           (peer.uid == geteuid() || peer.uid == 0);
}

static bool receive(struct channel *channel) {
    struct pollfd readable = {.fd = channel->socket, .events = POLLIN};
    long deadline = now_ms() + patience_ms;
    int ready;
    do {
        long left = deadline - now_ms();
        ready = poll(&readable, 1, left > 0 ? left : 0);
    } while (ready < 0 && errno == EINTR);
    if (!ready) is_abandoned = true;
    ssize_t size = recv(channel->socket, channel->reply, sizeof channel->reply, 0);
    channel->replied = size > 0 ? size / sizeof *channel->reply : 0;
    channel->taken = 0;
    return channel->replied;
}

struct text *begin_event(struct channel *channel, const char *library, const char *name) {
    if (channel->owner && channel->owner != getpid()) hang_up(channel);
    /* The first byte is kept for whether the sender waits. */
    add(&channel->events, channel->events.length ? "},{" : " [{");
    add(&channel->events, "\"library\":\"%s\",\"event\":\"%s\"", library, name);
    return &channel->events;
}

static bool send_events(struct channel *channel, bool waits) {
    struct text *events = &channel->events;
    add(events, "}]");
    events->bytes[0] = waits ? '?' : '!';
    channel->replied = 0;
    bool is_sent = !is_abandoned && events->length < TEXT_BYTES &&
                   (channel->owner || dial(channel)) &&
                   send(channel->socket, events->bytes, events->length, MSG_NOSIGNAL) > 0;
    events->length = 0;
    if (is_sent && (!waits || receive(channel))) return true;
    hang_up(channel);
    return false;
}

bool tell(struct channel *channel) { return send_events(channel, false); }
bool ask(struct channel *channel) { return send_events(channel, true); }

int64_t take(struct channel *channel) {
    return channel->taken < channel->replied ? channel->reply[channel->taken++] : 0;
}

void hang_up(struct channel *channel) {
    /* A forked child leaves the socket alone: it may have closed it, and reused the number. */
    if (channel->owner == getpid()) {
        shutdown(channel->socket, SHUT_RDWR); /* Children hold copies, which `close` leaves open. */
        close(channel->socket);
    }
    channel->owner = 0;
    channel->replied = channel->events.length = 0;
}
