// Divides a slot's events into warps, and pairs the begins and ends that plainly belong together.
//
// For one name, an episode lasts until no lane has it open. Within one, ends are matched to begins
// on a stack for each stretch of each ring. Where both have as many lanes, the range is complete.
// pairing.c sees to the rest. A wait lasts until the next event in its ring.
#include "state.h"

// The kernels that name roles usually do so early, and what comes before must count for the role.
enum { MARKERS_AWAITING_A_ROLE = 64 };

static inline bool has_exited(const Slot *slot) {
    return slot->warp.has_start ? slot->lanes_left <= 0 : slot->led_out;
}

static inline void give_warp(Work *work, const Slot *slot, size_t markers_before) {
    if (work->markers.count > markers_before ||
        (int64_t)work->warps.count < work->request->most_warps || slot->kernel.has_keys) {
        *APPEND(work, work->warps) = slot->warp;
    }
}

static inline void end_warp(Work *work, Slot *slot, Markers *rows) {
    Warp *warp = &slot->warp;
    const size_t markers_before = work->markers.count;
    warp->has_exit = has_exited(slot);
    warp->is_open = false;
    if (slot->is_unwanted) {
        rows->count = 0;
        return;
    }
    if (RARELY(slot->unsettled)) settle_ranges(work, slot, rows, true);
    give_markers(work, slot, rows, true);
    give_warp(work, slot, markers_before);
    if (work->request->tallies) {
        tally_warp(work, warp);
        *APPEND(work, work->on_sm) = *warp;
    }
}

static inline bool is_wanted(const Request *request, const Warp *warp) {
    const int64_t *grids = (const int64_t *)request->grids, grid = grid_of(warp);
    for (int64_t count = request->grid_count; count > 1; count -= count / 2)
        grids += grids[count / 2] <= grid ? count / 2 : 0;
    return !grids || (request->grid_count && *grids == grid);
}

static inline void begin_warp(Work *work, Slot *slot, const Run *run) {
    const uint32_t fields = work->fields.at[run->first];
    const bool has_start = tag_of(fields) == TAG_START;
    // With no record missing, each warp follows on the exit of the one before.
    if (slot->has_begun && !run->loss && !(has_start && slot->led_out)) slot->is_disordered = true;
    if (!slot->has_begun && !work->request->tallies && work->request->ordinals)
        slot->ordinal = ((const uint32_t *)work->request->ordinals)[work->slot];
    const uint32_t *identity = memcpy(slot->identity, run->who.identity, sizeof slot->identity);
    slot->kernel = *run->who.kernel;
    // An initialiser would clear the row first, which costs a short warp a tenth of its time.
    Warp *warp = &slot->warp;
    warp->start_ns = warp->end_ns = work->ns.at[run->first];
    warp->unseen_ns = warp->lost = 0;
    warp->slices = 1;
    warp->ordinal = slot->ordinal++;
    warp->segment = work->request->segment;
    warp->source = work->source->id;
    warp->sm = work->sm;
    warp->slot = work->slot;
    warp->kernel = slot->kernel.id;
    warp->role = 0;
    warp->grid_id = identity[2];
    warp->block_x = identity[0];
    warp->block_y = (uint16_t)identity[1];
    warp->block_z = identity[1] >> 16;
    warp->warp = identity[3] & ((1u << WARP_BITS) - 1);
    warp->has_start = has_start;
    warp->is_open = true;
    warp->has_exit = warp->is_split = warp->is_live = false;
    slot->is_unwanted = !is_wanted(work->request, warp);
    slot->has_begun = true;
    slot->led_out = slot->has_latest = slot->has_depth = slot->is_unsorted = false;
    slot->lanes_left = lanes_of(fields);
    slot->events = 0;
    slot->unsettled = slot->dropped = 0;
    slot->episodes.count = 0;
    for (unsigned lane = 0; lane < (slot->sides ? LANES : 1); lane++) {
        Ring *ring = ring_of(slot, lane);
        ring->wait = NONE;
        ring->stretch_row = 0;
        ring->has_left = ring->begins_in_gap = false;
    }
}

// What is open in a ring is known to last only until the ring's gap.
static void cut_ring(Slot *slot, Markers *rows, unsigned lane) {
    Ring *ring = ring_of(slot, lane);
    for (size_t at = ring->stretch_row; at < rows->count && !ring->has_left; at++) {
        Marker *row = &rows->at[at];
        if (row->stage == OPEN && row->lane == lane) {
            row->stage = CUT;
            row->last = ring->last;
            row->end_ns = ring->last_ns;
        }
    }
    ring->stretch_row = (int32_t)rows->count;
}

static void enter_after_gap(Work *work, Slot *slot, const Run *run) {
    const Loss *loss = &work->losses.at[run->loss - 1];
    Ring *ring = ring_of(slot, run->lane);
    slot->gaps++;
    ring->wait = NONE;
    if (tag_of(work->fields.at[run->first]) == TAG_START) return;
    slot->warp.lost += loss->records;
    if (!run->lane && slot->events)
        slot->warp.unseen_ns = plus(slot->warp.unseen_ns, loss->end_ns - loss->start_ns);
    ring->begins_in_gap = true;
    ring->stretch_first = slot->events;
    ring->stretch_ns = work->ns.at[run->first];
    for (size_t at = 0; at < slot->episodes.count; at++)
        slot->episodes.at[at].stacks &= ~(1u << run->lane);
}

static inline Episode *find_episode(Slot *slot, int32_t name) {
    for (size_t at = slot->episodes.count; at--;)
        if (slot->episodes.at[at].name == name) return &slot->episodes.at[at];
    return NULL;
}

static inline void begin_range(Work *work, Slot *slot, Marker *rows, Marker *row, int32_t name) {
    Episode *episode = find_episode(slot, name);
    if (!episode) {
        episode = APPEND(work, slot->episodes);
        episode->name = name;
        episode->since = row->first;
        episode->stacks = 0;
        episode->lanes = 0;
    } else if (episode->stacks >> row->lane & 1) {
        row->below = episode->top[row->lane];
    }
    episode->top[row->lane] = (int32_t)(row - rows);
    episode->stacks |= 1u << row->lane;
    episode->lanes += row->lanes;
    row->stage = OPEN;
    slot->unsettled++;
    slot->has_depth = true;
}

// Return whether the end is a stray, which keeps its row.
static inline bool end_range(Slot *slot, Marker *rows, Marker *end, int32_t name) {
    Episode *episode = find_episode(slot, name);
    Marker *begin = NULL;
    if (episode && episode->stacks >> end->lane & 1) {
        begin = &rows[episode->top[end->lane]];
        episode->top[end->lane] = begin->below;
        episode->stacks ^= (uint32_t)(begin->below == NONE) << end->lane;
    }
    if (episode && (episode->lanes -= end->lanes) <= 0) {
        const Episode *last = &slot->episodes.at[--slot->episodes.count];
        if (RARELY(episode != last)) *episode = *last;
    }
    if (begin && begin->lanes == end->lanes) {
        begin->stage = CLOSED;
        begin->last = end->last;
        begin->end_ns = end->end_ns;
        slot->unsettled--;
        return false;
    }
    // If it finds no begin, it is drawn from the gap that took that.
    const Ring *ring = ring_of(slot, end->lane);
    if (ring->begins_in_gap) {
        end->first = ring->stretch_first;
        end->start_ns = ring->stretch_ns;
    }
    end->stage = STRAY;
    slot->unsettled++;
    slot->has_depth = true;
    return true;
}

static inline void follow_run(Work *work, Slot *slot, Markers *rows, const Run *run) {
    const int64_t *ns = work->ns.at;
    const uint32_t *fields = work->fields.at, gaps = slot->gaps, order = slot->events - run->first;
    const int32_t first_site = run->who.kernel->first_site - FIRST_SITE;
    const Site *sites = site_of(work, 0);
    const uint8_t lane = run->lane;
    const bool ends_in_exit = tag_of(fields[run->end - 1]) == TAG_EXIT;
    const uint32_t end = run->end - ends_in_exit, run_end = run->end;
    const uint32_t markers_end = slot->is_unwanted ? 0 : end;
    Ring *ring = ring_of(slot, lane);
    if (ring->wait != NONE) {
        Marker *wait = &rows->at[ring->wait];
        wait->stage = CLOSED;
        wait->last = slot->events - 1;
        wait->end_ns = ns[run->first];
        ring->wait = NONE;
        slot->unsettled--;
    }
    Marker *row = rows->at + rows->count;
    for (uint32_t at = run->first + (tag_of(fields[run->first]) == TAG_START); at < markers_end;
         at++) {
        const uint32_t own = fields[at], size = size_of(own);
        const int32_t number = first_site + (int32_t)tag_of(own);
        const Site site = sites[number];
        *row = (Marker){
            .start_ns = ns[at],
            .end_ns = ns[at],
            .first = order + at,
            .last = order + at,
            .site = number,
            .below = NONE,
            .gaps = gaps,
            .lanes = lanes_of(own),
            .lane = lane,
            .action = site.action,
            .nests = true,
        };
        if (size > 1) {
            row->payload = work->payloads.at[at];
            row->payload_type = size == 1u + site.payload_records ? site.payload_type : 0;
        }
        if (site.action == BEGIN) {
            // Most ranges have nothing inside, and need no stack.
            const Site *next =
                at + 1 < end ? &sites[first_site + (int32_t)tag_of(fields[at + 1])] : NULL;
            if (next && next->action == END && next->name == site.name &&
                lanes_of(fields[at + 1]) == lanes_of(own)) {
                at++;
                row->last = order + at;
                row->end_ns = ns[at];
            } else {
                row->before_ns = at > run->first ? ns[at - 1] : slot->warp.end_ns;
                begin_range(work, slot, rows->at, row, site.name);
            }
            row++;
        } else if (site.action == END) {
            row += end_range(slot, rows->at, row, site.name);
        } else if (site.action == WAIT) {
            if (at + 1 < run_end) {
                row->end_ns = ns[at + 1];
            } else {
                row->stage = OPEN;
                ring->wait = (int32_t)(row - rows->at);
                slot->unsettled++;
                slot->has_depth = true;
            }
            row++;
        } else if (site.action == ROLE) {
            slot->warp.role = site.name;
        } else {
            row += site.action >= MARK;
        }
    }
    rows->count = row - rows->at;
    if (ends_in_exit) {
        slot->lanes_left -= lanes_of(fields[end]);
        slot->led_out |= !lane;
        ring->has_left = true;
    }
    slot->events = order + run_end;
    ring->last = slot->events - 1;
    slot->warp.end_ns = ring->last_ns = ns[run_end - 1];
}

static void follow_runs(Work *work, Slot *slot, Markers *rows) {
    bool owes_ordinal = work->request->tallies;
    for (const Run *run = work->runs.at, *end = run + work->runs.count; run < end; run++) {
        if (tag_of(work->fields.at[run->first]) == TAG_START || !slot->warp.is_open ||
            (slot->led_out && !run->lane) || !is_same_warp(run->who.identity, slot->identity)) {
            if (slot->warp.is_open) end_warp(work, slot, rows);
            begin_warp(work, slot, run);
        }
        slot->warp.drained_ns = run->drained_ns;
        slot->warp.is_split |= run->lane > 0;
        if (owes_ordinal && !run->lane) {
            ((uint32_t *)work->request->ordinals)[work->slot] = slot->warp.ordinal;
            owes_ordinal = false;
        }
        if (RARELY(run->loss)) enter_after_gap(work, slot, run);
        follow_run(work, slot, rows, run);
        if (RARELY(run->gap_follows)) cut_ring(slot, rows, run->lane);
    }
}

static bool may_be_running(const Slot *slot) {
    return !has_exited(slot) && !(slot->led_out && slot->has_side_loss);
}

// The segment is over. End the slot's warp if no more can come of it, or else give what is ready.
static void pause_warp(Work *work, Slot *slot, Markers *rows) {
    const Request *request = work->request;
    Warp *warp = &slot->warp;
    for (unsigned lane = 1; slot->sides && warp->is_split && lane < LANES; lane++)
        if (!has_exited(slot))
            warp->drained_ns = MAX(warp->drained_ns, slot->sides[lane].drained_ns);
    const bool is_over = warp->has_start && has_exited(slot);
    const bool seems_over = !may_be_running(slot) && !work->ns.count;
    if (request->is_last || ((is_over || seems_over) && !slot->waiting.count)) {
        // If its main ring ends in a gap, its exit may be among what was lost.
        warp->is_live =
            request->is_last && may_be_running(slot) && slot->main.written <= slot->main.expected;
        end_warp(work, slot, rows);
        return;
    }
    const bool awaits_role =
        request->ordinals && slot->kernel.has_roles && rows->count <= MARKERS_AWAITING_A_ROLE;
    const size_t markers_before = work->markers.count;
    if (work->ns.count && !awaits_role && (int64_t)rows->count > 2 * request->most_held) {
        if (slot->unsettled) settle_ranges(work, slot, rows, false);
        give_markers(work, slot, rows, false);
        if (work->markers.count > markers_before) *APPEND(work, work->warps) = *warp;
    }
    if (request->tallies) *APPEND(work, work->on_sm) = *warp;
}

void follow_warps(Work *work, Slot *slot, uint32_t cut_rings) {
    // The thread's own memory is in the cache, but many held rows are not worth moving there.
    const bool stays = slot->markers.count > work->ns.count;
    Markers *rows = stays ? &slot->markers : &work->rows;
    if (!stays) ASSIGN(work, work->rows, slot->markers);
    for (unsigned lane = 0; cut_rings && slot->warp.is_open && lane < LANES; lane++)
        if (cut_rings >> lane & 1) cut_ring(slot, rows, lane);
    (void)RESERVE(work, *rows, rows->count + work->ns.count + 1);
    if (work->ns.count) follow_runs(work, slot, rows);
    if (slot->warp.is_open) pause_warp(work, slot, rows);
    if (!stays) ASSIGN(work, slot->markers, work->rows);
    if (!slot->markers.count && slot->markers.room > MARKERS_AWAITING_A_ROLE) {
        free(slot->markers.at);
        slot->markers = (Markers){0};
    }
}
