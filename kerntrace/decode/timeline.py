"""Merges each slot's rings into one sequence of events, divides it into warps, and counts loss."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from kerntrace.common.arrays import Array, changes, number_runs, offsets, order_by, run_lengths
from kerntrace.decode.catalog import Action, Catalog
from kerntrace.decode.clock import refine_some
from kerntrace.decode.events import EventColumns, read_events
from kerntrace.recording.format import SourceInfo
from kerntrace.ring_layout import CYCLE_BITS, FIRST_SITE, LANES, TICK_SHIFT, WARP_BITS, Tag

WARP = np.dtype(
    [
        ("source", "i4"),
        ("slot", "i4"),
        ("kernel", "i4"),
        ("grid_id", "u4"),
        ("block_x", "u4"),
        ("block_y", "u2"),
        ("block_z", "u2"),
        ("warp", "u1"),
        ("has_start", "?"),
        ("has_exit", "?"),
        ("is_split", "?"),
        ("is_live", "?"),  # it had not exited when its rings were last read
        ("start_ns", "i8"),
        ("end_ns", "i8"),
        ("lost", "i8"),
        ("unseen_ns", "i8"),  # spent in gaps of the main ring, or live after its last record
        ("role", "i4"),  # a name in the catalog, of which the first is empty
        ("slices", "i8"),  # its own, and its markers'
    ]
)
WARP_STATUSES = ["complete", "no_start", "no_exit", "no_start_or_exit"]
LOSS = np.dtype(
    [("source", "i4"), ("ring", "i4"), ("start_ns", "i8"), ("end_ns", "i8"), ("records", "i8")]
)


@dataclass
class Timeline:
    """Some slots' events, in order of slot and time. The arrays have a row for each event."""

    events: EventColumns  # with catalog sites and refined times
    action: Array
    warp: Array
    lost_before: Array  # records missing from the event's ring just before it
    stretch: Array  # events share this number if they are in one ring, with no gap between
    warps: Array
    warp_first: Array
    warp_last: Array
    losses: Array
    disordered_slots: int  # those that seem to have had two writers


def warp_status(warps: Array) -> Array:
    """Indices into WARP_STATUSES."""
    status: Array = (~warps["has_start"] + 2 * ~warps["has_exit"]).astype(np.int8)
    return status


def read_timeline(
    words: Array, pieces: Array, source: SourceInfo, catalog: Catalog, kernel_ids: Array | None
) -> Timeline:
    events, identities = read_events(words, pieces, source)
    if kernel_ids is not None:
        kernel, warp = np.divmod(identities[:, 3], 1 << WARP_BITS)
        identities[:, 3] = kernel_ids.take(kernel, mode="clip") << WARP_BITS | warp
    kernels = (identities[:, 3] >> WARP_BITS).astype(np.int32)
    is_known = catalog.knows(kernels)
    rings = _RingPositions(pieces)
    has_side_rings = bool((pieces["ring"] % LANES).any())
    keep = is_known[events.fragment]
    if has_side_rings:
        if catalog.lacks_cycle.any():
            _borrow_cycles(events)
        keep = _adopt_side_events(events, keep, identities, rings)
    events.site = catalog.look_up(np.where(is_known, kernels, 0)[events.fragment], events.site)
    keep &= events.site >= 0
    if not keep.all():
        events = events.select(keep)

    lost_before = rings.lost_before(events)
    new_ring = changes(events.ring)
    stretch = number_runs(new_ring | (lost_before > 0))
    losses, cut_off_rings = rings.losses(events, lost_before, source)
    elapsed = np.diff(events.ns, prepend=0)
    disordered = events.ring[(elapsed < 0) & ~new_ring] // LANES
    if has_side_rings:
        order = _time_order(events)
        events, lost_before, stretch = events.select(order), lost_before[order], stretch[order]
        elapsed = elapsed[order]

    slot = events.ring // LANES
    new_slot = changes(slot)
    lacks_cycle = catalog.lacks_cycle.take(events.site)
    events.ns = refine_some(events.ns, events.cycle, new_slot, lacks_cycle, source)
    action = catalog.action.take(events.site)
    is_main = events.ring % LANES == 0
    new_warp = _warp_starts(events.fragment, action, is_main, identities) | new_slot
    first = np.flatnonzero(new_warp)
    last = first + run_lengths(first, len(events)) - 1
    warp = number_runs(new_warp)

    warps = _describe_warps(identities[events.fragment[first]], source)
    warps["slot"], warps["start_ns"], warps["end_ns"] = slot[first], *events.ns[[first, last]]
    warps["has_start"] = action[first] == Action.START
    exits = np.flatnonzero(action == Action.EXIT)
    left = np.bincount(warp[exits], events.lanes[exits], len(warps))
    led_out = np.bincount(warp[exits], is_main[exits], len(warps)) > 0
    warps["has_exit"] = np.where(warps["has_start"], left >= events.lanes[first], led_out)
    warps["is_split"][warp[~is_main]] = True
    gaps = np.flatnonzero(lost_before)
    gaps = gaps[action[gaps] != Action.START]
    np.add.at(warps["lost"], warp[gaps], lost_before[gaps])
    inner = gaps[is_main[gaps] & ~new_warp[gaps]]
    np.add.at(warps["unseen_ns"], warp[inner], elapsed[inner])

    warps["is_live"] = ~warps["has_exit"] & np.roll(new_slot[first], -1)
    if warps["is_live"].any():  # unless its exit may be among what was lost
        side_losses = losses["ring"][losses["ring"] % LANES != 0] // LANES
        warps["is_live"] &= ~np.isin(warps["slot"] * LANES, cut_off_rings)
        warps["is_live"] &= ~(led_out & np.isin(warps["slot"], side_losses))

    # With no record missing, each warp follows on the exit of the one before.
    follows = ~new_slot[first] & (lost_before[first] == 0)
    abrupt = follows & ~(warps["has_start"] & np.roll(led_out, 1))
    disordered_slots = len(np.union1d(disordered, warps["slot"][abrupt]))
    return Timeline(
        events, action, warp, lost_before, stretch, warps, first, last, losses, disordered_slots
    )


class _RingPositions:
    """Counts positions across all the batch's rings, with room for what was overwritten."""

    def __init__(self, pieces: Array) -> None:
        self._pieces = pieces
        self._piece_starts = offsets(pieces["count"])
        self._skipped = np.cumsum(pieces["overwritten"])
        first = np.flatnonzero(changes(pieces["ring"]))
        self._last = first + run_lengths(first, len(pieces)) - 1
        self._ids = pieces["ring"][first]
        self._ends = (self._piece_starts + pieces["count"] + self._skipped)[self._last]
        self._starts = np.concatenate([[0], self._ends[:-1]])

    def _positions(self, events: EventColumns) -> Array:
        per_piece = run_lengths(np.searchsorted(events.record, self._piece_starts), len(events))
        positions: Array = events.record + np.repeat(self._skipped, per_piece)
        return positions

    def lost_before(self, events: EventColumns) -> Array:
        positions = self._positions(events)
        expected = np.roll(positions + events.size, 1)
        first = np.flatnonzero(changes(events.ring))
        expected[first] = self._starts[np.searchsorted(self._ids, events.ring[first])]
        lost: Array = positions - expected
        return lost

    def losses(
        self, events: EventColumns, lost_before: Array, source: SourceInfo
    ) -> tuple[Array, Array]:
        """Return each gap, between the events around it, and the rings that end in one."""
        after = np.flatnonzero(lost_before)
        has_before = (after > 0) & (events.ring[after - 1] == events.ring[after])
        inner = np.empty(len(after), LOSS)
        inner["ring"], inner["records"] = events.ring[after], lost_before[after]
        inner["start_ns"], inner["end_ns"] = events.ns[after - has_before], events.ns[after]

        trailing = np.empty(len(self._ids), LOSS)
        trailing["ring"], trailing["records"] = self._ids, self._ends - self._starts
        trailing["start_ns"] = self._pieces["drained_ns"][self._last]
        first = np.flatnonzero(changes(events.ring))
        rings = np.searchsorted(self._ids, events.ring[first])
        trailing["records"][rings] -= np.add.reduceat(lost_before + events.size, first)
        trailing["start_ns"][rings] = events.ns[first + run_lengths(first, len(events)) - 1]
        trailing["end_ns"] = trailing["start_ns"]

        losses = np.concatenate([inner, trailing[trailing["records"] > 0]])
        losses["source"] = source.id
        losses["end_ns"] = np.maximum(losses["end_ns"], losses["start_ns"])
        return losses, trailing["ring"][trailing["records"] > 0]


def _borrow_cycles(events: EventColumns) -> None:
    """For merging rings, give each wait the cycle count of a neighbour in its ring and its step.

    With no such neighbour, it gets -1, and comes last in that step.
    """
    has_cycle = (events.cycle > 0) | (events.site < FIRST_SITE)
    cycle = np.where(has_cycle, events.cycle, -1)
    step = number_runs(changes(events.ring, events.ns))
    rows = np.arange(len(events))
    earlier = np.maximum.accumulate(np.where(has_cycle, rows, 0))
    later = np.minimum.accumulate(np.where(has_cycle, rows, len(rows) - 1)[::-1])[::-1]
    before, after = (np.where(step[at] == step, cycle[at], -1) for at in (earlier, later))
    events.cycle = np.where(before >= 0, before, after)


def _time_order(events: EventColumns) -> Array:
    """Sort by slot and timer, and within one step of the timer by the cycle counter."""
    slot = events.ring // LANES
    order = order_by(slot, events.ns >> TICK_SHIFT, events.cycle < 0)
    step = number_runs(changes(slot[order], events.ns[order]))
    cycle = events.cycle[order]
    half = 1 << (CYCLE_BITS - 1)
    reference = cycle[np.flatnonzero(changes(step))][step]
    within = np.where(cycle >= 0, (cycle - reference + half) & (2 * half - 1), 2 * half)
    return order[order_by(step, within)]


def _adopt_side_events(
    events: EventColumns, keep: Array, identities: Array, rings: _RingPositions
) -> Array:
    """Give each side event to the warp of the main event before it. Return which events to keep.

    If the main ring has a gap there, another warp may have come and gone, unless the same one is
    on both sides.
    """
    after_gap = np.zeros(len(events), bool)
    after_gap[keep] = rings.lost_before(events.select(keep)) > 0
    order = _time_order(events)
    is_main = keep[order]
    main = order[is_main]
    if not len(main):
        return keep
    is_side = (events.ring[order] % LANES != 0) & (events.site[order] != Tag.START)
    side, mains_before = order[is_side], np.cumsum(is_main)[is_side]
    before, after = main[mains_before - 1], main[np.minimum(mains_before, len(main) - 1)]
    slot = events.ring // LANES
    has_before = (mains_before > 0) & (slot[before] == slot[side])
    has_after = (mains_before < len(main)) & (slot[after] == slot[side])
    same_warp = (identities[events.fragment[before]] == identities[events.fragment[after]]).all(1)
    same_warp &= (events.site[after] != Tag.START) & (events.site[before] != Tag.EXIT)
    events.fragment[side] = events.fragment[before]
    keep[side] = has_before & (~has_after | ~after_gap[after] | same_warp)
    return keep


def _warp_starts(fragment: Array, action: Array, is_main: Array, identities: Array) -> Array:
    """A warp starts at a START, after lane 0's EXIT, and where the identity changes."""
    new_warp: Array = action == Action.START
    new_fragment = np.flatnonzero(changes(fragment))[1:]
    before, after = identities[fragment[new_fragment - 1]], identities[fragment[new_fragment]]
    has_exited = np.zeros(len(identities), bool)
    has_exited[fragment[(action == Action.EXIT) & is_main]] = True
    new_warp[new_fragment] |= (before != after).any(1) | has_exited[fragment[new_fragment - 1]]
    return new_warp


def _describe_warps(identities: Array, source: SourceInfo) -> Array:
    x, yz, grid_id, who = identities.T
    warps = np.zeros(len(identities), WARP)
    warps["source"], warps["grid_id"] = source.id, grid_id
    warps["block_x"], warps["block_y"], warps["block_z"] = x, yz & 0xFFFF, yz >> 16
    warps["kernel"], warps["warp"] = who >> WARP_BITS, who & ((1 << WARP_BITS) - 1)
    return warps
