// Gathers an SM's warps into the parts of blocks, from which Python finds the launches.
//
// Every replay of a graph has the same grid id, so warps with one identity need not be one block.
// Those whose lives overlap are.
#include "state.h"

enum { FEW = 32 };

typedef struct {
    int64_t start_ns;
    const Warp *warp;
} Member;

static inline uint64_t block_of(const Warp *warp) {
    return (uint64_t)warp->block_x << 32 | (uint64_t)warp->block_y << 16 | warp->block_z;
}

static int by_start(const void *left, const void *right) {
    const Member *a = left, *b = right;
    if (a->start_ns != b->start_ns) return a->start_ns < b->start_ns ? -1 : 1;
    return a->warp < b->warp ? -1 : a->warp > b->warp;
}

static void sort_by_start(Member *members, size_t count) {
    if (count > FEW) {
        qsort(members, count, sizeof *members, by_start);
        return;
    }
    for (size_t at = 1; at < count; at++) {
        const Member member = members[at];
        size_t to = at;
        for (; to && members[to - 1].start_ns > member.start_ns; to--)
            members[to] = members[to - 1];
        members[to] = member;
    }
}

static inline void add_to_part(Part *part, const Warp *warp) {
    const int64_t key = (int64_t)warp->slot << 32 | warp->ordinal;
    if (warp->start_ns < part->start_ns ||
        (warp->start_ns == part->start_ns && key < part->first_warp)) {
        part->first_warp = key;
    }
    part->start_ns = MIN(part->start_ns, warp->start_ns);
    part->end_ns = MAX(part->end_ns, warp->end_ns);
    part->warp_ns = plus(part->warp_ns, warp->end_ns - warp->start_ns);
    part->slices += warp->slices;
    part->drained_ns = MAX(part->drained_ns, warp->drained_ns);
    part->mask |= 1u << warp->warp;
    part->warps++;
    part->partial_warps += !(warp->has_start && warp->has_exit);
    part->first_segment = MIN(part->first_segment, warp->segment);
    part->is_live |= warp->is_live;
}

static inline Part *begin_part(Work *work, const Warp *warp) {
    Part *part = APPEND(work, work->parts);
    *part = (Part){
        .grid = grid_of(warp),
        .block = block_of(warp),
        .start_ns = warp->start_ns,
        .end_ns = warp->end_ns,
        .first_warp = INT64_MAX,
        .sm = work->sm,
        .first_segment = warp->segment,
        .last_segment = work->request->segment,
    };
    return part;
}

// Find where the last run of the block begins, if one of its warps is still running.
static size_t find_running(const Member *members, size_t count) {
    uint32_t seen = 0;
    size_t at = count;
    bool is_running = false;
    for (; at && !(seen >> members[at - 1].warp->warp & 1); at--) {
        const Warp *warp = members[at - 1].warp;
        seen |= 1u << warp->warp;
        is_running |= warp->is_open || warp->is_live;
    }
    return is_running ? at : count;
}

static void give_block(Work *work, Sm *sm, Member *members, size_t count) {
    // Usually all began before any ended, and then their order does not matter.
    int64_t last_start = INT64_MIN, first_end = INT64_MAX;
    bool is_running = false;
    for (size_t at = 0; at < count; at++) {
        const Warp *warp = members[at].warp;
        last_start = MAX(last_start, warp->start_ns);
        first_end = MIN(first_end, warp->end_ns);
        is_running |= warp->is_open | warp->is_live;
    }
    const bool all_overlap = last_start <= first_end && !is_running;
    if (!all_overlap) sort_by_start(members, count);
    const size_t running = is_running ? find_running(members, count) : count;
    Part *part = NULL;
    for (size_t at = 0; at < count; at++) {
        const Warp *warp = members[at].warp;
        if (RARELY(is_running)) {
            if (work->request->is_last && (at >= running || warp->is_live)) {
                *APPEND(work, work->remains) = *warp;
            } else if (at >= running || warp->is_open) {
                if (!warp->is_open) *APPEND(work, sm->exited) = *warp;
                if (!part || !part->is_open) (part = begin_part(work, warp))->is_open = true;
                continue;
            }
        }
        if (!part || part->is_open || warp->start_ns > part->end_ns) part = begin_part(work, warp);
        add_to_part(part, warp);
    }
}

void give_parts(Work *work, Sm *sm) {
    for (size_t at = 0; at < sm->exited.count; at++) *APPEND(work, work->on_sm) = sm->exited.at[at];
    sm->exited.count = 0;
    const Warp *warps = work->on_sm.at;
    const size_t count = work->on_sm.count;
    size_t size = 16;
    while (size < 2 * count) size *= 2;
    // A hash table holds the last warp of each block, and each warp the one before it.
    int32_t *lasts = SCRATCH(work, room, int32_t, size + 2 * count), *before = lasts + size,
            *used = before + count;
    memset(lasts, NONE, size * sizeof *lasts);
    size_t blocks = 0;
    for (size_t row = 0; row < count; row++) {
        const int64_t grid = grid_of(&warps[row]);
        const uint64_t block = block_of(&warps[row]);
        uint64_t at =
            ((uint64_t)grid * 0xD6E8FEB86659FD93u ^ block ^ block >> 32) * 0x9E3779B97F4A7C15u >>
            32;
        for (; lasts[at &= size - 1] != NONE; at++)
            if (grid_of(&warps[lasts[at]]) == grid && block_of(&warps[lasts[at]]) == block) break;
        used[blocks] = (int32_t)at;
        blocks += lasts[at] == NONE;
        before[row] = lasts[at];
        lasts[at] = (int32_t)row;
    }
    Member *members = SCRATCH(work, more_room, Member, count);
    for (size_t block = 0; block < blocks; block++) {
        size_t found = 0;
        for (int32_t row = lasts[used[block]]; row != NONE; row = before[row])
            members[found++] = (Member){warps[row].start_ns, &warps[row]};
        give_block(work, sm, members, found);
    }
}
