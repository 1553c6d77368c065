"""Where a whole program's GPU time goes: every kernel, probed or not, its copies and its gaps."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from kerntrace.analysis.coverage import Coverage, own_work, warps_of
from kerntrace.common.arrays import (
    CACHED_ROWS,
    Array,
    alike,
    distinct,
    join,
    merge_spans,
    pick,
    pick_columns,
)
from kerntrace.common.labels import short_labels
from kerntrace.common.units import counted
from kerntrace.decode import tally
from kerntrace.recording.format import PAUSED_RANGE, ActivityKind, OwnWork, range_name_id

KERNEL, TUNING, IDLE = "kernel", "autotuning", "idle"
_KINDS = {ActivityKind.KERNEL: KERNEL, ActivityKind.COPY: "copy", ActivityKind.MEMSET: "memset"}
_WORK = np.dtype(
    [
        *((name, "i8") for name in ("consumer", "pid", "device", "start_ns", "end_ns", "warps")),
        ("activity", "i8"),  # CUPTI's row, or -1
        *((name, "?") for name in ("is_timed", "is_lower_bound")),
    ]
)
_GAP = np.dtype([("ns", "i8"), ("is_in_loop", "?")])
_RUNS_BEFORE_A_LOOP = 10  # set-up launches many things, each a few times


@dataclass(frozen=True)
class Consumer:
    """A kernel, a kind of copy, or the like. Builds of one name count as one."""

    name: str
    label: str
    kind: str
    launches: int  # or gaps
    total_ns: int
    mean_ns: float
    share: float | None  # of the time of all work
    is_lower_bound: bool
    seen: float | None  # the share of a kernel's warps that were recorded whole, if it is known
    builds: tuple[int, ...] = ()


class GpuTime:
    """Work is timed by CUPTI, and a launch that it lacks by its warps."""

    def __init__(self, coverage: Coverage) -> None:
        self.coverage, self._survey = coverage, coverage.survey
        self._numbers: dict[tuple[str, str], int] = {}
        work, untimed = self._timed_work(), self._untimed_work()
        work = self._work = join(_WORK, [work, untimed]) if len(untimed) else work
        recording = self._survey.recording
        self.has_all = recording.has_all_activity and not any(
            each.has_lost_activity for each in recording.processes.values()
        )
        self.is_complete = self.has_all and bool(len(work) and work["is_timed"].all())
        self._rows = {int(work["consumer"][rows[0]]): rows for rows in alike(work["consumer"])}
        self._shares_gpu, self.gaps = self._lay_out()
        self.busy_ns = int(_length(work).sum())

        ranked = sorted(self._measure(), key=lambda each: (-each.total_ns, each.name))
        if count := len(self.gaps):
            ns = int(self.gaps["ns"].sum())
            ranked.append(Consumer(IDLE, "", IDLE, count, ns, ns / count, None, False, None))
        self.ranked = [
            dataclasses.replace(each, label=label)
            for each, label in zip(ranked, labels_of(ranked), strict=True)
        ]

    def work_of(self, consumer: Consumer) -> Array:
        rows = pick(self._work, self._rows[self._numbers[consumer.kind, consumer.name]])
        return pick(rows, np.argsort(rows["start_ns"], kind="stable"))

    def share_beside_others(self, consumer: Consumer) -> float:
        """How much of its time is in launches that overlap other work of its process."""
        rows = self._rows[self._numbers[consumer.kind, consumer.name]]
        shared = pick(self._work, rows[self._shares_gpu[rows]])
        return int(_length(shared).sum()) / max(consumer.total_ns, 1)

    @property
    def caveats(self) -> Iterator[str]:
        untimed = int(np.count_nonzero(~self._work["is_timed"]))
        if untimed and untimed == len(self._work):
            yield "CUPTI timed nothing, so this has only traced kernels, timed by their warps"
        elif untimed:
            yield f"{counted(untimed, 'launch')} that CUPTI lacks had to be timed by the warps"
        if len(self._work) and not self.has_all:
            yield "Some work is missing from the recording, so counts and totals are lower bounds"

    def _number(self, kind: str, name: str) -> int:
        return self._numbers.setdefault((kind, name), len(self._numbers))

    def _timed_work(self) -> Array:
        coverage, activity = self.coverage, self._survey.activity
        numbers = np.flatnonzero(activity["kind"] <= ActivityKind.MEMSET)
        work: Array = np.zeros(len(numbers), _WORK)
        is_trial = coverage.is_trial[numbers]
        for first in range(0, len(work), CACHED_ROWS):
            some = work[first : first + CACHED_ROWS]
            rows = pick(activity, numbers[first : first + CACHED_ROWS])
            for name in ("pid", "device", "start_ns", "end_ns"):
                some[name] = rows[name]
            some["warps"] = warps_of(rows)
        work["activity"], work["is_timed"] = numbers, True
        rows = pick_columns(activity, numbers, "kind", "name")
        names, which = self._survey.activity_names(rows)
        launches, build = self._survey.launches, np.full(len(activity) + 1, -1)
        build[launches["activity"]] = launches["kernel"]
        build = build[numbers]
        for some in alike(is_trial, rows["kind"], which, build):
            kind, name = _KINDS[rows["kind"][some[0]]], names[which[some[0]]].text
            if is_trial[some[0]]:
                kind = name = TUNING
            elif build[some[0]] >= 0:
                name = self._survey.catalog.kernels[int(build[some[0]])].name
            elif kind == KERNEL:
                name = coverage.traced_names.get(name, name)
            work["consumer"][some] = self._number(kind, name)
        return work

    def _untimed_work(self) -> Array:
        survey, is_untimed = self._survey, self.coverage.is_untimed
        launches = pick(survey.launches, is_untimed)
        work = np.zeros(len(launches), _WORK)
        for name in ("start_ns", "end_ns", "warps", "activity"):
            work[name] = launches[name]
        for name in ("pid", "device"):
            work[name] = survey.of_source(launches, name)
        work["is_lower_bound"] = ~self.coverage.is_whole[is_untimed]
        for some in alike(launches["kernel"]):
            name = survey.catalog.kernels[int(launches["kernel"][some[0]])].name
            work["consumer"][some] = self._number(KERNEL, name)
        return work

    def _measure(self) -> Iterator[Consumer]:
        survey, cells = self._survey, self._survey.scan.cells
        builds: dict[str, list[int]] = defaultdict(list)
        for kernel in distinct(survey.launches["kernel"]).tolist():
            builds[survey.catalog.kernels[kernel].name].append(kernel)
        whole = pick(cells, (cells["site"] == tally.WARPS) & (cells["value"] == tally.WHOLE))
        left_out = self.coverage.left_out.names
        for (kind, name), number in self._numbers.items():
            own = pick(self._work, self._rows[number])
            ns, ids = int(_length(own).sum()), builds[name] if kind == KERNEL else []
            is_bound = not self.has_all or bool(own["is_lower_bound"].any())
            # Without CUPTI, nothing times a launch that was lost or left out.
            may_be_unseen = self.coverage.may_lack_warps or (kind == KERNEL and left_out[name] > 0)
            may_lack_launches = may_be_unseen and not own["is_timed"].all()
            seen = None
            if kind == KERNEL and not (ids and (is_bound or may_lack_launches)):
                warps = int(whole["count"][np.isin(whole["kernel"], ids)].sum()) if ids else 0
                seen = min(warps / max(int(own["warps"].sum()), 1), 1.0)
            yield Consumer(
                name=name,
                label="",
                kind=kind,
                launches=len(own),
                total_ns=ns,
                mean_ns=ns / len(own),
                share=ns / max(self.busy_ns, 1),
                is_lower_bound=is_bound or may_lack_launches,
                seen=seen,
                builds=tuple(ids),
            )

    def _lay_out(self) -> tuple[Array, Array]:
        """Find the work that overlaps other work, and the gaps, if all that ran is known."""
        work, activity = self._work, self._survey.activity
        is_paused = activity["name"] == range_name_id(PAUSED_RANGE)
        excused = np.concatenate([activity[is_paused], own_work(activity, OwnWork.SET_UP)])
        shares_gpu, gaps = np.zeros(len(work), bool), [np.zeros(0, _GAP)]
        for rows in alike(work["pid"], work["device"]):
            own = work if len(rows) == len(work) else pick(work, rows)
            merged, _, _ = merge_spans(own["pid"], own["start_ns"], own["end_ns"] - 1)
            shares_gpu[rows] = np.bincount(merged)[merged] > 1
            own_excused = pick(excused, excused["pid"] == own["pid"][0])
            gaps.append(_gaps(own, own_excused, self._repeats(own)))
        return shares_gpu, join(_GAP, gaps if self.is_complete else gaps[:1])

    def _repeats(self, work: Array) -> Array:
        """Which of one process's work is a loop's, as it has often run before."""
        is_repeat = work["consumer"] != self._numbers.get((TUNING, TUNING), -1)
        for rows in alike(work["consumer"]):
            is_repeat[rows[:_RUNS_BEFORE_A_LOOP]] = False
        return np.flatnonzero(is_repeat)


def labels_of(rows: Iterable[Consumer]) -> list[str]:
    return short_labels([each.name if each.kind == KERNEL else f"({each.name})" for each in rows])


def _gaps(work: Array, excused: Array, repeats: Array) -> Array:
    """Those between the first work and the last. One that a repeat ends is in a loop."""
    first, last = work["start_ns"].min(), work["end_ns"].max()
    starts, ends = (
        np.append(work[name], np.clip(excused[name], first, last))
        for name in ("start_ns", "end_ns")
    )
    merged, starts, ends = merge_spans(np.zeros(len(starts), int), starts, ends)
    before = np.zeros(len(starts), _GAP)
    before["ns"][1:] = starts[1:] - ends[:-1]
    repeats = repeats[work["start_ns"][repeats] == starts[merged[repeats]]]
    before["is_in_loop"][merged[repeats]] = True
    return before[1:]


def _length(rows: Array) -> Array:
    ns: Array = rows["end_ns"] - rows["start_ns"]
    return ns
