// The structures that cross between C and Python. kerntrace/decode/rows.py reads its NumPy types
// from this file, so it holds only plain fields, one to a line.
#pragma once

#include <stdbool.h>
#include <stdint.h>

// ---- What the decoder is given

typedef struct {
    int64_t timer_origin_ns;
    int32_t id;
    int32_t sms;
    int32_t slots_per_sm;
    int32_t step_ns;
    int32_t clock_khz;
    bool lacks_start;  // what came before its first chunk is not missing, but not asked for
    bool resumes;      // so that its first side events may be of warps that it is not shown
} Source;

typedef struct {
    int32_t name;
    uint8_t action;
    uint8_t payload_type;
    uint8_t payload_records;
    bool has_cycle;
} Site;

// A table of these goes by the id in a warp's records.
typedef struct {
    int32_t id;  // in the catalog, or 0 if it is unknown
    int32_t first_site;
    int32_t sites;
    bool has_roles;
    bool has_keys;
    bool has_waits;
} Kernel;

// A chunk that `kt_check_chunk` has passed.
typedef struct {
    uint64_t pieces;  // this and the next two are addresses
    uint64_t records;
    uint64_t sm_starts;
    int64_t drained_ns;
    uint32_t round;  // of the drain over all rings
    bool gives_main;
    bool gives_sides;
} Feed;

typedef struct {
    uint64_t sites;  // this and the next four are addresses
    uint64_t kernels;
    uint64_t feeds;
    uint64_t ordinals;  // for each slot, that of its first warp here; after the last, its count
    uint64_t grids;     // the only ones whose warps and markers to give, ascending, or 0 for all
    int64_t grid_count;
    int64_t kernel_count;
    int64_t feed_count;
    int64_t ripe_round;  // side events up to this round wait for no main event
    int64_t most_held;   // of a running warp's markers, the newest so many wait for its end
    int64_t most_warps;  // to give, besides those that markers need
    int32_t segment;
    int32_t precision;  // the significant bits of a tallied duration
    bool is_last;
    bool tallies;        // give cells, parts, remains, the latest markers and ordinals
    bool by_launch;      // add cells for each grid id, as tally.py describes
    bool gives_markers;  // or else only the keyed ones
    bool is_polite;
} Request;

// ---- What it gives

typedef struct {
    int64_t start_ns;
    int64_t end_ns;
    int64_t unseen_ns;  // spent in gaps of the main ring, or live after its last record
    int64_t lost;
    int64_t slices;  // its own, and its markers'
    int64_t drained_ns;
    uint32_t ordinal;  // among the warps of its slot
    int32_t segment;   // where it began
    int32_t source;
    int32_t sm;
    int32_t slot;
    int32_t kernel;
    int32_t role;  // a name in the catalog, of which the first is empty
    uint32_t grid_id;
    uint32_t block_x;
    uint16_t block_y;
    uint16_t block_z;
    uint8_t warp;
    bool has_start;
    bool has_exit;
    bool is_split;
    bool is_live;  // it had not exited when its rings were last read
    bool is_open;  // it is given only for its markers' sake, and will be given again
} Warp;

// A range, a wait or an instant.
typedef struct {
    int64_t start_ns;
    int64_t end_ns;
    uint64_t payload;
    int64_t inner_ns;   // of the slices directly inside it
    int64_t before_ns;  // of the warp's event before it
    uint32_t first;     // this and the next count the warp's events
    uint32_t last;
    int32_t site;
    int32_t warp;   // a row of the same batch
    int32_t below;  // while it is open: the next on its stack
    uint32_t gaps;  // in its slot, before it
    uint8_t status;
    uint8_t lanes;
    uint8_t lane;
    uint8_t action;
    uint8_t payload_type;  // 0 if it has none, or that was lost
    uint8_t stage;
    bool nests;          // so that it can share its warp's track
    bool is_unfinished;  // a live warp was still in it
} Marker;

typedef struct {
    int64_t start_ns;
    int64_t end_ns;
    int64_t records;
    int32_t source;
    int32_t sm;
    int32_t ring;
} Loss;

// Warps of one block whose lives overlap. Usually that is all of them.
typedef struct {
    int64_t grid;    // kernel << 32 | grid id
    uint64_t block;  // x << 32 | y << 16 | z
    int64_t start_ns;
    int64_t end_ns;
    int64_t warp_ns;
    int64_t slices;
    int64_t drained_ns;
    int64_t first_warp;  // the earliest: slot << 32 | ordinal
    uint32_t mask;       // of the warps' indices; 0 in a folded row
    int32_t sm;
    int32_t warps;
    int32_t partial_warps;
    int32_t blocks;  // 0, unless Python has folded so many into this row
    int32_t first_segment;
    int32_t last_segment;
    bool is_live;
    bool is_open;  // its block is still running, and it will be given again
} Part;

// Markers of one site that took about equally long, or warps that are equally whole.
typedef struct {
    int32_t kernel;
    int32_t role;
    int32_t site;
    int64_t value;  // a rounded duration, or what tally.py has in its place
    int64_t count;
    int64_t total_ns;
    int64_t inner_ns;
} Cell;

// A ring that filled faster than it was drained.
typedef struct {
    int64_t records;
    int32_t source;
    int32_t ring;
} Overflow;

typedef struct {
    int64_t events;
    int64_t kept;
    int64_t disordered_slots;  // those that seem to have had two writers
    int64_t newest_ns;
} Counts;
