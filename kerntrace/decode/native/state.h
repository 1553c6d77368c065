// The decoder turns the records of one process's rings on one GPU into warps and markers.
//
// Each slot is a state machine, which is fed a segment of the recording at a time:
//
//   pieces ─events.c─▶ events ─merge.c─▶ in time order ─clock.c─▶ finer times ─warps.c─▶ warps
//                                                   pairing.c, markers.c ─▶ markers ─▶ tally.c
//
// Between segments a slot keeps only its running warp, with the ranges that are open in it, so
// memory does not grow with the recording. SMs share nothing, and threads may take one each.
//
// The records are untrusted. The tables of sites and kernels are not: Python has checked them.
// The build defines the names that come from kerntrace/ring_layout.py.
#pragma once

#include <setjmp.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>

#include "../../recording/pieces.h"
#include "rows.h"

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define RARELY(condition) __builtin_expect(!!(condition), 0)

// As in kerntrace/decode/catalog.py.
enum { START, EXIT, RESUME, WAIT, BEGIN, END, MARK, ASYNC_BEGIN, ASYNC_END, COUNTER = 11, ROLE };
enum { COMPLETE, SPLIT, NO_END, NO_BEGIN, END_LOST, BEGIN_LOST };
// As in kerntrace/decode/tally.py.
enum { UNMEASURED = -1, UNFINISHED = -2, UNNESTED = -4, WHOLE = 0, GAPPED, PARTIAL, LIVE };

// A marker's stage. CUT is open too, but its ring has had a gap since. A STRAY is an end.
enum { CLOSED, DROPPED, OPEN, CUT, STRAY };
enum { NONE = -1 };

#define LIST(Type)          \
    struct {                \
        Type *at;           \
        size_t count, room; \
    }
typedef LIST(void) AnyList;
typedef LIST(Marker) Markers;

// An event is a time, a payload, and these fields: its record's high word, with the number of
// records that follow it in place of the lap tag.
static inline uint32_t tag_of(uint32_t fields) {
    return fields >> SITE_SHIFT & ((1u << SITE_BITS) - 1);
}
static inline uint8_t lanes_of(uint32_t fields) {
    return (fields >> LANES_SHIFT & (LANES - 1)) + 1;
}
static inline uint32_t size_of(uint32_t fields) { return 1 + (fields >> LAP_SHIFT); }

typedef struct {
    uint32_t identity[4];
    const Kernel *kernel;  // valid for one segment
} Who;

// Events of one warp that follow each other in one ring, with nothing missing between them.
typedef struct {
    Who who;
    int64_t position, records, drained_ns;
    uint32_t first, end;
    uint32_t round;
    uint32_t loss;  // 1 + the row of the gap just before it, or 0
    uint8_t lane;
    bool gap_follows;
} Run;

// An event by itself, while rings are merged.
typedef struct {
    int64_t ns, position;
    uint64_t payload;
    uint32_t fields;
    uint32_t run;   // for a side event: its round
    int16_t order;  // the cycle count that orders it among other rings' events, or NONE
    uint8_t lane;
} Event;
typedef LIST(Event) Events;

typedef struct {
    int64_t written;   // where its last piece ended
    int64_t expected;  // where its last usable event ended
    int64_t overwritten, drained_ns, coarse_ns;
    bool has_pieces, has_events;
    // Within the running warp:
    bool has_left, begins_in_gap;
    int32_t wait;         // the row of the wait that its next event ends
    int32_t stretch_row;  // no row before this is open in it, and not cut
    uint32_t last, stretch_first;
    int64_t last_ns, stretch_ns;
} Ring;

// A name that some lane of the running warp has open.
typedef struct {
    int32_t name;
    uint32_t stacks;  // the lanes for which `top` holds a row
    uint32_t since;
    int64_t lanes;
    int32_t top[LANES];
} Episode;

typedef struct {
    Ring main, *sides;
    Events waiting;  // side events that are later than every main event so far
    uint32_t identity[4];
    Kernel kernel;
    int64_t coarse_ns, fine_ns;
    uint32_t ordinal, gaps;
    bool has_begun, is_disordered, has_side_loss;
    // The running warp, if `warp.is_open`:
    Warp warp;
    bool led_out;    // lane 0 has exited
    bool has_depth;  // some range was not closed at once, so that others may lie inside it
    bool is_unsorted, is_unwanted;
    uint32_t events;
    int64_t lanes_left, unsettled, dropped;
    Markers markers;
    LIST(Episode) episodes;
    Marker latest;  // of those that have been given out, the last to end
    bool has_latest;
} Slot;

typedef struct {
    Slot *slots;
    LIST(Warp) exited;  // of blocks that are still running
} Sm;

typedef struct {
    Source source;
    Sm sms[];
} Decoder;

typedef struct {
    const Piece *piece;
    const uint64_t *records;
    const Feed *feed;
} Located;

// One thread's results and scratch memory.
typedef struct {
    // Python reads these in this order.
    LIST(Warp) warps;
    Markers markers;
    LIST(Loss) losses;
    LIST(Part) parts;
    LIST(Cell) cells;
    LIST(Warp) remains;  // the live warps, and the others of their blocks
    Markers latest;      // `warp` is a slot here
    LIST(Overflow) overflows;
    LIST(int64_t) unusual;  // the markers that say more than their site, or do not nest
    // Scratch.
    LIST(Located) pieces;
    LIST(int64_t) ns;  // this counts the slot's events, and the next two go with it
    LIST(uint32_t) fields;
    LIST(uint64_t) payloads;
    LIST(Run) runs, old_runs;
    Events mains, sides, merged;
    Markers rows;
    LIST(Warp) on_sm;
    LIST(Cell) cell_table;  // its count is of those in use
    LIST(char) room, more_room;

    Counts counts;
    const Source *source;
    const Request *request;
    int32_t sm, slot;
    bool is_irregular;  // the slot has side rings or unknown sites
    jmp_buf out_of_memory;
} Work;

enum { LISTS = offsetof(Work, counts) / sizeof(AnyList) };

void *allocate(Work *work, size_t count, size_t size);
void grow(Work *work, void *list, size_t count, size_t size);

// Make room for so many items in all, and give the first.
#define RESERVE(work, list, wanted)                                                          \
    (RARELY((size_t)(wanted) > (list).room) ? grow(work, &(list), wanted, sizeof *(list).at) \
                                            : (void)0,                                       \
     (list).at)
#define APPEND(work, list) ((void)RESERVE(work, list, (list).count + 1), &(list).at[(list).count++])
#define SCRATCH(work, list, Type, count) \
    ((Type *)RESERVE(work, (work)->list, ((count) + 1) * sizeof(Type)))
#define ASSIGN(work, to, from)                                                              \
    do {                                                                                    \
        (to).count = (from).count;                                                          \
        if ((to).count)                                                                     \
            memcpy(RESERVE(work, to, (to).count), (from).at, (to).count * sizeof *(to).at); \
    } while (0)

static inline Ring *ring_of(Slot *slot, unsigned lane) {
    return RARELY(lane) ? &slot->sides[lane] : &slot->main;
}

static inline bool is_same_warp(const uint32_t *a, const uint32_t *b) {
    return !memcmp(a, b, sizeof(uint32_t[4]));
}

static inline int64_t grid_of(const Warp *warp) {
    return (int64_t)warp->kernel << 32 | warp->grid_id;
}

static inline const Site *site_of(const Work *work, int32_t site) {
    return (const Site *)work->request->sites + site;
}

static inline const Site *site_in(const Work *work, const Kernel *kernel, uint32_t tag) {
    return site_of(work,
                   tag < FIRST_SITE ? tag - TAG_START : kernel->first_site + tag - FIRST_SITE);
}

// Sums of times from a file that lies may wrap, but must not be undefined.
static inline int64_t plus(int64_t a, int64_t b) { return (int64_t)((uint64_t)a + (uint64_t)b); }

void read_piece(Work *work, Slot *slot, const Located *located);
void merge_rings(Work *work, Slot *slot);
uint32_t find_gaps(Work *work, Slot *slot);
void count_trailing_losses(Work *work, Slot *slot);
void refine_times(Work *work, Slot *slot);
void follow_warps(Work *work, Slot *slot, uint32_t cut_rings);
void settle_ranges(Work *work, Slot *slot, Markers *rows, bool is_final);
void give_markers(Work *work, Slot *slot, Markers *rows, bool is_final);
void tally_markers(Work *work, const Warp *warp, const Markers *rows);
void tally_warp(Work *work, const Warp *warp);
void give_cells(Work *work);
void give_parts(Work *work, Sm *sm);
