// Pieces and records, as format.py and ring_layout.py define them.
#pragma once

#include <stdint.h>

typedef struct {
    uint32_t ring, count;
    int64_t position, overwritten;
    uint32_t identity[4];
} Piece;

#define CYCLE_MASK ((1u << CYCLE_BITS) - 1)
#define LAP_STEP ((uint32_t)(RECORD_BYTES * (uint64_t)LAP_FACTOR))

// A record's high word. Its top bits are set if it was not written there in this lap of the ring.
static inline uint32_t without_lap_tag(uint64_t record, int64_t position) {
    return (uint32_t)(record >> 32) - (uint32_t)position * LAP_STEP;
}
