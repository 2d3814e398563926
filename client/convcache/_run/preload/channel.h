/* Sends events to `convcache run`. channel.py is the other end, and describes the messages. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

enum { TEXT_BYTES = 1 << 16, REPLY_NUMBERS = 1 << 12 };

struct text {
    size_t length; /* TEXT_BYTES once something did not fit. */
    char bytes[TEXT_BYTES];
};

__attribute__((format(printf, 2, 3))) void add(struct text *text, const char *format, ...);
/* These two add a JSON field, after a comma. */
void add_string(struct text *text, const char *key, const char *value);
void add_numbers(struct text *text, const char *key, const int64_t *values, int64_t count);

/* One thread's connection. All zeros is a closed one. */
struct channel {
    pid_t owner;
    int socket;
    struct text events; /* Those that have not been sent yet. */
    size_t replied, taken;
    int64_t reply[REPLY_NUMBERS];
};

/* Begins an event, and returns the text to add its fields to. It is sent with the next packet. */
struct text *begin_event(struct channel *channel, const char *library, const char *name);
/* Sends the events, connecting first if need be, and does not wait. Returns false, and hangs up,
 * if `run` has nothing more to say or cannot be reached. */
bool tell(struct channel *channel);
/* Does as `tell`, and then waits for the reply to the last event. */
bool ask(struct channel *channel);
/* Returns the reply's next number, or 0 past its end. */
int64_t take(struct channel *channel);
void hang_up(struct channel *channel);
