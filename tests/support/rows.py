"""Views of a Trace that are easy to compare."""

import struct
from collections import Counter

from tests.support.plain_decoder import Decoded

MISSING = {
    "no_end": "end missing",
    "end_lost": "end missing",
    "no_begin": "begin missing",
    "begin_lost": "begin missing",
}


def rows(table, *columns):
    return list(zip(*(table[column].to_pylist() for column in columns), strict=True))


def count(table, *columns):
    return Counter(rows(table, *columns) if len(columns) > 1 else table[columns[0]].to_pylist())


def _bits(row):
    kind = row["payload_type"]
    if kind is None:
        return None
    if kind[0] != "f":
        return row["payload_int"] % 2 ** (64 if kind.endswith("64") else 32)
    return int.from_bytes(struct.pack("<f" if kind == "f32" else "<d", row["payload"]), "little")


def as_plain(trace, timer_origin_ns):
    """The tables in the plain decoder's terms."""

    def warp(row):
        return row["block_x"], row["block_y"], row["block_z"], row["warp"]

    def ticks(row):
        start = row["start_ns"] + timer_origin_ns
        return start // 32, (start + row["duration_ns"]) // 32

    result = Decoded(kept=trace.kept, lost=trace.lost)
    for row in trace.ranges.to_pylist():
        status = MISSING.get(row["status"], row["status"])
        times = ticks(row) if status == row["status"] else (None, None)
        result.ranges[(*warp(row), row["name"], status, *times, row["lanes"], _bits(row))] += 1
    for row in trace.marks.to_pylist():
        tick = (row["time_ns"] + timer_origin_ns) // 32
        result.marks[(*warp(row), row["name"], tick, row["lanes"], _bits(row))] += 1
    for row in trace.waits.to_pylist():
        times = ticks(row) if row["status"] == "complete" else None
        result.waits[(*warp(row), row["kind"], times, row["lanes"])] += 1
    for row in trace.warps.to_pylist():
        start, end = ticks(row)
        result.warps[(*warp(row), start, None if row["unfinished"] else end)] += 1
    return result
