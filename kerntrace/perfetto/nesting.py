"""Puts slices on tracks. On one track, Perfetto gives partly overlapping slices wrong durations."""

from __future__ import annotations

import numpy as np

from kerntrace.common.arrays import Array, changes, number_runs, order_by

MAX_DEPTH = 200  # Perfetto drops what is nested much deeper


def nest(first: Array, last: Array) -> tuple[Array, Array, Array]:
    """Order the boundaries of slices that run from one event to another.

    Return which slices can share a track, and for those, where their begins and ends go in one
    sequence. Of two slices over the same events, the one given first is the outer. The plain loop
    would compare all pairs, and leave out each slice that is outlasted by one that begins in it.
    """
    kept = order_by(first, -last)
    first, last = first[kept], last[kept]
    begin_at, inside = _places(first, last)
    fits = 2 * np.arange(len(first)) - begin_at < MAX_DEPTH
    outer = np.flatnonzero(inside)
    bounds = np.column_stack([outer, outer + inside[outer] + 1]).ravel()
    fits[outer] &= np.maximum.reduceat(np.append(last, 0), bounds)[::2] == last[outer]
    if not fits.all():
        kept = kept[fits]
        begin_at, inside = _places(first[fits], last[fits])
    return kept, begin_at, begin_at + 2 * inside + 1


def _places(first: Array, last: Array) -> tuple[Array, Array]:
    """Find the place of each slice's begin, and how many begin inside it. Outer ones come first."""
    events, index = last.max(initial=0) + 2, np.arange(len(first))
    begun = np.cumsum(np.bincount(first, minlength=events))
    ended_before = np.cumsum(np.bincount(last + 1, minlength=events))
    return index + ended_before[first], begun[last] - index - 1


def spread(group: Array, start: Array, end: Array) -> Array:
    """Give each slice a row, so that none in a group overlap, in as few rows as there can be.

    The plain loop would hand each slice the row that has been free the longest. If at most `m`
    slices are ever open, that is the row of the slice which was `m` places earlier to end.
    """
    if not len(group):
        return group
    order = order_by(group, start)
    group, start, end = group[order], start[order], np.maximum(end, start + 1)[order]
    count, new_group = len(group), changes(group)
    starts, run = np.flatnonzero(new_group), number_runs(new_group)
    boundaries = order_by(np.tile(run, 2), np.concatenate([end, start]))
    open_slices = np.cumsum(np.where(boundaries < count, -1, 1))
    rows = np.maximum.reduceat(open_slices, 2 * starts)[run]

    index = np.arange(count)
    rank = index - starts[run]
    heir_of = np.where(rank < rows, index, order_by(run, end)[index - rows])
    while (heir_of != (further := heir_of[heir_of])).any():
        heir_of = further
    row = np.empty(count, np.int64)
    row[order] = rank[heir_of]
    return row
