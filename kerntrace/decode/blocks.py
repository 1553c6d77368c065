"""Joins the parts of blocks, and folds many blocks into few rows."""

from __future__ import annotations

import numpy as np

from kerntrace.common.arrays import Array, changes, join, number_runs, order_by, pick, running_max
from kerntrace.decode.rows import PART

SLOWEST_BLOCKS = 3
BLOCK = np.dtype(
    [("launch", "i8"), ("block", "u8"), ("duration_ns", "i8"), ("kernel", "i4"), ("sm", "i4")]
)


def block_axes(block: Array) -> tuple[Array, ...]:
    block = block.view(np.int64)
    return block >> 32 & 0xFFFFFFFF, block >> 16 & 0xFFFF, block & 0xFFFF


def find_blocks(parts: Array, launch: Array) -> tuple[Array, Array]:
    """Return the blocks, and each part's. One with a warp that is not whole has a negative time.

    Each launch's parts must be in order of time.
    """
    is_folded = parts["mask"] == 0
    order = order_by(launch, is_folded, *block_axes(parts["block"]))
    new_block = changes(launch[order], is_folded[order], parts["block"][order])
    starts, of_part = np.flatnonzero(new_block), np.empty(len(parts), np.int64)
    firsts, of_part[order] = order[starts], number_runs(new_block)
    blocks = np.empty(len(firsts), BLOCK)
    blocks["launch"], blocks["kernel"] = launch[firsts], parts["grid"][firsts] >> 32
    blocks["block"], blocks["sm"] = parts["block"][firsts], parts["sm"][firsts]
    blocks["duration_ns"] = (
        np.maximum.reduceat(parts["end_ns"][order], starts) - parts["start_ns"][firsts]
    )
    blocks["duration_ns"][of_part[parts["partial_warps"] > 0]] = -1
    return blocks, of_part


def has_warp_0(parts: Array, of_part: Array) -> Array:
    """For each block that `find_blocks` gave."""
    found: Array = np.bincount(of_part, parts["mask"] & 1) > 0
    return found


def slowest(blocks: Array) -> Array:
    """The rows of each kernel's slowest. Of equally slow ones, those that come first."""
    order = order_by(blocks["kernel"], -blocks["duration_ns"])
    is_first = changes(blocks["kernel"][order])
    rank = np.arange(len(blocks)) - np.flatnonzero(is_first)[number_runs(is_first)]
    rows: Array = order[rank < SLOWEST_BLOCKS]
    return rows


def fold(parts: Array) -> tuple[Array, Array]:
    """Return fewer parts with the same sums, and the whole blocks that are no longer among them.

    While an SM runs one grid with no pause, its blocks are of one launch, whichever that turns out
    to be. They become one row, but for those that tell replays apart or may be among the slowest.

    A block's warps can be drained apart, and its rest cannot be joined to a folded row. So only
    the part with warp 0 stands for it.
    """
    is_running = parts["is_open"] | parts["is_live"]
    running, parts = pick(parts, is_running), pick(parts, ~is_running)
    parts = pick(
        parts, order_by(parts["sm"], *np.divmod(parts["grid"], 1 << 32), parts["start_ns"])
    )
    new_run = changes(parts["sm"], parts["grid"])
    new_run |= parts["start_ns"] > np.roll(running_max(parts["end_ns"], new_run), 1)
    run = number_runs(new_run)
    blocks, of_part = find_blocks(parts, run)
    stays = np.zeros(len(blocks), bool)
    stays[of_part[new_run | np.roll(new_run, -1)]] = stays[slowest(blocks)] = True

    goes = ~stays[of_part]
    gone, starts = pick(parts, goes), np.flatnonzero(changes(run[goes]))
    folded, blocks = pick(gone, starts), pick(blocks, ~stays & has_warp_0(parts, of_part))
    for name in ("warps", "partial_warps", "slices", "warp_ns"):
        folded[name] = np.add.reduceat(gone[name], starts)
    for name in ("end_ns", "drained_ns"):
        folded[name] = np.maximum.reduceat(gone[name], starts)
    folded["block"] = np.bitwise_or.reduceat(gone["block"], starts)  # which keeps its dimensions
    folded["first_segment"] = np.minimum.reduceat(gone["first_segment"], starts)
    is_earliest = gone["start_ns"] == folded["start_ns"][number_runs(changes(run[goes]))]
    folded["first_warp"] = np.minimum.reduceat(
        np.where(is_earliest, gone["first_warp"], np.iinfo(np.int64).max), starts
    )
    folded["blocks"] = np.bincount(blocks["launch"], minlength=len(run))[run[goes][starts]]
    folded["mask"], blocks["launch"] = 0, -1
    return join(PART, [running, pick(parts, ~goes), folded]), pick(
        blocks, blocks["duration_ns"] >= 0
    )
