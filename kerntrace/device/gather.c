// Copies spans of records end to end. The drain calls it for thousands of spans at a time.
#include <stdint.h>
#include <string.h>

__attribute__((visibility("default"))) void kt_gather(const uint64_t *records,
                                                      const int64_t *starts, const int64_t *lengths,
                                                      int64_t count, uint64_t *out) {
    for (int64_t at = 0; at < count; out += lengths[at++])
        memcpy(out, records + starts[at], lengths[at] * sizeof *out);
}
