"""Pairs async ranges and flows, by name and key within a block.

For one block, name and key, the plain loop would put the markers in order of time, and:

1. Send each opening marker to the next closing one, unless its own warp opens again first. An
   async range that its own warp goes on to close ends there instead.
2. Bring each closing marker from the last opening one, unless its own warp has closed since.
3. Undo each pair between whose times its SM lost records, and label what is left alone.

So many warps may see the end of one load, or together free one stage.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from kerntrace.common.arrays import Array, changes, number_runs, order_by, running_max
from kerntrace.decode.catalog import Action, Status

KEYED = np.dtype(
    [
        ("warp", "i8"),
        ("first", "u4"),  # its place among its warp's events
        ("site", "i4"),
        ("action", "i1"),
        ("name", "i4"),
        ("ns", "i8"),
        ("key", "i8"),
        ("has_key", "?"),
        ("block", "i8"),
        ("sm", "i8"),
        ("block_end_ns", "i8"),
        ("block_has_loss", "?"),
    ]
)


@dataclass(frozen=True)
class Pairs:
    """The arrays of rows index `markers`."""

    markers: Array
    status: Array  # for each marker
    async_rows: Array  # each range's begin, or its end if it has none
    async_end_rows: Array  # its end, or -1
    async_end_ns: Array
    flow_from: Array
    flow_to: Array

    @property
    def unpaired_flows(self) -> Array:
        is_flow = self.markers["action"] >= Action.FLOW_OUT
        return np.flatnonzero(is_flow & (self.status != Status.COMPLETE))


def pair_keyed(markers: Array, gaps: tuple[Array, Array, Array], error_ns: int) -> Pairs:
    """Pair markers by key. Each warp's are in program order; `gaps` has each loss's SM and span."""
    action, ns = markers["action"], markers["ns"]
    opens, is_flow = (
        np.isin(action, (Action.ASYNC_BEGIN, Action.FLOW_OUT)),
        action >= Action.FLOW_OUT,
    )
    partner = _partners(markers, opens, is_flow, error_ns)
    paired = np.flatnonzero(partner >= 0)
    times = np.sort([ns[paired], ns[partner[paired]]], axis=0)
    is_cut = np.zeros(len(markers), bool)
    is_cut[paired] = _touches(gaps, markers["sm"][paired], *times)
    partner[is_cut] = -1
    is_paired = partner >= 0
    is_paired[partner[is_paired]] = True

    may_be_lost = is_cut | markers["block_has_loss"] | ~markers["has_key"]
    status = np.where(opens, Status.NO_END, Status.NO_BEGIN) + may_be_lost * (
        Status.END_LOST - Status.NO_END
    )
    status = np.where(is_paired, Status.COMPLETE, status).astype(np.int8)

    rows = np.flatnonzero(~is_flow & (opens | ~is_paired))
    end_rows = np.where(opens[rows], partner[rows], rows)
    unended = np.where(is_cut[rows], ns[rows], markers["block_end_ns"][rows])
    end_ns = np.maximum(np.where(end_rows < 0, unended, ns[end_rows]), ns[rows])

    arriving = np.flatnonzero(is_flow & ~opens & (partner >= 0))
    leaving = np.setdiff1d(np.flatnonzero(is_flow & opens & (partner >= 0)), partner[arriving])
    flow_from = np.concatenate([partner[arriving], leaving])
    flow_to = np.concatenate([arriving, partner[leaving]])
    return Pairs(markers, status, rows, end_rows, end_ns, flow_from, flow_to)


def _partners(markers: Array, opens: Array, is_flow: Array, error_ns: int) -> Array:
    """Where each opening marker goes to, and where each closing one comes from, or -1."""
    count, rows = len(markers), np.arange(len(markers))
    if not count:
        return rows
    alone = np.where(markers["has_key"], 0, 1 + rows)
    columns = markers["block"], markers["name"], is_flow, markers["key"], alone
    by_warp = order_by(*columns, markers["warp"])
    group = number_runs(changes(*(column[by_warp] for column in columns)))
    new_warp = changes(group, markers["warp"][by_warp])
    opens, is_flow = opens[by_warp], is_flow[by_warp]

    # A quick hand-over can seem to arrive before it left, by as much as the times can be wrong.
    ns = running_max(markers["ns"][by_warp] - opens * (error_ns + 1), new_warp)
    by_time = order_by(group, ns)
    place = np.empty(count, np.int64)
    place[by_time] = rows
    last_open = np.maximum.accumulate(np.where(opens[by_time], rows, -1))[place]
    next_close = np.minimum.accumulate(np.where(opens[by_time], count, rows)[::-1])[::-1][place]

    is_last = np.roll(new_warp, -1)
    own_next = np.where(is_last, np.searchsorted(group, group, "right") - 1, np.roll(place, -1))
    own_last = np.where(new_warp, np.searchsorted(group, group), np.roll(place, 1))
    found = np.where(opens, next_close, last_open)
    is_valid = np.where(opens, next_close <= own_next, last_open >= own_last)
    found = np.where(opens & ~is_flow & ~is_last & ~np.roll(opens, -1), own_next, found)
    partner = np.full(count, -1)
    partner[by_warp[is_valid]] = by_warp[by_time[found[is_valid]]]
    return partner


def _touches(gaps: tuple[Array, Array, Array], sm: Array, start: Array, end: Array) -> Array:
    """Whether any of an SM's gaps overlaps each span."""
    gap_sm, gap_start, gap_end = gaps
    if not len(gap_sm) or not len(sm):
        return np.zeros(len(sm), bool)
    # In one sequence by SM and time, a span comes after each gap that starts before it ends.
    every_sm, never = np.concatenate([gap_sm, sm]), min(gap_end.min(), start.min()) - 1
    order = order_by(every_sm, np.concatenate([gap_start, end]))
    reach = np.empty(len(order), np.int64)
    ends = np.concatenate([gap_end, np.full(len(sm), never)])
    reach[order] = running_max(ends[order], changes(every_sm[order]))
    touches: Array = reach[len(gap_sm) :] >= start
    return touches
