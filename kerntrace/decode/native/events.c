// From records to events, each with its payload and its warp's identity, and the gaps between them.
#include "state.h"

// This many bad records in a row could hide one warp's end and the next one's START.
enum { WARP_BOUNDARY_RECORDS = TRAILER_RECORDS + 2, BAD = 0 };
// A record's time wraps every 137 s. It is taken to lie within 107 s before its drain, or, since
// the host's and the GPU's clocks drift apart, within 30 s after.
static const int64_t DRIFT_ALLOWANCE_NS = 30000000000;

static inline uint32_t tag_at(const Located *located, int64_t index) {
    if (index < 0 || index >= located->piece->count) return BAD;
    uint64_t record = located->records[index];
    uint32_t tag = without_lap_tag(record, located->piece->position + index) >> SITE_SHIFT;
    return record && tag < 1u << SITE_BITS ? tag : BAD;
}

static inline uint32_t extra_at(const Located *located, int64_t index) {
    uint32_t fields = without_lap_tag(located->records[index], located->piece->position + index);
    return (fields & ((1u << SITE_SHIFT) - 1)) >> 1;
}

// The runs from `first` on are a fragment: a stretch of a main ring that one warp wrote. Give them
// its identity. With none, or one of an unknown kernel, they are of no use.
static inline void close_fragment(Work *work, size_t first, const uint32_t *identity,
                                  uint32_t highest_tag) {
    const Kernel *kernels = (const Kernel *)work->request->kernels;
    const uint32_t id = identity ? identity[3] >> WARP_BITS : 0;
    if (RARELY(id >= work->request->kernel_count || !kernels[id].id)) {
        work->ns.count = work->runs.at[first].first;
        work->runs.count = first;
        return;
    }
    for (Run *run = work->runs.at + first; run < work->runs.at + work->runs.count; run++)
        run->who = (Who){{identity[0], identity[1], identity[2], identity[3]}, &kernels[id]};
    work->is_irregular |= (int32_t)highest_tag - FIRST_SITE >= kernels[id].sites;
}

// Return the position of the piece's first record. Positions that go back are moved on.
static int64_t place_piece(Work *work, Ring *ring, const Located *located) {
    const Piece *piece = located->piece;
    if (!ring->has_pieces && work->source->lacks_start)
        ring->written = ring->expected = piece->position - piece->overwritten;
    int64_t position = MAX(piece->position, ring->written);
    // The rest of what is missing was in damaged chunks.
    ring->overwritten += MIN(position - ring->written, piece->overwritten);
    ring->written = position + piece->count;
    ring->drained_ns = located->feed->drained_ns;
    ring->has_pieces = true;
    return position;
}

static inline bool starts_event(uint32_t tag) {
    return tag >= FIRST_SITE || tag == TAG_START || tag == TAG_EXIT;
}

// Read events from `at` for as long as their records follow each other, up to an EXIT or the next
// START. Return where they end.
static inline int64_t read_run(Work *work, const Located *located, int64_t at, uint32_t latest_tick,
                               int64_t latest_ns, uint32_t *highest_tag) {
    const uint64_t *records = located->records;
    const int64_t count = located->piece->count, first = at;
    int64_t *ns = work->ns.at;
    uint32_t *fields = work->fields.at, highest = *highest_tag;
    uint32_t lap_tag = (uint32_t)(located->piece->position + at) * LAP_STEP;
    size_t next = work->ns.count;
    for (; at < count; at++, lap_tag += LAP_STEP) {
        const uint64_t record = records[at];
        const uint32_t own = (uint32_t)(record >> 32) - lap_tag, tag = own >> SITE_SHIFT;
        const bool is_marker = tag - FIRST_SITE < (1u << SITE_BITS) - FIRST_SITE && record;
        if (is_marker || at == first || (tag == TAG_EXIT && record)) {
            ns[next] = latest_ns - ((int64_t)(latest_tick - (uint32_t)record) << TICK_SHIFT);
            fields[next++] = own;
            highest = MAX(highest, tag);
            if (tag != TAG_EXIT) continue;
            at++;
            break;
        }
        const uint32_t word = fields[next - 1] >> LAP_SHIFT;
        if (word > 1 || tag != TAG_PAYLOAD + word || !record ||
            tag_of(fields[next - 1]) < FIRST_SITE) {
            break;
        }
        uint64_t *payload = &work->payloads.at[next - 1];
        *payload = word ? *payload | record << 32 : (uint32_t)record;
        fields[next - 1] += 1u << LAP_SHIFT;
    }
    work->ns.count = next;
    *highest_tag = highest;
    return at;
}

// A fragment ends at a START and after a trailer. It takes its identity from its trailer or, if it
// ends the piece, from the piece.
void read_piece(Work *work, Slot *slot, const Located *located) {
    const Piece *piece = located->piece;
    const uint8_t lane = piece->ring % LANES;
    if (RARELY(lane) && !slot->sides) {
        slot->sides = allocate(work, LANES, sizeof(Ring));
        for (int each = 0; each < LANES; each++) slot->sides[each].wait = NONE;
    }
    work->is_irregular |= lane > 0;
    const int64_t start = place_piece(work, ring_of(slot, lane), located), count = piece->count;
    const int64_t origin_ns = work->source->timer_origin_ns, drained_ns = located->feed->drained_ns;
    const int64_t latest = (origin_ns + drained_ns + DRIFT_ALLOWANCE_NS) >> TICK_SHIFT;
    const int64_t latest_ns = latest * (1 << TICK_SHIFT) - origin_ns;
    (void)RESERVE(work, work->ns, work->ns.count + count);
    (void)RESERVE(work, work->fields, work->ns.room);
    (void)RESERVE(work, work->payloads, work->ns.room);

    size_t fragment = work->runs.count;
    uint32_t highest_tag = 0, trailer[4];
    int64_t last_bad = -2, bad_in_a_row = 0, exit_end = NONE;
    for (int64_t at = 0; at < count;) {
        const uint32_t tag = tag_at(located, at), *identity = NULL;
        bool closes = tag == TAG_START || (tag == TAG_GRID && at + 1 < count);
        if (tag == TAG_BLOCK_X && tag_at(located, at + 1) == TAG_BLOCK_YZ &&
            tag_at(located, at + 2) == TAG_GRID) {
            for (int word = 0; word < TRAILER_RECORDS; word++)
                trailer[word] = (uint32_t)located->records[at + word];
            trailer[3] = extra_at(located, at + 1) << WARP_BITS |
                         (extra_at(located, at) & ((1u << WARP_BITS) - 1));
            if (at == exit_end) {
                work->fields.at[work->ns.count - 1] += (uint32_t)TRAILER_RECORDS << LAP_SHIFT;
                work->runs.at[work->runs.count - 1].records += TRAILER_RECORDS;
            }
            identity = trailer;
            closes = true;
            at += TRAILER_RECORDS - 1;
        } else if (RARELY(tag == BAD)) {
            bad_in_a_row = last_bad == at - 1 ? bad_in_a_row + 1 : 1;
            last_bad = at;
            // A trailer ends its fragment even if its last record is bad.
            const bool ends_trailer = tag_at(located, at - 1) == TAG_BLOCK_YZ ||
                                      tag_at(located, at - 2) == TAG_BLOCK_X ||
                                      tag_at(located, at - 3) == TAG_EXIT;
            closes = bad_in_a_row == WARP_BOUNDARY_RECORDS || (ends_trailer && at + 1 < count);
        }
        if (closes && !lane && fragment < work->runs.count) {
            close_fragment(work, fragment, identity, highest_tag);
            fragment = work->runs.count;
            highest_tag = 0;
        }
        if (!starts_event(tag)) {
            at++;
            continue;
        }
        Run *run = APPEND(work, work->runs);
        run->first = (uint32_t)work->ns.count;
        run->position = start + at;
        at = read_run(work, located, at, (uint32_t)latest, latest_ns, &highest_tag);
        run->end = (uint32_t)work->ns.count;
        run->records = start + at - run->position;
        run->drained_ns = drained_ns;
        run->round = located->feed->round;
        run->lane = lane;
        exit_end = tag_of(work->fields.at[run->end - 1]) == TAG_EXIT ? at : NONE;
    }
    if (!lane && fragment < work->runs.count)
        close_fragment(work, fragment, piece->identity, highest_tag);
}

static void add_loss(Work *work, Slot *slot, unsigned lane, int64_t start_ns, int64_t end_ns,
                     int64_t records) {
    *APPEND(work, work->losses) =
        (Loss){start_ns, MAX(start_ns, end_ns),         records, work->source->id,
               work->sm, work->slot * LANES + (int)lane};
    slot->has_side_loss |= lane > 0;
}

// Count what is missing between the runs. Return the rings that have a gap after the last event of
// an earlier segment.
uint32_t find_gaps(Work *work, Slot *slot) {
    const int64_t *ns = work->ns.at;
    const uint32_t *fields = work->fields.at;
    Run *last_in_ring[LANES];
    uint32_t seen = 0, cut_rings = 0;
    int64_t kept = 0, markers = work->ns.count;
    for (Run *run = work->runs.at, *end = run + work->runs.count; run < end; run++) {
        Ring *ring = ring_of(slot, run->lane);
        run->loss = 0;
        run->gap_follows = false;
        if (RARELY(run->position > ring->expected)) {
            add_loss(work, slot, run->lane, ring->has_events ? ring->coarse_ns : ns[run->first],
                     ns[run->first], run->position - ring->expected);
            run->loss = (uint32_t)work->losses.count;
            if (seen >> run->lane & 1)
                last_in_ring[run->lane]->gap_follows = true;
            else
                cut_rings |= 1u << run->lane;
        }
        ring->coarse_ns = ns[run->end - 1];
        ring->expected = run->position + run->records;
        ring->has_events = true;
        markers -=
            (tag_of(fields[run->first]) == TAG_START) + (tag_of(fields[run->end - 1]) == TAG_EXIT);
        kept += run->records;
        seen |= 1u << run->lane;
        last_in_ring[run->lane] = run;
    }
    work->counts.kept += kept;
    work->counts.events += markers;
    return cut_rings;
}

void count_trailing_losses(Work *work, Slot *slot) {
    for (unsigned lane = 0; lane < (slot->sides ? LANES : 1); lane++) {
        const Ring *ring = ring_of(slot, lane);
        const int64_t ns = ring->has_events ? ring->coarse_ns : ring->drained_ns;
        if (ring->written > ring->expected)
            add_loss(work, slot, lane, ns, ns, ring->written - ring->expected);
        if (ring->overwritten) {
            *APPEND(work, work->overflows) =
                (Overflow){ring->overwritten, work->source->id, work->slot * LANES + (int)lane};
        }
    }
}
