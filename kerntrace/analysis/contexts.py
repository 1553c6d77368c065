"""GPU time by the host ranges that were open where its work was queued."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from kerntrace.analysis.gpu_time import IDLE, GpuTime
from kerntrace.common.arrays import Array, alike, pick
from kerntrace.decode.survey import Survey
from kerntrace.recording.format import PAUSED_RANGE, ActivityKind, OwnWork, range_name_id

_UNKNOWN = -1
_OWN = [range_name_id(PAUSED_RANGE), *(each.name_id for each in OwnWork)]
_DEEPEST = 32  # ranges in a path, so that recursion cannot make it endless


@dataclass(frozen=True)
class Portion:
    """One row of the GPU's time, as far as it belongs to a context."""

    name: str
    label: str
    launches: int
    total_ns: int


@dataclass(frozen=True)
class Context:
    ranges: tuple[str, ...] | None  # the outermost first, or None if the launch's call is missing
    total_ns: int
    rows: list[Portion]


def by_range(survey: Survey, gpu_time: GpuTime) -> list[Context]:
    paths, path_of = _find_paths(survey)
    portions: dict[int, list[Portion]] = defaultdict(list)
    for consumer in (each for each in gpu_time.ranked if each.kind != IDLE):
        work = gpu_time.work_of(consumer)
        path = path_of[np.append(survey.causes, -1)[work["activity"]]]
        for rows in alike(path):
            ns = int((work["end_ns"] - work["start_ns"])[rows].sum())
            portions[int(path[rows[0]])].append(
                Portion(consumer.name, consumer.label, len(rows), ns)
            )
    found = [
        Context(
            None if path == _UNKNOWN else paths[path],
            sum(each.total_ns for each in rows),
            sorted(rows, key=lambda each: -each.total_ns),
        )
        for path, rows in portions.items()
    ]
    return sorted(found, key=lambda each: -each.total_ns)


def _find_paths(survey: Survey) -> tuple[list[tuple[str, ...]], Array]:
    """Number the paths, and give each call's. A last row stands for calls that are missing."""
    activity = survey.activity
    numbers: dict[tuple[str, ...], int] = {}
    is_range = (activity["kind"] == ActivityKind.HOST_RANGE) & ~np.isin(activity["name"], _OWN)
    rows = np.flatnonzero(is_range | (activity["kind"] == ActivityKind.CALL))
    path_of = np.full(len(activity) + 1, _UNKNOWN)
    for thread in alike(activity["pid"][rows], activity["track"][rows]):
        own = rows[thread]
        names, which = survey.activity_names(pick(activity, own))
        columns = own, is_range[own], activity["start_ns"][own], activity["end_ns"][own], which
        opened: list[tuple[int, str]] = []
        for row, opens, start, end, name in zip(*(each.tolist() for each in columns), strict=True):
            opened = [each for each in opened if each[0] >= start]
            if not opens:
                path = tuple(text for _, text in opened)
                path_of[row] = numbers.setdefault(path, len(numbers))
            elif len(opened) < _DEEPEST:
                opened.append((end, names[name].text))
    return list(numbers), path_of
