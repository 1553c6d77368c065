"""Where a whole program's GPU time goes: every kernel, probed or not, its copies and its gaps."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from kerntrace.analysis.coverage import Coverage, own_work
from kerntrace.common.arrays import Array, alike, distinct, join, merge_spans, pick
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
        if len(untimed):
            work = {name: np.append(column, untimed[name]) for name, column in work.items()}
        self._work, self._length = work, work["end_ns"] - work["start_ns"]
        recording = self._survey.recording
        self.has_all = recording.has_all_activity and not any(
            each.has_lost_activity for each in recording.processes.values()
        )
        self.is_complete = self.has_all and len(self._length) > 0 and not len(untimed)
        self._rows = {int(work["consumer"][rows[0]]): rows for rows in alike(work["consumer"])}
        self._shares_gpu, self.gaps = self._lay_out()
        self.busy_ns = int(self._length.sum())

        ranked = sorted(self._measure(), key=lambda each: (-each.total_ns, each.name))
        if count := len(self.gaps):
            ns = int(self.gaps["ns"].sum())
            ranked.append(Consumer(IDLE, "", IDLE, count, ns, ns / count, None, False, None))
        self.ranked = [
            dataclasses.replace(each, label=label)
            for each, label in zip(ranked, labels_of(ranked), strict=True)
        ]

    def work_of(self, consumer: Consumer) -> Array:
        rows = self._rows[self._numbers[consumer.kind, consumer.name]]
        rows = rows[np.argsort(self._work["start_ns"][rows], kind="stable")]
        work = np.empty(len(rows), _WORK)
        for name, column in self._work.items():
            work[name] = column[rows]
        return work

    def share_beside_others(self, consumer: Consumer) -> float:
        """How much of its time is in launches that overlap other work of its process."""
        rows = self._rows[self._numbers[consumer.kind, consumer.name]]
        return int(self._length[rows[self._shares_gpu[rows]]].sum()) / max(consumer.total_ns, 1)

    @property
    def caveats(self) -> Iterator[str]:
        untimed = int(np.count_nonzero(~self._work["is_timed"]))
        if untimed and untimed == len(self._length):
            yield "CUPTI timed nothing, so this has only traced kernels, timed by their warps"
        elif untimed:
            yield f"{counted(untimed, 'launch')} that CUPTI lacks had to be timed by the warps"
        if len(self._length) and not self.has_all:
            yield "Some work is missing from the recording, so counts and totals are lower bounds"

    def _number(self, kind: str, name: str) -> int:
        return self._numbers.setdefault((kind, name), len(self._numbers))

    def _timed_work(self) -> dict[str, Array]:
        """Give a column for each field of `_WORK`."""
        work = self._survey.work
        return {
            "consumer": self._find_consumers(),
            **{name: getattr(work, name) for name in ("pid", "device", "start_ns", "end_ns")},
            "warps": work.warps,
            "activity": work.rows,
            "is_timed": np.ones(len(work.rows), bool),
            "is_lower_bound": np.zeros(len(work.rows), bool),
        }

    def _find_consumers(self) -> Array:
        """Work goes by its kind and CUPTI's name, unless it left warps or was a trial."""
        survey, work, is_trial = self._survey, self._survey.work, self.coverage.is_trial
        launches = pick(survey.launches, survey.launches["activity"] >= 0)
        traced, names = work.places_of(launches["activity"]), survey.names_of(work.name_ids)
        builds, which = np.unique(launches["kernel"], return_inverse=True)
        of_builds = [
            self._number(KERNEL, survey.catalog.kernels[at].name) for at in builds.tolist()
        ]

        keys = work.kind.astype(np.intp) * len(names) + work.name
        keys[traced] = keys[is_trial] = 0  # which no kind has
        of_keys = np.zeros(keys.max(initial=0) + 1, np.int32)
        for key in (1 + np.flatnonzero(np.bincount(keys)[1:])).tolist():
            kind, name = _KINDS[ActivityKind(key // len(names))], names[key % len(names)].text
            if kind == KERNEL:
                name = self.coverage.traced_names.get(name, name)
            of_keys[key] = self._number(kind, name)
        consumers: Array = of_keys[keys]
        consumers[traced] = np.array(of_builds, int)[which]
        if is_trial.any():
            consumers[is_trial] = self._number(TUNING, TUNING)
        return consumers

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
            rows, work = self._rows[number], self._work
            ns, ids = int(self._length[rows].sum()), builds[name] if kind == KERNEL else []
            is_bound = not self.has_all or bool(work["is_lower_bound"][rows].any())
            # Without CUPTI, nothing times a launch that was lost or left out.
            may_be_unseen = self.coverage.may_lack_warps or (kind == KERNEL and left_out[name] > 0)
            may_lack_launches = may_be_unseen and not work["is_timed"][rows].all()
            seen = None
            if kind == KERNEL and not (ids and (is_bound or may_lack_launches)):
                warps = int(whole["count"][np.isin(whole["kernel"], ids)].sum()) if ids else 0
                seen = min(warps / max(int(work["warps"][rows].sum()), 1), 1.0)
            yield Consumer(
                name=name,
                label="",
                kind=kind,
                launches=len(rows),
                total_ns=ns,
                mean_ns=ns / len(rows),
                share=ns / max(self.busy_ns, 1),
                is_lower_bound=is_bound or may_lack_launches,
                seen=seen,
                builds=tuple(ids),
            )

    def _lay_out(self) -> tuple[Array, Array]:
        """Find the work that overlaps other work, and the gaps, if all that ran is known."""
        work, ranges = self._work, self._survey.ranges
        is_paused = ranges["name"] == range_name_id(PAUSED_RANGE)
        excused = np.concatenate([ranges[is_paused], own_work(self._survey, OwnWork.SET_UP)])
        shares_gpu, gaps = np.zeros(len(self._length), bool), [np.zeros(0, _GAP)]
        for rows in alike(work["pid"], work["device"]):
            is_all = len(rows) == len(shares_gpu)
            pid, consumer, start, end = (
                work[name] if is_all else work[name][rows]
                for name in ("pid", "consumer", "start_ns", "end_ns")
            )
            merged, _, _ = merge_spans(pid, start, end - 1)
            shares_gpu[rows] = (np.bincount(merged) > 1)[merged]
            if self.is_complete:
                repeats = self._repeats(
                    consumer, self._rows.values() if is_all else alike(consumer)
                )
                gaps.append(_gaps(start, end, pick(excused, excused["pid"] == pid[0]), repeats))
        return shares_gpu, join(_GAP, gaps)

    def _repeats(self, consumer: Array, rows_of_each: Iterable[Array]) -> Array:
        """Which of one process's work is a loop's, as it has often run before."""
        is_repeat: Array = consumer != self._numbers.get((TUNING, TUNING), -1)
        for rows in rows_of_each:
            is_repeat[rows[:_RUNS_BEFORE_A_LOOP]] = False
        return is_repeat


def labels_of(rows: Iterable[Consumer]) -> list[str]:
    return short_labels([each.name if each.kind == KERNEL else f"({each.name})" for each in rows])


def _gaps(start: Array, end: Array, excused: Array, is_repeat: Array) -> Array:
    """Those between the first work and the last. One that a repeat ends is in a loop."""
    first, last = start.min(), end.max()
    # Put in their places, these leave the work in order, which saves sorting it.
    excused = pick(excused, np.argsort(excused["start_ns"]))
    since, until = (np.clip(excused[name], first, last) for name in ("start_ns", "end_ns"))
    at = np.searchsorted(start, since)
    start, end = np.insert(start, at, since), np.insert(end, at, until)
    merged, starts, ends = merge_spans(np.zeros(len(start), bool), start, end)
    before = np.zeros(len(starts), _GAP)
    before["ns"][1:] = starts[1:] - ends[:-1]
    ends_a_gap = np.insert(is_repeat, at, False) & (start == starts[merged])
    before["is_in_loop"][merged[ends_a_gap]] = True
    return before[1:]
