"""How many slices a launch has on each SM, which decides how much of it a trace can show."""

from __future__ import annotations

import numpy as np

from kerntrace.common.arrays import Array, changes, join, order_by, pick

# Some warps of one launch on one SM, with the id of the earliest. In a scan, that is its key.
SLICE_COUNT = np.dtype(
    [
        (name, "i8")
        for name in ("kernel", "launch", "sm", "slices", "start_ns", "end_ns", "first_id")
    ]
)


def sum_counts(rows: Array) -> Array:
    """Give a row for each launch on each SM, in that order."""
    rows = pick(rows, order_by(rows["launch"], rows["sm"], rows["start_ns"], rows["first_id"]))
    starts = np.flatnonzero(changes(rows["launch"], rows["sm"]))
    sums = pick(rows, starts)
    sums["slices"] = np.add.reduceat(rows["slices"], starts)
    sums["end_ns"] = np.maximum.reduceat(rows["end_ns"], starts)
    return sums


def count_parts(parts: Array, rows: Array, launch: Array) -> Array:
    """The same for some rows that are in order of launch, SM and time. `launch` has their own."""
    starts = np.flatnonzero(changes(launch, parts["sm"][rows]))
    firsts, counts = pick(parts, rows[starts]), np.empty(len(starts), SLICE_COUNT)
    counts["kernel"], counts["launch"] = firsts["grid"] >> 32, launch[starts]
    counts["sm"], counts["start_ns"] = firsts["sm"], firsts["start_ns"]
    counts["first_id"] = firsts["first_warp"]
    counts["slices"] = np.add.reduceat(parts["slices"][rows], starts)
    counts["end_ns"] = np.maximum.reduceat(parts["end_ns"][rows], starts)
    return counts


def keep_newest(held: Array, fresh: Array) -> Array:
    """Add up both, for only the launch that each kernel has among the fresh, if it has one."""
    stays = np.isin(held["launch"], fresh["launch"]) | ~np.isin(held["kernel"], fresh["kernel"])
    return sum_counts(join(SLICE_COUNT, [pick(held, stays), fresh]))
