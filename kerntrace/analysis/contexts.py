"""GPU time by what the host was in where it queued the work: ranges, operators or their lines."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum

import numpy as np

from kerntrace.analysis.gpu_time import IDLE, Consumer, GpuTime
from kerntrace.analysis.host_paths import MISSING, HostPaths
from kerntrace.common.arrays import alike
from kerntrace.decode.places import name_line
from kerntrace.recording.format import ActivityKind, Name

_Path = tuple[str, ...] | None  # the outermost first, or None if the launch's call is missing


class Grouping(str, Enum):
    RANGE = "range"
    OPERATOR = "operator"
    LINE = "line"


@dataclass(frozen=True)
class Portion:
    """One row of the GPU's time, as far as it belongs to a context."""

    name: str
    label: str
    launches: int
    total_ns: int


@dataclass(frozen=True)
class Context:
    path: _Path
    total_ns: int
    rows: list[Portion]


@dataclass(frozen=True)
class MainCaller:
    """The operator, with its line, that queued most of a row's time."""

    operator: str
    within: str  # the operator that called it, such as a node of the backward pass
    line: str
    share: float  # of the row's time


class Contexts:
    def __init__(self, gpu_time: GpuTime) -> None:
        self._gpu_time, self._survey = gpu_time, gpu_time.coverage.survey
        self.has_operators = bool((self._survey.kinds == ActivityKind.OPERATOR.value).any())
        # The short summary lays its table out twice.
        self.launcher_of = functools.cache(self._find_launcher)

    def grouped(self, by: Grouping) -> list[Context]:
        paths = self._ranges if by is Grouping.RANGE else self._operators
        portions: dict[_Path, list[Portion]] = defaultdict(list)
        for consumer in (each for each in self._gpu_time.ranked if each.kind != IDLE):
            sums: dict[_Path, tuple[int, int]] = defaultdict(lambda: (0, 0))
            for names, launches, ns in self._split(consumer, paths):
                path = None if names is None else _words(names, by)
                sums[path] = sums[path][0] + launches, sums[path][1] + ns
            for path, (launches, ns) in sums.items():
                portions[path].append(Portion(consumer.name, consumer.label, launches, ns))
        found = [
            Context(
                path,
                sum(each.total_ns for each in rows),
                sorted(rows, key=lambda each: -each.total_ns),
            )
            for path, rows in portions.items()
        ]
        return sorted(found, key=lambda each: -each.total_ns)

    def _find_launcher(self, consumer: Consumer) -> MainCaller | None:
        if not self.has_operators or consumer.kind == IDLE:
            return None
        sums: dict[tuple[str, str, str], int] = defaultdict(int)
        for names, _, ns in self._split(consumer, self._operators):
            if names:
                *_, within, operator = "", *_words(names, Grouping.OPERATOR)
                *_, line = "", *_words(names, Grouping.LINE)
                sums[operator, within, line] += ns
        most = max(sums, key=sums.__getitem__, default=None)
        return most and MainCaller(*most, sums[most] / max(consumer.total_ns, 1))

    @functools.cached_property
    def _ranges(self) -> HostPaths:
        return HostPaths(self._survey, ActivityKind.HOST_RANGE, ActivityKind.NVTX_RANGE)

    @functools.cached_property
    def _operators(self) -> HostPaths:
        return HostPaths(self._survey, ActivityKind.OPERATOR)

    def _split(
        self, consumer: Consumer, paths: HostPaths
    ) -> Iterator[tuple[tuple[Name, ...] | None, int, int]]:
        """Give each path of its work, with the launches and their time."""
        work = self._gpu_time.work_of(consumer)
        numbers = paths.of_work(work["activity"])
        for rows in alike(numbers):
            number = int(numbers[rows[0]])
            ns = int(np.sum(work["end_ns"][rows] - work["start_ns"][rows]))
            yield None if number == MISSING else paths.names[number], len(rows), ns


def _words(names: tuple[Name, ...], by: Grouping) -> tuple[str, ...]:
    if by is Grouping.LINE:
        return tuple(dict.fromkeys(name_line(each.file, each.line) for each in names if each.line))
    return tuple(each.text for each in names)
