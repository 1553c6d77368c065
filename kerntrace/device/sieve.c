// kerntrace/device/sieve.py describes this.
#include <stdbool.h>

#include "../recording/pieces.h"

// Find where the warp whose records begin at `first` ends, and its kernel, or 0 if nothing says.
static uint32_t end_of_warp(const Piece *piece, const uint64_t *records, uint32_t first,
                            uint32_t *kernel) {
    *kernel = 0;
    for (uint32_t at = first; at < piece->count; at++) {
        const uint32_t fields = records[at] ? without_lap_tag(records[at], piece->position + at) : 0;
        if (fields >> SITE_SHIFT == TAG_START && at > first) return at;
        if (fields >> SITE_SHIFT == TAG_BLOCK_YZ) *kernel = (fields & ((1u << SITE_SHIFT) - 1)) >> 1;
    }
    if (!*kernel) *kernel = piece->identity[3] >> WARP_BITS;
    return piece->count;
}

// Move records to an earlier place in their ring, with that place's lap tags.
static uint64_t *move_back(uint64_t *out, const uint64_t *records, uint32_t count, int64_t places) {
    const uint64_t tags = (uint64_t)((uint32_t)places * LAP_STEP) << 32;
    for (uint32_t at = 0; at < count; at++) out[at] = records[at] ? records[at] - tags : 0;
    return out + count;
}

// Return how many records stay. A piece of which none do gets a count of 0.
__attribute__((visibility("default"))) int64_t
kt_sift(Piece *pieces, int64_t count, uint64_t *all, int64_t slots_per_sm, int64_t *removed,
        bool *is_removing, int64_t sifted_kernel, int64_t turn) {
    const uint64_t *records = all;
    uint64_t *out = all;
    for (Piece *piece = pieces; piece < pieces + count; piece++) {
        const Piece whole = *piece;
        const uint32_t slot = whole.ring / LANES;
        const bool is_main = whole.ring % LANES == 0;
        const bool is_left_out = turn >> slot / slots_per_sm % TURN_SMS & 1;
        if (is_main) piece->position -= removed[slot];
        if (!is_main || !(is_left_out || is_removing[slot])) {
            out = move_back(out, records, whole.count, whole.position - piece->position);
            records += whole.count;
            continue;
        }
        for (uint32_t first = 0, end, kernel; first < whole.count; first = end) {
            end = end_of_warp(&whole, records, first, &kernel);
            // What follows a loss stays, as the piece that counts the loss must.
            if (!first && whole.overwritten)
                is_removing[slot] = false;
            else if (first || without_lap_tag(*records, whole.position) >> SITE_SHIFT == TAG_START)
                is_removing[slot] = is_left_out && kernel == sifted_kernel;
            if (is_removing[slot])
                removed[slot] += end - first, piece->count -= end - first;
            else
                out = move_back(out, records + first, end - first, removed[slot]);
        }
        records += whole.count;
    }
    return out - all;
}
