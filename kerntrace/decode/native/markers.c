// Finds how a warp's markers nest, gives out those that are closed, and keeps the rest.
#include "state.h"

enum { MAX_DEPTH = 200 };  // Perfetto drops what is nested much deeper

static int outer_first(const void *left, const void *right) {
    const Marker *a = left, *b = right;
    if (a->first != b->first) return a->first < b->first ? -1 : 1;
    if (a->last != b->last) return a->last > b->last ? -1 : 1;
    if (a->action != b->action) return a->action - b->action;
    return a->site - b->site;
}

static inline uint32_t reach_of(const Marker *row) {
    return row->stage == OPEN ? UINT32_MAX : row->last;
}

static inline void add_inner(Marker *outer, int64_t ns) {
    outer->inner_ns = plus(outer->inner_ns, ns);
}

// On one track, Perfetto gives partly overlapping slices wrong durations. So a slice does not nest
// if it is outlasted by one that begins in it, and what lies inside it counts for its parent.
static void nest(Markers *rows) {
    Marker outside = {.stage = OPEN}, *stack[MAX_DEPTH], **top = stack;
    *top = &outside;
    for (Marker *row = rows->at, *end = row + rows->count; row < end; row++) {
        if (row->action >= MARK || row->stage == STRAY) continue;
        for (; reach_of(*top) < row->first; top--)
            add_inner(top[-1], (*top)->end_ns - (*top)->start_ns);
        const bool is_slice = row->stage == CLOSED || row->stage == OPEN;
        for (; RARELY(is_slice && reach_of(*top) < reach_of(row)); top--) {
            add_inner(top[-1], (*top)->inner_ns);
            (*top)->nests = false;
            (*top)->inner_ns = 0;
        }
        if (RARELY(!is_slice || top == stack + MAX_DEPTH - 1)) {
            add_inner(*top, row->inner_ns);
            row->nests &= row->stage != CLOSED;
            row->inner_ns = 0;
        } else {
            *++top = row;
        }
    }
    for (; top > stack && (*top)->stage != OPEN; top--)
        add_inner(top[-1], (*top)->end_ns - (*top)->start_ns);
}

// Take out the closed rows that ended before the warp's event `until`.
static void compact(Work *work, Slot *slot, Markers *rows, uint32_t until) {
    int32_t *moved_to = SCRATCH(work, room, int32_t, rows->count) + 1, count = 0;
    moved_to[NONE] = NONE;
    for (size_t at = 0; at < rows->count; at++) {
        const Marker *row = &rows->at[at];
        const bool stays = row->stage >= OPEN || (row->stage == CLOSED && row->last >= until);
        moved_to[at] = stays ? count : NONE;
        slot->warp.slices += !stays && row->stage == CLOSED;
        if (stays) {
            rows->at[count] = *row;
            rows->at[count].below = moved_to[rows->at[count].below];
            count++;
        }
    }
    rows->count = count;
    slot->dropped = 0;
    for (size_t at = 0; at < slot->episodes.count; at++) {
        Episode *episode = &slot->episodes.at[at];
        for (uint32_t lanes = episode->stacks; lanes; lanes &= lanes - 1)
            episode->top[__builtin_ctz(lanes)] = moved_to[episode->top[__builtin_ctz(lanes)]];
    }
    for (unsigned lane = 0; lane < (slot->sides ? LANES : 1); lane++) {
        Ring *ring = ring_of(slot, lane);
        ring->wait = moved_to[ring->wait];
        ring->stretch_row = 0;
    }
}

// A hang's report needs a live warp's unfinished ranges, and what else it did last.
static void note_the_latest(Work *work, Slot *slot, const Markers *rows) {
    const Marker *latest = slot->has_latest ? &slot->latest : NULL;
    const size_t first = work->latest.count;
    for (const Marker *row = rows->at, *end = row + rows->count; row < end; row++) {
        if (row->stage != CLOSED) continue;
        if (row->is_unfinished)
            *APPEND(work, work->latest) = *row;
        else if (!latest || row->last > latest->last)
            latest = row;
    }
    if (latest && latest != &slot->latest) {
        slot->latest = *latest;
        slot->has_latest = true;
    }
    if (latest && slot->warp.is_live) *APPEND(work, work->latest) = slot->latest;
    for (size_t at = first; at < work->latest.count; at++) work->latest.at[at].warp = work->slot;
}

void give_markers(Work *work, Slot *slot, Markers *rows, bool is_final) {
    const Request *request = work->request;
    if (!is_final && request->most_held) {
        size_t at = rows->count;
        for (int64_t held = 0; at && held < request->most_held;)
            held += rows->at[--at].stage == CLOSED;
        compact(work, slot, rows, at ? rows->at[at].first : 0);
        return;
    }
    if (is_final) {
        if (RARELY(slot->is_unsorted)) qsort(rows->at, rows->count, sizeof(Marker), outer_first);
        slot->warp.slices += rows->count - slot->dropped;
    }
    if (slot->has_depth) nest(rows);
    if (request->tallies) {
        tally_markers(work, &slot->warp, rows);
        if (!is_final || slot->warp.is_live) note_the_latest(work, slot, rows);
    }
    if (request->gives_markers || slot->kernel.has_keys) {
        Marker *next = RESERVE(work, work->markers, work->markers.count + rows->count + 1) +
                       work->markers.count;
        for (const Marker *row = rows->at, *end = row + rows->count; row < end; row++) {
            const bool is_keyed = row->action >= ASYNC_BEGIN && row->action < COUNTER;
            if (row->stage == CLOSED && (request->gives_markers || is_keyed)) {
                *next = *row;
                if (RARELY(row->action > MARK || row->status != COMPLETE || row->lanes != LANES ||
                           !row->nests || row->payload_type)) {
                    *APPEND(work, work->unusual) = next - work->markers.at;
                }
                next++->warp = (int32_t)work->warps.count;
            }
        }
        work->markers.count = next - work->markers.at;
    }
    if (is_final)
        rows->count = 0;
    else
        compact(work, slot, rows, UINT32_MAX);
}
