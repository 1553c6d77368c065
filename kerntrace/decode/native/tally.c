// Counts markers by kernel, role, site and rounded duration. Python merges the counts.
#include "state.h"

enum { FIRST_TABLE = 1 << 13, WARP_SITE = START };

static inline uint64_t hash_of(int32_t kernel, int32_t role, int32_t site, int64_t value) {
    const uint64_t whose = ((uint64_t)kernel << 40 ^ (uint64_t)role << 20 ^ (uint64_t)site) * 0xD6E8FEB86659FD93u;
    return (whose + (uint64_t)value) * 0x9E3779B97F4A7C15u >> 32;
}

static void grow_table(Work *work) {
    const size_t size = MAX(2 * work->cell_index.count, FIRST_TABLE);
    uint32_t *index = memset(RESERVE(work, work->cell_index, size), 0, size * sizeof(uint32_t));
    work->cell_index.count = size;
    for (size_t row = 0; row < work->cells.count; row++) {
        const Cell *cell = &work->cells.at[row];
        uint64_t at = hash_of(cell->kernel, cell->role, cell->site, cell->value);
        while (index[at & (size - 1)]) at++;
        index[at & (size - 1)] = (uint32_t)row + 1;
    }
}

static inline void add(Work *work, const Warp *warp, int32_t site, int64_t value, int64_t total_ns, int64_t inner_ns) {
    if (RARELY(4 * work->cells.count >= work->cell_index.count)) grow_table(work);
    for (uint64_t at = hash_of(warp->kernel, warp->role, site, value);; at++) {
        uint32_t *entry = &work->cell_index.at[at & (work->cell_index.count - 1)];
        if (RARELY(!*entry)) {
            *APPEND(work, work->cells) = (Cell){warp->kernel, warp->role, site, value, 1, total_ns, inner_ns};
            *entry = (uint32_t)work->cells.count;
            return;
        }
        Cell *cell = &work->cells.at[*entry - 1];
        if (RARELY(cell->value != value || cell->site != site || cell->kernel != warp->kernel || cell->role != warp->role))
            continue;
        cell->count++;
        cell->total_ns = plus(cell->total_ns, total_ns), cell->inner_ns = plus(cell->inner_ns, inner_ns);
        return;
    }
}

void tally_markers(Work *work, const Warp *warp, const Markers *rows) {
    const int precision = work->request->precision;
    for (const Marker *row = rows->at, *end = row + rows->count; row < end; row++) {
        // Python counts async ranges, once it has paired them.
        if (RARELY(row->stage != CLOSED || row->action == ASYNC_BEGIN || row->action == ASYNC_END)) continue;
        if (RARELY(row->status > SPLIT)) {
            add(work, warp, row->site, row->is_unfinished ? UNFINISHED : UNMEASURED, 0, 0);
            continue;
        }
        const int64_t ns = row->end_ns - row->start_ns;
        const int spare_bits = MAX(64 - __builtin_clzll((uint64_t)ns | 1) - precision, 0);
        add(work, warp, row->site, ns >> spare_bits << spare_bits, ns, row->inner_ns);
    }
}

void tally_warp(Work *work, const Warp *warp) {
    const int64_t state = warp->is_live ? LIVE : !warp->has_start || !warp->has_exit ? PARTIAL : warp->lost ? GAPPED : WHOLE;
    add(work, warp, WARP_SITE, state, warp->end_ns - warp->start_ns, warp->unseen_ns);
}
