"""Pairs begins with ends, by name within a warp.

A warp that splits inside a range ends it once on each path, and one that is split on entry begins
it more than once. Each event says how many lanes took part, which is enough to tell these from
nested or repeated ranges. The plain loop, for one warp and name, would be:

1. Cut the events into episodes, after each of which no lane has the range open.
2. Within an episode, match ends to begins on a stack for each stretch of each ring. Where both
   have as many lanes, the range is complete.
3. Match the rest lane by lane on a stack, but never across a gap. A begin's range lasts until
   the last of its lanes has ended. Neighbouring begins that end together are one range.
4. Label what is left.

A wait needs none of that: it lasts until the next event in its ring, unless a gap comes first.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from kerntrace.common.arrays import Array, changes, number_runs, order_by, running_max, spans
from kerntrace.decode.catalog import Action, Catalog
from kerntrace.decode.timeline import Timeline


class Status(IntEnum):
    """How a range began and ended. Only the first two have a measured duration."""

    COMPLETE = 0
    SPLIT = 1
    NO_END = 2
    NO_BEGIN = 3
    END_LOST = 4
    BEGIN_LOST = 5
    UNFINISHED = 6  # only as drawn: the tables say NO_END or END_LOST


STATUSES = [status.name.lower() for status in Status]


@dataclass
class Ranges:
    """Columns, of which all but `status` index a timeline's events."""

    first: Array
    last: Array
    end: Array  # its time; for a wait that is the event after the last, which may begin another
    marker: Array  # the begin, or the end if there is none
    status: Array
    is_open: Array  # for each event: whether it is part of a range that some lane has yet to end

    def select(self, rows: Array) -> Ranges:
        columns = self.first, self.last, self.end, self.marker, self.status
        first, last, end, marker, status = (column[rows] for column in columns)
        return Ranges(first, last, end, marker, status, self.is_open)


def pair_ranges(timeline: Timeline, catalog: Catalog) -> Ranges:
    events, action = timeline.events, timeline.action
    rows = np.flatnonzero((action == Action.BEGIN) | (action == Action.END))
    key = timeline.warp[rows] * len(catalog.names) + catalog.name_id.take(events.site[rows])
    order = order_by(key)
    rows, new_group = rows[order], changes(key[order])
    is_begin, lanes, stretch = (
        action[rows] == Action.BEGIN,
        events.lanes[rows],
        timeline.stretch[rows],
    )

    if (changes(lanes, stretch) & ~new_group).any():
        episode = _episodes(new_group, np.where(is_begin, lanes, -lanes))
        order = order_by(episode, stretch)
        new_stack = changes(episode[order], stretch[order])
        begins, ends = (order[side] for side in _match(new_stack, is_begin[order]))
        is_whole = lanes[begins] == lanes[ends]
        begins, ends = begins[is_whole], ends[is_whole]
    else:
        begins, ends = _match(new_group, is_begin)
    parts: list[tuple[Array, ...]] = [
        (rows[begins], rows[ends], rows[begins], np.zeros(len(begins), np.int8))
    ]

    is_open = np.zeros(len(events), bool)
    if 2 * len(begins) < len(rows):
        is_left = np.ones(len(rows), bool)
        is_left[begins] = is_left[ends] = False
        parts += _pair_the_rest(timeline, rows[is_left], number_runs(new_group)[is_left], is_open)
    waits = np.flatnonzero(action == Action.WAIT)
    parts += _pair_waits(timeline, waits, is_open) if len(waits) else []
    first, end, marker, status = map(np.concatenate, zip(*parts, strict=True))
    is_ended_wait = (action[marker] == Action.WAIT) & (status == Status.COMPLETE)
    return Ranges(first, end - is_ended_wait, end, marker, status.astype(np.int8), is_open)


def _pair_waits(timeline: Timeline, rows: Array, is_open: Array) -> list[tuple[Array, ...]]:
    order = order_by(timeline.stretch)
    following = np.empty(len(order), np.int64)
    following[order] = np.roll(order, -1)
    ends = following[rows]
    has_end = (ends > rows) & (timeline.stretch[ends] == timeline.stretch[rows])
    has_end &= timeline.warp[ends] == timeline.warp[rows]
    ended, unended = rows[has_end], rows[~has_end]
    is_open[unended] = True
    return [
        (ended, ends[has_end], ended, np.zeros(len(ended), np.int8)),
        _without_end(timeline, unended, unended),
    ]


def _match(new_group: Array, is_begin: Array) -> tuple[Array, Array]:
    """Match on a stack within each group. Return the rows of the begins and of their ends.

    Among the events at one depth, begins and ends alternate, and each end closes the begin before.
    """
    group = number_runs(new_group)
    depth = np.cumsum(is_begin.view(np.int8) * 2 - 1, dtype=np.int32) + ~is_begin
    order = order_by(group, depth)
    is_begin = is_begin[order]
    closes = ~changes(group, depth[order])[1:] & is_begin[:-1] & ~is_begin[1:]
    pairs = np.flatnonzero(closes)
    return order[pairs], order[pairs + 1]


def _episodes(new_group: Array, weight: Array) -> Array:
    """Number the stretches between the moments at which no lane has the range open."""
    shortfall = -np.cumsum(weight, dtype=np.int64)
    shortfall_before = shortfall + weight
    return number_runs(shortfall_before == running_max(shortfall_before, new_group))


def _pair_the_rest(
    timeline: Timeline, rows: Array, group: Array, is_open: Array
) -> list[tuple[Array, ...]]:
    events = timeline.events
    is_begin, lanes = timeline.action[rows] == Action.BEGIN, events.lanes[rows].astype(np.int64)
    new_group = changes(group, np.cumsum(timeline.lost_before > 0)[rows])
    owner = np.repeat(np.arange(len(rows)), lanes)
    new_unit_group = changes(number_runs(new_group)[owner])
    begins, ends = (owner[side] for side in _match(new_unit_group, is_begin[owner]))
    last_end = np.full(len(rows), -1)
    np.maximum.at(last_end, begins, ends)
    matched = np.bincount(np.concatenate([begins, ends]), minlength=len(rows))

    # In a live warp, the lanes that have not ended a range are still in it.
    is_endless = is_begin & (
        matched < np.where(timeline.warps["is_live"][timeline.warp[rows]], lanes, 1)
    )
    last_end[is_endless] = -1

    joins_previous = ~changes(last_end) & changes(events.ring[rows])
    split = np.flatnonzero((last_end >= 0) & ~joins_previous)
    unended = np.flatnonzero(is_begin & (matched < lanes))
    group_ends = np.append(np.flatnonzero(new_group)[1:], len(rows))[number_runs(new_group)]
    earliest = unended[changes(group_ends[unended])]
    is_open[rows[spans(earliest, group_ends[earliest] - earliest)]] = True
    return [
        (rows[split], rows[last_end[split]], rows[split], np.full(len(split), Status.SPLIT)),
        _without_end(timeline, rows[is_endless], group[is_endless]),
        _without_begin(timeline, rows[~is_begin & (matched == 0)]),
    ]


def _stretch_bounds(timeline: Timeline) -> tuple[Array, Array]:
    """The first and last event of each stretch."""
    order = order_by(timeline.stretch)
    starts = np.flatnonzero(changes(timeline.stretch[order]))
    return order[starts], order[np.roll(starts, -1) - 1]


def _without_end(timeline: Timeline, rows: Array, group: Array) -> tuple[Array, ...]:
    """Such a range is drawn until its warp ends, its ring has a gap, or it begins again."""
    firsts, lasts = _stretch_bounds(timeline)
    stretch, warp = timeline.stretch[rows], timeline.warp[rows]
    ring = timeline.events.ring
    gap_follows = np.append(ring[firsts[1:]] == ring[firsts[:-1]], False)[stretch]
    last = timeline.warp_last[warp]
    is_cut = (
        gap_follows & (lasts[stretch] <= last) & (timeline.action[lasts[stretch]] != Action.EXIT)
    )
    last = np.where(is_cut, lasts[stretch], last)
    repeats = np.flatnonzero(~changes(group))
    last[repeats - 1] = np.minimum(last[repeats - 1], rows[repeats] - 1)
    may_be_lost = is_cut | (timeline.warps["lost"][warp] > 0)
    return rows, last, rows, np.where(may_be_lost, Status.END_LOST, Status.NO_END)


def _without_begin(timeline: Timeline, rows: Array) -> tuple[Array, ...]:
    """Such a range is drawn from the gap that took its begin, or else has no length."""
    first = _stretch_bounds(timeline)[0][timeline.stretch[rows]]
    warp = timeline.warp[rows]
    is_cut = (timeline.lost_before[first] > 0) & (timeline.warp[first] == warp)
    is_cut &= timeline.action[first] != Action.START
    warps = timeline.warps[warp]
    may_be_lost = (warps["lost"] > 0) | ~warps["has_start"]
    status = np.where(may_be_lost, Status.BEGIN_LOST, Status.NO_BEGIN)
    return np.where(is_cut, first, rows), rows, rows, status
