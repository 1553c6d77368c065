// Pairs the begins and ends that are left once the plain pairs have been taken.
//
// A warp that splits inside a range ends it once on each path, and one that is split on entry
// begins it more than once. Each event says how many lanes took part, which is enough to tell these
// from nested or repeated ranges. So one name's begins and ends are matched lane by lane on a
// stack, but never across a gap. A begin's range lasts until the last of its lanes has ended.
// Neighbouring begins that end together are one range. What is still left is labelled.
#include "state.h"

typedef struct {
    int32_t name, row;
    int32_t end;  // for a begin: the row that ended its last lane
    int32_t below;
    uint8_t matched;
    bool is_balanced;  // no later event can change what it is matched with
} Leftover;

static int by_name(const void *left, const void *right) {
    const Leftover *a = left, *b = right;
    return a->name != b->name ? (a->name < b->name ? -1 : 1) : a->row - b->row;
}

static bool is_in_open_episode(const Slot *slot, const Marker *row, int32_t name) {
    for (size_t at = 0; at < slot->episodes.count; at++)
        if (slot->episodes.at[at].name == name)
            return (row->stage == STRAY ? row->last : row->first) >= slot->episodes.at[at].since;
    return false;
}

static void match_lanes(Leftover *leftovers, int32_t count, const Marker *rows) {
    int32_t top = NONE, run = 0;
    for (int32_t at = 0; at < count; at++) {
        Leftover *own = &leftovers[at];
        const Marker *row = &rows[own->row];
        if (at && (own[-1].name != own->name || rows[own[-1].row].gaps != row->gaps)) {
            top = NONE;
            run = at;
        }
        if (row->stage != STRAY) {
            own->below = top;
            top = at;
        }
        while (row->stage == STRAY && top != NONE && own->matched < row->lanes) {
            Leftover *begin = &leftovers[top];
            const int lanes =
                MIN(rows[begin->row].lanes - begin->matched, row->lanes - own->matched);
            begin->matched += lanes;
            own->matched += lanes;
            begin->end = own->row;
            if (begin->matched == rows[begin->row].lanes) top = begin->below;
        }
        for (; top == NONE && run <= at; run++) leftovers[run].is_balanced = true;
    }
}

// Such a range is drawn until its warp ends, its ring has a gap, or `again` begins it anew.
static void label_endless(const Slot *slot, Marker *row, const Marker *again) {
    const Warp *warp = &slot->warp;
    row->status = row->stage == CUT || warp->lost ? END_LOST : NO_END;
    if (row->stage != CUT) {
        row->last = slot->events - 1;
        row->end_ns = warp->end_ns;
    }
    if (again && again->first <= row->last) {
        row->last = again->first - 1;
        row->end_ns = again->before_ns;
    }
    row->is_unfinished = warp->is_live && row->last == slot->events - 1;
    row->stage = CLOSED;
}

// Before the warp's end, settle only what nothing can change.
void settle_ranges(Work *work, Slot *slot, Markers *list, bool is_final) {
    Marker *rows = list->at;
    Leftover *leftovers = SCRATCH(work, room, Leftover, list->count);
    int32_t count = 0;
    for (int32_t at = 0; at < (int32_t)list->count; at++) {
        Marker *row = &rows[at];
        if (row->stage < OPEN) continue;
        const int32_t name = site_of(work, row->site)->name;
        if (row->action == WAIT) {
            if (is_final) label_endless(slot, row, NULL);
        } else if (is_final || !is_in_open_episode(slot, row, name)) {
            leftovers[count++] = (Leftover){.name = name, .row = at, .end = NONE};
        }
    }
    qsort(leftovers, count, sizeof *leftovers, by_name);
    match_lanes(leftovers, count, rows);
    // In a live warp, the lanes that have not ended a range are still in it.
    for (int32_t at = 0; slot->warp.is_live && at < count; at++)
        if (leftovers[at].matched < rows[leftovers[at].row].lanes) leftovers[at].end = NONE;

    const Marker *again = NULL;
    for (int32_t at = count; at--;) {
        const Leftover *own = &leftovers[at];
        Marker *row = &rows[own->row];
        if (at + 1 < count && own[1].name != own->name) again = NULL;
        if (!is_final && !(own->is_balanced && own->matched)) continue;
        slot->unsettled--;
        if (row->stage == STRAY) {
            row->stage = own->matched ? DROPPED : CLOSED;
            slot->is_unsorted |= !own->matched;
            row->status = slot->warp.lost || !slot->warp.has_start ? BEGIN_LOST : NO_BEGIN;
        } else if (own->end == NONE) {
            label_endless(slot, row, again);
            again = row;
        } else {
            const bool joins = at && own[-1].end == own->end && rows[own[-1].row].lane != row->lane;
            row->stage = joins ? DROPPED : CLOSED;
            row->status = SPLIT;
            row->last = rows[own->end].last;
            row->end_ns = rows[own->end].end_ns;
        }
        slot->dropped += row->stage == DROPPED;
    }
}
