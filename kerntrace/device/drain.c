// The drain's loops over rings. A round has a few milliseconds for thousands of them.
#ifdef __linux__
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define PUBLIC __attribute__((visibility("default")))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

enum { ROW_WORDS = ROW_BYTES / 4, IDENTITY_WORDS = IDENTITY_BYTES / 4 };
// Issuing a copy takes about as long as moving this many records: 7 µs, at 50 GB/s.
enum { COPY_COST = 40000 };

// Bring `seen` and `published` up to the table's cursors, and mark the rings that moved. Return the
// share of the fullest of those that is yet to be drained, or -1 if none moved.
PUBLIC double kt_see_cursors(const uint32_t *table, int64_t slots, uint32_t *seen,
                             int64_t *published, const int64_t *drained, bool *is_waiting,
                             int64_t main_bytes, int64_t side_bytes) {
    double fullest = -1;
    for (int64_t slot = 0; slot < slots; slot++) {
        const uint32_t *cursors = table + slot * ROW_WORDS + IDENTITY_WORDS;
        if (!memcmp(cursors, seen + slot * LANES, LANES * sizeof *seen)) continue;
        for (int64_t lane = 0, ring = slot * LANES; lane < LANES; lane++, ring++) {
            const uint32_t advance = cursors[lane] - seen[ring];
            // A cursor is behind if we have taken unpublished records, or if its slot has two
            // writers.
            if (!advance || advance >= -(uint32_t)MAX_RING_BYTES) continue;
            seen[ring] += advance;
            published[ring] += advance / RECORD_BYTES;
            is_waiting[ring] = true;
            const double share = (double)(published[ring] - drained[ring]) * RECORD_BYTES /
                                 (lane ? side_bytes : main_bytes);
            fullest = MAX(fullest, share);
        }
    }
    return fullest;
}

typedef struct {
    int64_t row, column, height, width, at;
} Box;

static int64_t area_of(Box box) { return box.height * box.width; }

// Give the box that is to hold a part, and whether that is `open` grown or a new one.
static Box box_for(const Box *open, int64_t row, int64_t column, int64_t length, bool *is_new) {
    *is_new = true;
    if (!open) return (Box){row, column, 1, length, 0};
    const int64_t left = MIN(open->column, column),
                  right = MAX(open->column + open->width, column + length);
    const Box grown = {open->row, left, row - open->row + 1, right - left, 0};
    *is_new = area_of(grown) - area_of(*open) > length + COPY_COST;
    return *is_new ? (Box){row, column, 1, length, 0} : grown;
}

// kerntrace/device/copy_plan.py describes this. Return how many spans are planned for.
PUBLIC int64_t kt_plan_copies(const int64_t *rows, const int64_t *starts, const int64_t *lengths,
                              int64_t count, int64_t capacity, int64_t room, Box *boxes,
                              int64_t *part_at, int64_t *part_lengths) {
    Box *open[2] = {NULL, NULL}, *end = boxes;  // for the parts before and after a ring's wrap
    int64_t size = 0, planned = 0;
    for (; planned < count; planned++) {
        const int64_t columns[2] = {starts[planned] & (capacity - 1), 0};
        int64_t *length = part_lengths + 2 * planned;
        length[0] = MIN(lengths[planned], capacity - columns[0]);
        length[1] = lengths[planned] - length[0];
        Box wanted[2] = {{0}};
        bool is_new[2] = {0};
        for (int part = 0; part < 2 && length[part]; part++) {
            wanted[part] =
                box_for(open[part], rows[planned], columns[part], length[part], &is_new[part]);
            size += area_of(wanted[part]) - (is_new[part] ? 0 : area_of(*open[part]));
        }
        if (size > room && planned) break;
        for (int part = 0; part < 2 && length[part]; part++) {
            if (is_new[part]) open[part] = end++;
            *open[part] = wanted[part];
            part_at[2 * planned + part] = open[part] - boxes;  // until the boxes are final
        }
    }
    for (Box *box = boxes + 1; box < end; box++) box->at = box[-1].at + area_of(box[-1]);
    for (int64_t part = 0; part < 2 * planned; part++) {
        const Box *box = &boxes[part_at[part]];
        const int64_t column = part % 2 ? 0 : starts[part / 2] & (capacity - 1);
        part_at[part] = part_lengths[part] ? box->at + (rows[part / 2] - box->row) * box->width +
                                                 column - box->column
                                           : 0;
    }
    return planned;
}

typedef struct {
    const uint64_t *records;
    const int64_t *starts, *lengths;
    int64_t count;
    uint64_t *out;
    pthread_t thread;
    bool has_thread;
} Share;

static void *copy_share(void *argument) {
    const Share *share = argument;
    uint64_t *out = share->out;
    for (int64_t at = 0; at < share->count; out += share->lengths[at++])
        memcpy(out, share->records + share->starts[at], share->lengths[at] * sizeof *out);
    return NULL;
}

// Copy spans end to end, in so many threads of their own or, with none, at once. Return what
// `kt_finish_gathering` must be given.
PUBLIC Share *kt_start_gathering(const uint64_t *records, const int64_t *starts,
                                 const int64_t *lengths, int64_t count, uint64_t *out,
                                 int64_t threads) {
    Share *shares = threads ? calloc(threads, sizeof(Share)) : NULL;
    if (!shares) {
        return copy_share(&(Share){
            .records = records, .starts = starts, .lengths = lengths, .count = count, .out = out});
    }
    for (int64_t number = 0, first = 0; number < threads; number++) {
        const int64_t end = count * (number + 1) / threads;
        Share *share = &shares[number];
        *share = (Share){.records = records,
                         .starts = starts + first,
                         .lengths = lengths + first,
                         .count = end - first,
                         .out = out};
        while (first < end) out += lengths[first++];
        share->has_thread = !pthread_create(&share->thread, NULL, copy_share, share);
        if (!share->has_thread) copy_share(share);
    }
    return shares;
}

PUBLIC void kt_finish_gathering(Share *shares, int64_t threads) {
    for (int64_t number = 0; shares && number < threads; number++)
        if (shares[number].has_thread) pthread_join(shares[number].thread, NULL);
    free(shares);
}
#endif
