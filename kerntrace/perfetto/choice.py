"""Chooses what to draw, so that a trace of any recording still opens."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from kerntrace.analysis.notes import notes_of
from kerntrace.analysis.selection import is_asked_for, name_launches, within
from kerntrace.common.arrays import Array, changes, number_runs, offsets, order_by
from kerntrace.common.units import counted
from kerntrace.config import Selection
from kerntrace.decode.survey import Survey
from kerntrace.reports.post_mortem import post_mortem

_OWN_NOTES = 4  # the most that the export adds to the recording's
_WARPS_AT_ONCE = 64  # on one SM


class Choice:
    """`quota` says how many of each warp's slices to draw: its own, and then its newest.

    `launches`, `loss_periods`, `activity` and `losses` are the rows to draw of the overview.
    """

    def __init__(self, survey: Survey, selection: Selection) -> None:
        self._survey, self._selection = survey, selection
        self.report = [line.strip() for line in post_mortem(survey)]
        self.recordings_notes = notes_of(survey)
        notes = len(self.recordings_notes) + len(self.report) + _OWN_NOTES
        room = max(selection.max_slices - notes, selection.max_slices // 2)
        self._asked = asked = np.where(is_asked_for(survey, selection), survey.warps["slices"], 0)
        losses = np.flatnonzero(within(survey.sm_of_loss, selection.sms))
        overview = survey.launches, survey.loss_periods, survey.activity, survey.losses[losses]
        self._overview_size = sum(map(len, overview))

        self.quota = _share_out(survey, asked, room - min(self._overview_size, room // 2))
        drawn, recorded = (
            _per_launch(survey, self.quota),
            _per_launch(survey, survey.warps["slices"]),
        )
        self.is_detailed, self.is_whole = drawn > 0, drawn == recorded
        nearest = _nearest(overview, survey.launches[self.is_detailed], room - int(drawn.sum()))
        self.launches, self.loss_periods, self.activity, some = nearest
        self.losses = losses[some]
        self._overview_drawn = sum(map(len, nearest))
        self.notes = list(self._explain())

    def _explain(self) -> Iterator[str]:
        survey, selection = self._survey, self._selection
        if (self._asked == 0).any():
            yield f"only the warps that fit {selection} are drawn"
        if left_out := int((self._asked - self.quota).sum()):
            is_whole = _per_launch(survey, self.quota) == _per_launch(survey, self._asked)
            whole, part = (
                np.flatnonzero(self.is_detailed & each) for each in (is_whole, ~is_whole)
            )
            drawn = [
                f"{which} warps of {name_launches(numbers)}"
                for which, numbers in (("the", whole), ("some", part))
                if len(numbers)
            ]
            yield (
                f"to stay within {counted(selection.max_slices, 'slice')}, the trace has only "
                f"{' and '.join(drawn) or 'an overview'}, of {len(survey.launches):,}. For the "
                f"other {counted(left_out, 'slice')}, run `kerntrace export` on the recording with "
                "--launches, --kernel, --sms or --max-slices"
            )
        if left_out := self._overview_size - self._overview_drawn:
            yield (
                f"the trace leaves out {counted(left_out, 'launch, stream, host or loss slice')}, "
                "those furthest from the warps that it shows. For them, run `kerntrace export` on "
                "the recording with --launches or --max-slices"
            )


def _per_launch(survey: Survey, of_warps: Array) -> Array:
    return np.bincount(survey.launch_of_warp, of_warps, len(survey.launches)).astype(np.int64)


def _share_out(survey: Survey, asked: Array, room: int) -> Array:
    """Every kernel's latest launch comes first. After that, kernels get about equal room."""
    if asked.sum() <= room:
        return asked
    launches, launch_of_warp = survey.launches, survey.launch_of_warp
    cost = _per_launch(survey, asked)
    # An autotuner's builds of one kernel share a name, and its last launches are the ones to see.
    ids, which = np.unique(launches["kernel"], return_inverse=True)
    names = np.array([survey.catalog.kernels[each].name for each in ids.tolist()], object)
    kernel = np.unique(names, return_inverse=True)[1][which]
    queue = np.flatnonzero(cost)
    queue = queue[order_by(kernel[queue], -queue)]
    is_latest = changes(kernel[queue])
    used = offsets(cost[queue])
    used += cost[queue] - used[is_latest][number_runs(is_latest)]
    queue, latest_count = queue[order_by(~is_latest, used)], int(is_latest.sum())

    spent, too_big = offsets(cost[queue]), queue[:0]
    if cost[queue[:latest_count]].sum() <= room:
        queue = queue[spent + cost[queue] <= room]
    else:
        queue, sharing = queue[:latest_count], np.arange(latest_count, 0, -1)
        fits = spent[:latest_count] + cost[queue] * sharing <= room
        queue, too_big = queue[fits], queue[~fits]
    quota: Array = asked * np.isin(launch_of_warp, queue)
    if len(too_big) and (share := (room - int(quota.sum())) // len(too_big)):
        warps = np.flatnonzero(np.isin(launch_of_warp, too_big) & (asked > 0))
        launch, sm = launch_of_warp[warps], survey.sm_of_warp[warps]
        warps = warps[order_by(launch, sm, -survey.warps["end_ns"][warps])]
        for own in np.split(warps, np.flatnonzero(changes(launch_of_warp[warps]))[1:]):
            taken = _part_of_launch(survey.sm_of_warp[own], asked[own], share)
            quota[own[: len(taken)]] = taken
    return quota


def _part_of_launch(sm: Array, slices: Array, room: int) -> Array:
    """Quotas for the first of these warps: whole SMs, or else the last that one SM did."""
    fitting = int(np.searchsorted(np.cumsum(slices), room, "right"))
    if whole_sms := int(np.searchsorted(sm, sm[fitting])):
        return slices[:whole_sms]
    if fitting >= _WARPS_AT_ONCE:
        return slices[:fitting]
    count = min(int(np.searchsorted(sm, sm[0], "right")), _WARPS_AT_ONCE, room)
    return np.minimum(slices[:count], room // count)


def _nearest(tables: tuple[Array, ...], focus: Array, room: int) -> list[Array]:
    """The rows of each table that lie nearest in time to the focus, or to the end without one."""
    if sum(map(len, tables)) <= room:
        return [np.arange(len(table)) for table in tables]
    start, end = (
        np.concatenate([each[name] for each in tables]) for name in ("start_ns", "end_ns")
    )
    distance = end.max() - end
    if len(focus):
        far = int(end.max() - start.min())
        reach = np.maximum.accumulate(focus["end_ns"])
        after = np.searchsorted(focus["start_ns"], end, "right")
        since = np.where(after > 0, start - reach[after - 1], far)
        until = np.where(after < len(focus), focus["start_ns"].take(after, mode="clip") - end, far)
        distance = np.maximum(np.minimum(since, until), 0)
    is_drawn = np.zeros(len(start), bool)
    is_drawn[order_by(distance)[:room]] = True
    bounds = np.cumsum([len(table) for table in tables])[:-1]
    return [np.flatnonzero(each) for each in np.split(is_drawn, bounds)]
