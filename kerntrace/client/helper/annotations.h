// The ranges that a program marks with NVTX, and PyTorch's operators, which come the same way.
//
// nvtx.c takes the calls, operators.c says what PyTorch's mean, and spans.c keeps their rows until
// activity.c sends them with CUPTI's. So the program's threads never wait for the socket.

#include <stddef.h>
#include <stdint.h>

enum { MAX_LABEL_BYTES = 255, MAX_FILE_BYTES = 1024 };

struct place { const char *file; int line; };  // of Python; the line is 0 if it is unknown

// A name and its place. It is never freed.
struct label {
    uint64_t id;
    struct place place;
    struct label *next_unsent;
    uint32_t size, is_queued;
    char body[];  // as FEED_LABEL has it
};

// A push that has not been popped. One that is not shown has no span.
struct push {
    const void *domain;
    uint64_t span, awaited_node;
    const struct label *label;  // whose place the operators inside may take
    uint8_t is_in_aten, is_in_backward;
};

#pragma GCC visibility push(hidden)
uint64_t hash_text(uint64_t hash, const char *text, size_t size);
struct label *make_label(const char *text, size_t size, struct place place);
uint64_t open_span(uint32_t kind, struct label *label);
void close_span(uint64_t span);
void send_spans(void (*post)(uint32_t type, uint64_t number, const void *data, uint32_t size),
                int with_open);
int push_operator(const char *message, struct push *own, struct push *outer);
#pragma GCC visibility pop

extern volatile int kerntrace_is_watching;
