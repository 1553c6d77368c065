"""Groups the parts of blocks into launches, and forgets them once their launch is over.

A launch is the warps that share a grid id. Every replay of a graph has the same id, so a new launch
also starts after a pause, if a block and warp that has been seen runs again.

A launch can go on after it seemed over, and a long one is counted a share at a time. So a few of
its parts are kept as a *sample*: its first ones, and the last on each SM. They weigh nothing, and
take part in the next grouping only to be continued or repeated.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from kerntrace.common.arrays import (
    Array,
    changes,
    join,
    number_runs,
    order_by,
    pick,
    run_lengths,
    running_max,
)
from kerntrace.decode.blocks import BLOCK, block_axes, find_blocks, fold, has_warp_0
from kerntrace.decode.rows import PART
from kerntrace.decode.slice_counts import SLICE_COUNT, count_parts, keep_newest

LAUNCH = np.dtype(
    [
        ("source", "i4"),
        ("kernel", "i4"),
        ("grid_id", "u4"),
        ("dimensions", "i4"),  # that its blocks are seen to have
        ("start_ns", "i8"),
        ("end_ns", "i8"),
        ("blocks", "i8"),
        ("warps", "i8"),
        ("partial_warps", "i8"),
        ("slices", "i8"),
        ("warp_ns", "i8"),
        ("busy_ns", "i8"),  # of SMs
        ("sms", "i4"),
        ("finished_sms", "i4"),  # those with no live warp
        ("tail_ns", "i8"),  # from when the first SM had no more to do
        ("idle_ns", "i8"),  # of each SM after its last warp
        ("first_warp", "i8"),  # its key
        ("drained_ns", "i8"),  # when it last recorded, by the host's clock
        ("first_segment", "i4"),
        ("last_segment", "i4"),
        ("activity", "i8"),  # CUPTI's row for it, or -1
        ("is_live", "?"),
        ("is_cut", "?"),  # the size cap may have taken some of its warps
    ],
    align=True,
)
NEVER = 1 << 62

LONG_LAUNCH_PARTS = 1 << 16
MOST_WAITING_PARTS = 1 << 18  # as they are; rings that overflow can bring millions in one round
_MOST_WAITING_TABLES = 64
_FEWEST_COUNTED = 4096  # slices; a trace seldom has to cut a launch with fewer
_BLOCK_START_NS = 20_000  # a block's warps all start within this
_FIRST_PARTS, _MOST_SAMPLED = 32, 1 << 15
_SUMMED = "warps", "partial_warps", "slices", "warp_ns", "blocks"
_GREATEST = "end_ns", "drained_ns", "last_segment", "is_live"
_NEW = -1  # in place of the launch that a part is a sample of


@dataclass(frozen=True)
class Found:
    launches: Array  # those that are over
    blocks: Array  # those whose recorded warps are all whole; one that was folded has no launch


class LaunchFinder:
    """One source's. No array of its own is ever changed, so a shallow copy is independent."""

    def __init__(self, source: int) -> None:
        self._source, self._count, self._has_folded = source, 0, False
        self._waiting: tuple[Array, ...] = ()
        self._samples = np.zeros(0, PART)
        self._sample_of = np.zeros(0, np.int64)
        self._shares: tuple[tuple[Array, Array], ...] = ()  # launches' numbers, and rows for them
        self.sm_counts = np.zeros(0, SLICE_COUNT)  # of each kernel's newest large launch

    def add(self, parts: Array, horizon_ns: int) -> Found:
        """No warp that has yet to be seen starts before the horizon."""
        folded = np.zeros(0, BLOCK)
        if sum(map(len, self._waiting)) > MOST_WAITING_PARTS and horizon_ns < NEVER:
            (parts, folded), self._has_folded = fold(parts), True
        found = self._add(parts, horizon_ns)
        return Found(found.launches, join(BLOCK, [found.blocks, folded]))

    def launches(self) -> Array:
        """All that have been found, by the numbers that blocks name."""
        number = np.concatenate([np.zeros(0, np.int64), *(each for each, _ in self._shares)])
        order = order_by(number)
        shares = pick(join(LAUNCH, (each for _, each in self._shares)), order)
        starts = np.flatnonzero(changes(number[order]))
        launches = pick(shares, starts + run_lengths(starts, len(shares)) - 1)
        for name in (*_SUMMED, "busy_ns"):
            launches[name] = np.add.reduceat(shares[name], starts)
        for name in (*_GREATEST, "dimensions"):
            launches[name] = np.maximum.reduceat(shares[name], starts)
        launches["first_segment"] = np.minimum.reduceat(shares["first_segment"], starts)
        return launches

    def _add(self, parts: Array, horizon_ns: int) -> Found:
        running = pick(parts, parts["is_open"])
        early, waiting = [], []
        for some in (*self._waiting, _sift(parts, ~parts["is_open"])):
            is_early = some["start_ns"] < _limits(some["grid"], running, horizon_ns)
            early.append(_sift(some, is_early))
            waiting.append(_sift(some, ~is_early))
        self._waiting, parts = tuple(filter(len, waiting)), join(PART, early)
        if len(self._waiting) > _MOST_WAITING_TABLES:
            self._waiting = (join(PART, self._waiting),)
        if not len(parts):
            return Found(np.zeros(0, LAUNCH), np.zeros(0, BLOCK))

        is_related = np.isin(self._samples["grid"], parts["grid"][changes(parts["grid"])])
        sample_of = np.append(self._sample_of[is_related], np.full(len(parts), _NEW))
        if is_related.any():
            parts = join(PART, [pick(self._samples, is_related), parts])
        order = order_by(*np.divmod(parts["grid"], 1 << 32), parts["start_ns"])
        parts, sample_of = pick(parts, order), sample_of[order]
        launch = number_runs(_launch_starts(parts))

        starts = np.flatnonzero(changes(launch))
        limits = _limits(parts["grid"][starts], running, horizon_ns) - _BLOCK_START_NS
        is_over = np.maximum.reduceat(parts["end_ns"], starts) < limits
        is_ripe = is_over[launch]
        for long in np.flatnonzero(
            ~is_over & (run_lengths(starts, len(parts)) > LONG_LAUNCH_PARTS)
        ):
            own = launch == long
            unripe = parts["block"][own & (parts["end_ns"] >= limits[long])]
            is_ripe[own] = ~np.isin(parts["block"][own], unripe)
        is_new = sample_of == _NEW
        self._waiting += (pick(parts, is_new & ~is_ripe),)
        is_taken = (is_ripe | ~is_new) & np.logical_or.reduceat(is_new & is_ripe, starts)[launch]
        if not is_taken.all():
            parts, sample_of, launch = pick(parts, is_taken), sample_of[is_taken], launch[is_taken]
        if not len(parts):
            return Found(np.zeros(0, LAUNCH), np.zeros(0, BLOCK))
        launches, blocks = self._take(parts, sample_of, changes(launch))
        return Found(pick(launches, is_over[launch[changes(launch)]]), blocks)

    def _take(self, parts: Array, sample_of: Array, is_first: Array) -> tuple[Array, Array]:
        starts, launch = np.flatnonzero(is_first), number_runs(is_first)
        number = np.maximum.reduceat(sample_of, starts)
        fresh = np.flatnonzero(number == _NEW)
        number[fresh], self._count = self._count + np.arange(len(fresh)), self._count + len(fresh)

        launches = np.zeros(len(starts), LAUNCH)
        launches["source"], launches["start_ns"] = self._source, parts["start_ns"][starts]
        launches["kernel"], launches["grid_id"] = np.divmod(parts["grid"][starts], 1 << 32)
        for name in _SUMMED:
            launches[name] = np.add.reduceat(parts[name], starts, dtype=np.int64)
        for name in _GREATEST:
            launches[name] = np.maximum.reduceat(parts[name], starts)
        launches["first_segment"] = np.minimum.reduceat(parts["first_segment"], starts)
        is_earliest = parts["start_ns"] == parts["start_ns"][starts][launch]
        launches["first_warp"] = np.minimum.reduceat(
            np.where(is_earliest, parts["first_warp"], NEVER), starts
        )
        axes = np.bitwise_or.reduceat(parts["block"], starts)
        launches["dimensions"] = np.where(axes & 0xFFFF, 3, np.where(axes & 0xFFFF0000, 2, 1))

        is_sample, by_sm = sample_of != _NEW, order_by(launch, parts["sm"])
        blocks = _count_blocks(launches, parts, launch, is_sample, self._has_folded)
        blocks["launch"] = number[blocks["launch"]]
        lasts = _measure_sms(launches, parts, launch, is_sample, by_sm)
        self._shares += ((number, launches),)

        is_counted = launches["slices"] >= _FEWEST_COUNTED
        is_counted |= np.isin(number, self.sm_counts["launch"])
        is_counted &= _is_newest(launches)
        if len(rows := by_sm[(is_counted[launch] & ~is_sample)[by_sm]]):
            fresh_counts = count_parts(parts, rows, number[launch[rows]])
            self.sm_counts = keep_newest(self.sm_counts, fresh_counts)

        is_sampled = np.arange(len(parts)) - starts[launch] < _FIRST_PARTS
        is_sampled[lasts] = True
        is_sampled &= np.roll(changes(parts["grid"][starts]), -1)[launch]  # of each grid's latest
        self._keep_samples(pick(parts, is_sampled), launches, launch[is_sampled], number)
        return launches, blocks

    def _keep_samples(self, samples: Array, launches: Array, launch: Array, number: Array) -> None:
        samples["first_warp"] = launches["first_warp"][launch]
        samples["start_ns"] = launches["start_ns"][launch]
        for name in _SUMMED:
            samples[name] = 0
        order = order_by(samples["start_ns"])
        stays = ~np.isin(self._samples["grid"], samples["grid"][changes(samples["grid"])])
        samples = join(PART, [pick(self._samples, stays), pick(samples, order)])
        sample_of = np.append(self._sample_of[stays], number[launch][order])
        # The oldest go, and whole launches at a time.
        first = max(len(samples) - _MOST_SAMPLED, 0)
        if first:
            first += int(np.argmax(sample_of[first:] != sample_of[first - 1]))
        self._samples, self._sample_of = samples[first:], sample_of[first:]


def find_launches(launches: Array, warps: Array, slack_ns: int = 0) -> Array:
    """Find for each warp the last launch of its grid to start before it, or -1. One source's."""
    if not len(launches):
        return np.full(len(warps), -1)
    kernel, grid_id = (np.append(launches[name], warps[name]) for name in ("kernel", "grid_id"))
    order = order_by(kernel, grid_id, np.append(launches["start_ns"], warps["start_ns"] + slack_ns))
    is_launch = order < len(launches)
    is_fresh = is_launch | changes(kernel[order], grid_id[order])
    found = np.empty(len(order), np.int64)
    found[order] = np.where(is_launch, order, -1)[is_fresh][number_runs(is_fresh)]
    return found[len(launches) :]


def _sift(parts: Array, is_kept: Array) -> Array:
    return parts if is_kept.all() else pick(parts, is_kept)


def _limits(grid: Array, running: Array, horizon_ns: int) -> Array:
    """For each grid, the time before which all its warps have been seen to their end."""
    if not len(running):
        return np.broadcast_to(horizon_ns, grid.shape)
    grids, which = np.unique(running["grid"], return_inverse=True)
    earliest = np.full(len(grids), horizon_ns)
    np.minimum.at(earliest, which, running["start_ns"])
    at = np.minimum(np.searchsorted(grids, grid), len(grids) - 1)
    return np.where(grids[at] == grid, earliest[at], horizon_ns)


def _launch_starts(parts: Array) -> Array:
    """The parts are in order of grid and time."""
    new_launch = changes(parts["grid"])
    follows_pause = parts["start_ns"] > np.roll(running_max(parts["end_ns"], new_launch), 1)
    if (follows_pause & ~new_launch).any():
        bursts = np.flatnonzero(new_launch | follows_pause)
        latest = np.maximum.reduceat(_previous_runs(parts, number_runs(new_launch)), bursts)
        current = 0
        for burst, repeated in zip(bursts.tolist(), latest.tolist(), strict=True):
            if new_launch[burst] or repeated >= current:
                new_launch[burst], current = True, burst
    return new_launch


def _previous_runs(parts: Array, grid: Array) -> Array:
    """For each part, the last one before it with a warp of the same block and index, or -1."""
    order = order_by(grid, *block_axes(parts["block"]))
    is_first, mask = changes(grid[order], parts["block"][order]), parts["mask"][order]
    previous, seeking = np.full(len(parts), -1), np.flatnonzero(~is_first & (mask != 0))
    candidates = seeking - 1
    while len(seeking):
        is_found = mask[seeking] & mask[candidates] != 0
        previous[order[seeking[is_found]]] = order[candidates[is_found]]
        goes_on = ~is_found & ~is_first[candidates]
        seeking, candidates = seeking[goes_on], candidates[goes_on] - 1
    return previous


def _count_blocks(
    launches: Array, parts: Array, launch: Array, is_sample: Array, has_folded: bool
) -> Array:
    """Return the whole blocks, each with its row in `launches`."""
    blocks, of_part = find_blocks(parts, launch)
    is_new = np.ones(len(blocks), bool)
    is_new[of_part[is_sample | (parts["mask"] == 0)]] = False
    # Beside folded rows, a block without its warp 0 may be the rest of one that they have counted.
    is_counted = is_new & has_warp_0(parts, of_part) if has_folded else is_new
    launches["blocks"] += np.bincount(blocks["launch"][is_counted], minlength=len(launches))
    return pick(blocks, is_new & (blocks["duration_ns"] >= 0))


def _is_newest(launches: Array) -> Array:
    """Whether each is the last of its kernel's to start."""
    order = order_by(launches["kernel"], -launches["start_ns"])
    is_newest = np.zeros(len(launches), bool)
    is_newest[order] = changes(launches["kernel"][order])
    return is_newest


def _measure_sms(
    launches: Array, parts: Array, launch: Array, is_sample: Array, order: Array
) -> Array:
    """Return each launch's last part to end on each SM. `order` is by launch and SM."""
    new_sm, end_ns = changes(launch[order], parts["sm"][order]), parts["end_ns"][order]
    reach, start_ns = running_max(end_ns, new_sm), parts["start_ns"][order]
    fresh_ns = reach - np.where(new_sm, start_ns, np.maximum(np.roll(reach, 1), start_ns))
    fresh_ns[is_sample[order]] = 0
    launches["busy_ns"] = np.add.reduceat(fresh_ns, np.flatnonzero(changes(launch)))

    starts = np.flatnonzero(new_sm)
    whose, is_live = launch[order[starts]], np.logical_or.reduceat(parts["is_live"][order], starts)
    sm_end_ns = reach[np.roll(new_sm, -1)]
    idle_ns = np.where(is_live, 0, launches["end_ns"][whose] - sm_end_ns)
    firsts = np.flatnonzero(changes(whose))
    launches["sms"] = run_lengths(firsts, len(starts))
    launches["finished_sms"] = np.add.reduceat(~is_live, firsts, dtype=np.int32)
    launches["idle_ns"] = np.add.reduceat(idle_ns, firsts)
    launches["tail_ns"] = np.maximum.reduceat(idle_ns, firsts)
    lasts: Array = order[
        np.maximum.reduceat(np.where(end_ns == reach, np.arange(len(order)), 0), starts)
    ]
    return lasts
