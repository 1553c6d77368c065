"""Chooses what to draw, so that a trace of any recording still opens."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from kerntrace.analysis.coverage import Coverage
from kerntrace.analysis.notes import notes_of
from kerntrace.analysis.selection import name_launches, within
from kerntrace.common.arrays import Array, in_blocks, join, pick
from kerntrace.common.units import counted
from kerntrace.config import Selection
from kerntrace.decode.replay import Scope, replay_losses
from kerntrace.decode.rows import LOSS
from kerntrace.perfetto.quotas import Quotas
from kerntrace.reports.post_mortem import post_mortem

_OWN_NOTES = 4  # the most that the export adds to the recording's


class Choice:
    """`quotas` are for the warps.

    `launches`, `loss_periods` and `activity` number the overview's rows to draw, and `losses` are
    its gaps themselves.
    """

    def __init__(self, coverage: Coverage, selection: Selection) -> None:
        self._survey = survey = coverage.survey
        self.selection, self.report = selection, [line.strip() for line in post_mortem(survey)]
        notes = len(notes_of(coverage)) + len(self.report) + _OWN_NOTES
        room = max(selection.max_slices - notes, selection.max_slices // 2)
        others = survey.launches, survey.loss_periods, survey.activity
        unasked = ~within(survey.scan.few_losses["sm"], selection.sms)
        self._overview_size = sum(map(len, others)) + survey.scan.losses - int(unasked.sum())

        self.quotas = quotas = Quotas(survey, selection, room - min(self._overview_size, room // 2))
        self.is_detailed, self.is_whole = (
            quotas.drawn > 0,
            quotas.drawn == survey.launches["slices"],
        )
        focus, room = pick(survey.launches, self.is_detailed), room - int(quotas.drawn.sum())
        losses = np.zeros(0, LOSS)
        for some in replay_losses(
            survey, Scope(np.flatnonzero(self.is_detailed), quotas.scope.sms)
        ):
            losses = join(LOSS, [losses, pick(some, within(some["sm"], selection.sms))])
            if len(losses) > 2 * room:
                losses = pick(losses, _nearest([_span(losses)], focus, room)[0])
        spans = _span(survey.launches), _span(survey.loss_periods), (survey.start_ns, survey.end_ns)
        nearest = _nearest([*spans, _span(losses)], focus, room)
        self.launches, self.loss_periods, self.activity, some = nearest
        self.losses = pick(losses, some)
        self._overview_drawn = sum(map(len, nearest))
        self.notes = list(self._explain())

    def _explain(self) -> Iterator[str]:
        survey, selection, quotas = self._survey, self.selection, self.quotas
        if (quotas.asked < survey.launches["slices"]).any():
            yield f"only the warps that fit {selection} are drawn"
        if left_out := int((quotas.asked - quotas.drawn).sum()):
            is_whole = quotas.drawn == quotas.asked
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


def _span(rows: Array) -> tuple[Array, Array]:
    return rows["start_ns"], rows["end_ns"]


def _nearest(tables: list[tuple[Array, Array]], focus: Array, room: int) -> list[Array]:
    """The rows that lie nearest in time to the focus, or to the end without one.

    Each table is given as its starts and its ends.
    """
    sizes = [len(start) for start, _ in tables]
    if sum(sizes) <= room:
        return list(map(np.arange, sizes))
    last = max(int(end.max()) for _, end in tables if len(end))
    far = last - min(int(start.min()) for start, _ in tables if len(start))
    bounds, distance = np.cumsum(sizes)[:-1], np.empty(sum(sizes), np.int64)
    for (start, end), own in zip(tables, np.split(distance, bounds), strict=True):
        if len(focus):
            _measure_distance(start, end, focus, far, own)
        else:
            np.subtract(last, end, out=own)
    room = max(room, 0)
    furthest = np.partition(distance, room)[room]
    is_drawn = distance < furthest
    is_drawn[np.flatnonzero(distance == furthest)[: room - np.count_nonzero(is_drawn)]] = True
    return [np.flatnonzero(each) for each in np.split(is_drawn, bounds)]


def _measure_distance(start: Array, end: Array, focus: Array, far: int, out: Array) -> None:
    """To the nearest launch of the focus. On a side that has none, the distance is `far`."""
    starts, reach = focus["start_ns"].copy(), np.maximum.accumulate(focus["end_ns"])

    def measure(some: slice) -> None:
        after = np.searchsorted(starts, end[some], "right")
        since, until = start[some] - reach[after - 1], starts.take(after, mode="clip") - end[some]
        since[after == 0] = until[after == len(starts)] = far
        np.maximum(np.minimum(since, until), 0, out=out[some])

    in_blocks(measure, len(start))
