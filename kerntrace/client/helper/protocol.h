// C's view of what passes between a traced process and `kerntrace run`. kerntrace/protocol.py,
// ring_layout.py and recording/format.py define it, and tests/test_helper.py compares them.

#include <stddef.h>
#include <stdint.h>

enum { RING_ALIGNMENT = 2 << 20, MAPPINGS = 2 };

struct link { uint64_t control; uint32_t slots, first_kernel_id; };

// The answer to every request of requests.c. It is all zeros unless a module is to record.
struct grant { uint64_t sizes[MAPPINGS]; uint32_t slots, first_kernel_id; };
enum { NEEDS_COMPILING = -1 };  // in place of an id, where an image has only PTX for this card

// A twin comes in a file: this, its blanks, their names, and its cubin. Offsets count from here.
struct twin_header { uint32_t blanks, cubin_at, constants_name_at, constants_bytes; };
// Half of an address, for four bytes of the cubin. Without a name, it is the control block's.
struct blank { int64_t addend; uint32_t at, name_at, is_high, unused; };

// Which launches get their probes. kerntrace/sampling/gate.py explains the fields.
enum { MAX_KERNEL_ID = (1 << 17) - 1, GATE_SIZES = 64, GATE_ROWS = 65535, TICKET_SHIFT = 48 };
enum { TURN_AT = 12, NO_SMS = 0xFFFF, SIFTED = 1 << 16, FEWEST_BLOCKS_TO_THIN = 128 };
struct gate_row {
    uint32_t kernel, size;
    uint64_t probed, excluded, passed_over, picks, picked_ns, picked_after, picked_turn;
};
struct gate {
    uint64_t skip, count, ticket;
    volatile uint64_t lasting_turn, sifted;
    volatile uint32_t used, stands_open, is_sampling, takes_new, wants_standby, is_on_standby;
    volatile uint32_t turn_of_ticket, turn_of_new;
    struct gate_row rows[GATE_ROWS];
};

enum { FEED_ROWS = 1, FEED_NAME, FEED_NOTE, FEED_SYNC, FEED_DROPPED, FEED_DONE, FEED_LABEL };
struct feed_header { uint32_t type, size; uint64_t number; };

enum { ROW_KERNEL = 1, ROW_COPY, ROW_MEMSET, ROW_CALL = 5, ROW_NVTX_RANGE = 7, ROW_OPERATOR };
struct row {
    uint32_t kind, correlation;
    int64_t start_ns, end_ns;
    uint64_t name;
    int64_t amount;
    uint32_t device, track, grid[3];
    uint16_t block[3], registers;
    uint32_t shared_bytes, graph;
    uint8_t cluster[3], is_open;
};

#pragma GCC visibility push(hidden)
int connect_to_supervisor(void);
void send_all(int link, const void *data, size_t size);
int64_t host_ns(void);
#pragma GCC visibility pop

// Calls a function of a library that was opened at run time, with the type and under the versioned
// name that its header gives it.
#define CALL(library, missing, name, ...) ({                  \
    static __typeof__(&name) found_;                          \
    if (!found_) found_ = dlsym(library, AS_TEXT(name));      \
    found_ ? found_(__VA_ARGS__) : missing; })
#define AS_TEXT(name) #name
