// Counts markers by kernel, role, site and rounded duration. Python merges the counts.
#include "state.h"

enum { FIRST_TABLE = 1 << 12, BUCKETS_SHIFT = 8, WARP_SITE = START, FIRST_GRID = -16 };
enum { EPOCH_SHIFT = 25 };

static inline Cell *find_cell(Cell *table, size_t size, int32_t kernel, int32_t role, int32_t site,
                              int64_t value, uint64_t bucket) {
    const uint32_t whose = (uint32_t)kernel * 0x9E3779B1u + (uint32_t)role * 0x85EBCA6Bu +
                           (uint32_t)site * 0xC2B2AE35u;
    // Like durations get neighbouring cells, so that few lines of the cache are in use.
    for (uint64_t at = (whose >> 8) + bucket;; at += (value * 0x9E3779B97F4A7C15u >> 32) | 1) {
        Cell *cell = &table[at & (size - 1)];
        if (!RARELY(cell->value != value || cell->site != site || cell->kernel != kernel ||
                    cell->role != role) ||
            !cell->kernel) {
            return cell;
        }
    }
}

// Move the cells in use to the results.
void give_cells(Work *work) {
    for (Cell *cell = work->cell_table.at; work->cell_table.count; cell++) {
        if (!cell->kernel) continue;
        *APPEND(work, work->cells) = *cell;
        *cell = (Cell){0};
        work->cell_table.count--;
    }
}

// Python merges like cells, so a full table need not be hashed again.
static void make_room(Work *work) {
    give_cells(work);
    const size_t size = MAX(2 * work->cell_table.room, FIRST_TABLE);
    Cell *table = allocate(work, size, sizeof(Cell));
    free(work->cell_table.at);
    work->cell_table.at = table;
    work->cell_table.room = size;
}

static inline void add(Work *work, const Warp *warp, int32_t site, int64_t value, uint64_t bucket,
                       int64_t total_ns, int64_t inner_ns) {
    Cell *cell = find_cell(work->cell_table.at, work->cell_table.room, warp->kernel, warp->role,
                           site, value, bucket);
    const bool is_new = !cell->kernel;
    cell->count++;
    cell->total_ns = plus(cell->total_ns, total_ns);
    cell->inner_ns = plus(cell->inner_ns, inner_ns);
    if (RARELY(is_new)) {
        cell->kernel = warp->kernel;
        cell->role = warp->role;
        cell->site = site;
        cell->value = value;
        if (4 * ++work->cell_table.count > work->cell_table.room) make_room(work);
    }
}

// Kept out of line, as most recordings never need it.
__attribute__((noinline, cold)) static void add_to_launch(Work *work, const Warp *warp, int32_t site,
                                                          int64_t total_ns, int64_t inner_ns) {
    const int64_t epoch = (uint64_t)warp->start_ns >> EPOCH_SHIFT & 0xFFFFFFF;
    add(work, warp, site, FIRST_GRID - (epoch << 32 | warp->grid_id), warp->grid_id, total_ns,
        inner_ns);
}

void tally_markers(Work *work, const Warp *warp, const Markers *rows) {
    const int precision = work->request->precision;
    const bool by_launch = work->request->by_launch;
    if (RARELY(!work->cell_table.room)) make_room(work);
    for (const Marker *row = rows->at, *end = row + rows->count; row < end; row++) {
        // Python counts async ranges, once it has paired them.
        if (RARELY(row->stage != CLOSED || row->action == ASYNC_BEGIN || row->action == ASYNC_END))
            continue;
        if (RARELY(row->status > SPLIT)) {
            add(work, warp, row->site, row->is_unfinished ? UNFINISHED : UNMEASURED, 0, 0, 0);
            continue;
        }
        if (RARELY(!row->nests)) add(work, warp, row->site, UNNESTED, 0, 0, 0);
        const int64_t ns = row->end_ns - row->start_ns;
        const int spare_bits = MAX(64 - __builtin_clzll((uint64_t)ns | 1) - precision, 0);
        add(work, warp, row->site, ns >> spare_bits << spare_bits,
            (ns >> spare_bits) + (spare_bits << BUCKETS_SHIFT), ns, row->inner_ns);
        if (RARELY(by_launch)) add_to_launch(work, warp, row->site, ns, row->inner_ns);
    }
}

void tally_warp(Work *work, const Warp *warp) {
    const int64_t state = warp->is_live                         ? LIVE
                          : !warp->has_start || !warp->has_exit ? PARTIAL
                          : warp->lost                          ? GAPPED
                                                                : WHOLE;
    const int64_t ns = warp->end_ns - warp->start_ns;
    add(work, warp, WARP_SITE, state, 0, ns, warp->unseen_ns);
    if (RARELY(work->request->by_launch)) add_to_launch(work, warp, WARP_SITE, ns, warp->unseen_ns);
}
