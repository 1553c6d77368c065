"""How much two ranges overlap on an SM."""

from __future__ import annotations

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from kerntrace.common.arrays import Array, distinct, merge_spans, pick
from kerntrace.decode.catalog import Action, Catalog, Status
from kerntrace.decode.launches import NEVER
from kerntrace.decode.replay import AS_THEY_END, EVERYTHING, Excerpt, Pairer, replay_by_launch
from kerntrace.decode.survey import Survey
from kerntrace.errors import KerntraceError
from kerntrace.recording.format import MAX_SMS


@dataclass(frozen=True)
class Overlap:
    """Time on an SM, summed over SMs, in which any warp was in the first, the second, and both."""

    first: str
    second: str
    first_ns: int
    second_ns: int
    both_ns: int


def measure_overlaps(survey: Survey, names: Sequence[tuple[str, str]]) -> dict[int, list[Overlap]]:
    """By kernel. Spans are merged as they come, and added up once no launch can touch them."""
    if not names:
        return {}
    catalog, pairer = survey.catalog, Pairer(survey)
    ids = [tuple(_name_id(catalog, name) for name in pair) for pair in names]
    unions = {
        each: _Union() for first, second in ids for each in ((first,), (second,), (first, second))
    }
    is_wanted = np.isin(catalog.name_id, ids)

    def narrow(excerpt: Excerpt) -> Excerpt:
        return dataclasses.replace(
            excerpt, markers=pick(excerpt.markers, is_wanted[excerpt.markers["site"]])
        )

    for excerpts, is_due in replay_by_launch(survey, EVERYTHING, AS_THEY_END, narrow):
        found = list(_spans(catalog, excerpts, pairer, is_due))
        name, *spans = map(np.concatenate, zip(*found, strict=True))
        settled_ns = int(survey.launches["start_ns"][is_due].min(initial=NEVER))
        for chosen, union in unions.items():
            is_chosen = np.isin(name, chosen)
            union.add([column[is_chosen] for column in spans], settled_ns)

    overlaps = defaultdict(list)
    for pair, (first, second) in zip(names, ids, strict=True):
        for kernel, either_ns in unions[first, second].ns.items():
            first_ns, second_ns = unions[first,].ns[kernel], unions[second,].ns[kernel]
            if either_ns:
                overlaps[kernel].append(
                    Overlap(*pair, first_ns, second_ns, first_ns + second_ns - either_ns)
                )
    return overlaps


class _Union:
    """The time that spans cover on each SM, by kernel."""

    def __init__(self) -> None:
        self.ns: Counter[int] = Counter()
        self._held = [np.zeros(0, np.int64)] * 3

    def add(self, spans: list[Array], settled_ns: int) -> None:
        where, *times = map(np.append, self._held, spans)
        merged, start, end = merge_spans(where, *times)
        place = np.empty(len(start), np.int64)
        place[merged] = where
        is_settled = end < settled_ns
        self._held = [column[~is_settled] for column in (place, start, end)]
        kernels, ns = place[is_settled] // MAX_SMS, (end - start)[is_settled]
        for kernel in distinct(kernels).tolist():
            self.ns[kernel] += int(ns[kernels == kernel].sum())


def _spans(
    catalog: Catalog, excerpts: list[Excerpt], pairer: Pairer, is_due: Array
) -> Iterator[tuple[Array, ...]]:
    """Give measured ranges' names, kernels and SMs, starts and ends."""
    for each in excerpts:
        rows = pick(
            each.markers,
            (each.markers["action"] < Action.MARK) & (each.markers["status"] <= Status.SPLIT),
        )
        yield (
            catalog.name_id[rows["site"]],
            _where(each.warps)[rows["warp"]],
            rows["start_ns"],
            rows["end_ns"],
        )
    for paired in pairer.add(excerpts, is_due):
        pairs = paired.pairs
        is_whole = pairs.status[pairs.async_rows] == Status.COMPLETE
        rows = pick(pairs.markers, pairs.async_rows[is_whole])
        yield (
            rows["name"],
            _where(paired.warps)[rows["warp"]],
            rows["ns"],
            pairs.async_end_ns[is_whole],
        )


def _where(warps: Array) -> Array:
    places: Array = warps["kernel"].astype(np.int64) * MAX_SMS + warps["sm"]
    return places


def _name_id(catalog: Catalog, name: str) -> int:
    if not name or name not in catalog.names:
        known = ", ".join(map(repr, sorted(filter(None, catalog.names))[:20])) or "none"
        raise KerntraceError(f"no range is called {name!r}; the recording's names are {known}")
    return catalog.names.index(name)
