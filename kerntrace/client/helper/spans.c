// Keeps annotations' rows and names, within fixed bounds, until they are sent.

#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "annotations.h"
#include "protocol.h"

enum { MAX_LABELS = 1 << 16, MAX_OPEN = 1024, MAX_WAITING = 1 << 17 };
// The top bit sets these apart from the numbers of `kerntrace.range`s.
static const uint32_t FIRST_SERIAL = 1u << 31;
static const char UNNAMED[] = "(too many different names)";

struct span {
    uint64_t serial;
    int64_t start_ns;
    struct label *label;
    uint32_t kind, thread, is_sent;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct label *labels[2 * MAX_LABELS], *unsent;
static struct span spans[MAX_OPEN];
static struct row buffers[2][MAX_WAITING], *rows = buffers[0];  // the other is being sent
static size_t label_count, open_count, row_count, dropped;
static uint64_t last_serial;
static __thread uint32_t this_thread;

static void take_lock(void) { pthread_mutex_lock(&lock); }
static void release_lock(void) { pthread_mutex_unlock(&lock); }

// The parent goes on to send what is waiting or open, but the child's feed has had no name.
static void forget_parent(void) {
    open_count = row_count = dropped = this_thread = 0, unsent = NULL;
    for (size_t at = 0; label_count && at < 2 * MAX_LABELS; ++at)
        if (labels[at]) labels[at]->is_queued = 0;
    release_lock();
}

__attribute__((constructor)) static void survive_forks(void) {
    pthread_atfork(take_lock, release_lock, forget_parent);
}

uint64_t hash_text(uint64_t hash, const char *text, size_t size) {  // FNV-1a
    while (size--) hash = (hash ^ (uint8_t)*text++) * 1099511628211u;
    return hash;
}

static struct label *find_label(const char *text, size_t size, struct place place) {
    const char *file = place.line ? place.file : "";
    const size_t file_size = strnlen(file, MAX_FILE_BYTES);
    uint64_t id = hash_text(hash_text(size + 1, text, size), file, file_size);
    id = hash_text(id, (const char *)&place.line, sizeof place.line);
    size_t at = (id ^ id >> 32) % (2 * MAX_LABELS);
    while (labels[at] && labels[at]->id != id) at = (at + 1) % (2 * MAX_LABELS);
    if (labels[at]) return labels[at];
    if (label_count >= MAX_LABELS && text != UNNAMED)
        return find_label(UNNAMED, strlen(UNNAMED), (struct place){0});

    struct label *label = calloc(1, sizeof *label + size + file_size + 16);
    if (!label) return NULL;
    label->size = sprintf(label->body, "%.*s%c%.*s%c%d", (int)size, text, 0, (int)file_size, file,
                          0, place.line);
    label->id = id, label->place = (struct place){label->body + size + 1, place.line};
    return ++label_count, labels[at] = label;
}

struct label *make_label(const char *text, size_t size, struct place place) {
    char shortened[MAX_LABEL_BYTES];
    if (size > MAX_LABEL_BYTES) {
        size = MAX_LABEL_BYTES - 3;
        while (size && (text[size] & 0xC0) == 0x80) --size;  // not inside a character
        memcpy(mempcpy(shortened, text, size), "...", 3);
        text = shortened, size += 3;
    }
    take_lock();
    struct label *label = find_label(text, size, place);
    release_lock();
    return label;
}

static void add_row(struct span *span, int is_open) {
    if (row_count == MAX_WAITING) {
        ++dropped;
        return;
    }
    struct label *label = span->label;
    if (!label->is_queued) label->next_unsent = unsent, unsent = label;
    label->is_queued = span->is_sent = 1;
    rows[row_count++] = (struct row){span->kind, FIRST_SERIAL | span->serial, span->start_ns,
                                     host_ns(), label->id, .track = span->thread,
                                     .is_open = is_open};
}

static void remove_span(struct span *span) {
    memmove(span, span + 1, (spans + --open_count - span) * sizeof *span);
}

uint64_t open_span(uint32_t kind, struct label *label) {
    if (!label) return 0;
    if (!this_thread) this_thread = syscall(SYS_gettid);
    take_lock();
    if (open_count == MAX_OPEN) {  // the oldest will be shown with no end
        if (kerntrace_is_watching && !spans->is_sent) add_row(spans, 1);
        remove_span(spans);
    }
    const uint64_t serial = ++last_serial;
    spans[open_count++] = (struct span){serial, host_ns(), label, kind, this_thread};
    release_lock();
    return serial;
}

void close_span(uint64_t serial) {
    if (!serial) return;
    take_lock();
    size_t after = open_count;
    while (after && spans[after - 1].serial > serial) --after;
    if (after && spans[after - 1].serial == serial) {
        if (kerntrace_is_watching || spans[after - 1].is_sent) add_row(&spans[after - 1], 0);
        remove_span(&spans[after - 1]);
    }
    release_lock();
}

// A span that is still open is sent once, so that a hang or a kill does not lose it.
void send_spans(void (*post)(uint32_t, uint64_t, const void *, uint32_t), int with_open) {
    take_lock();
    for (size_t at = 0; with_open && at < open_count; ++at)
        if (!spans[at].is_sent) add_row(&spans[at], 1);
    const struct label *label = unsent;
    const size_t count = row_count, missing = dropped;
    const struct row *taken = rows;
    rows = buffers[rows == buffers[0]], unsent = NULL, row_count = dropped = 0;
    release_lock();

    for (; label; label = label->next_unsent) post(FEED_LABEL, label->id, label->body, label->size);
    if (count) post(FEED_ROWS, 0, taken, count * sizeof *taken);
    if (missing) post(FEED_DROPPED, missing, NULL, 0);
}
