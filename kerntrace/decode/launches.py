"""Groups warps into launches."""

from __future__ import annotations

import numpy as np

from kerntrace.common.arrays import Array, changes, number_runs, order_by, run_lengths, running_max

LAUNCH = np.dtype(
    [
        ("source", "i4"),
        ("kernel", "i4"),
        ("grid_id", "u4"),
        ("start_ns", "i8"),
        ("end_ns", "i8"),
        ("blocks", "i8"),
        ("warps", "i8"),
        ("partial_warps", "i8"),
        ("activity", "i8"),  # CUPTI's row for it, or -1
        ("is_cut", "?"),  # the size cap may have taken some of its warps
    ]
)


def group_launches(warps: Array) -> tuple[Array, Array]:
    """Return the launches in order of their start, and the launch of each warp.

    A launch is the warps that share a grid id. Every replay of a graph has the same id, so a new
    launch also starts after a pause, if a block and warp that has been seen runs again.
    """
    if not len(warps):
        return np.zeros(0, LAUNCH), np.zeros(0, np.int64)
    grid = warps["source"].astype(np.int64) << 49 | warps["kernel"].astype(np.int64) << 32
    grid = np.unique(grid | warps["grid_id"], return_inverse=True)[1]
    order = order_by(grid, warps["start_ns"])
    grid, start_ns, end_ns = grid[order], warps["start_ns"][order], warps["end_ns"][order]
    block = [warps[name][order] for name in ("block_z", "block_y", "block_x")]
    warp = warps["warp"][order]

    new_launch = changes(grid)
    by_block = order_by(grid, *block, warp)
    same_block = ~changes(*(column[by_block] for column in (grid, *block)))
    repeats = np.flatnonzero(same_block & ~changes(warp[by_block]))
    if len(repeats):
        previous_run = np.full(len(warps), -1)
        previous_run[by_block[repeats]] = by_block[repeats - 1]
        bursts = np.flatnonzero(
            new_launch | (start_ns > np.roll(running_max(end_ns, new_launch), 1))
        )
        latest = np.maximum.reduceat(previous_run, bursts)
        current = 0
        for burst, repeated in zip(bursts.tolist(), latest.tolist(), strict=True):
            if new_launch[burst] or repeated >= current:
                new_launch[burst], current = True, burst
        by_block = order_by(number_runs(new_launch), *block)

    starts, launch = np.flatnonzero(new_launch), number_runs(new_launch)
    launches = np.zeros(len(starts), LAUNCH)
    for name in ("source", "kernel", "grid_id", "start_ns"):
        launches[name] = warps[name][order[starts]]
    launches["end_ns"] = np.maximum.reduceat(end_ns, starts)
    launches["warps"] = run_lengths(starts, len(warps))
    new_block = changes(*(column[by_block] for column in (launch, *block)))
    launches["blocks"] = np.add.reduceat(new_block, starts, dtype=np.int64)
    is_partial = ~(warps["has_start"] & warps["has_exit"])[order]
    launches["partial_warps"] = np.add.reduceat(is_partial, starts, dtype=np.int64)

    by_start = order_by(launches["start_ns"])
    launch_of_warp = np.empty(len(warps), np.int64)
    launch_of_warp[order] = np.argsort(by_start)[launch]
    return launches[by_start], launch_of_warp
