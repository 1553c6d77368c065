"""What `kerntrace summary` adds to the figures: slow blocks, tails and overlaps."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kerntrace.analysis.figures import Durations, Figures, KernelFigures, durations_of
from kerntrace.common.arrays import Array, changes, merge_spans, order_by
from kerntrace.decode.batches import (
    Progress,
    decode_batch,
    in_parallel,
    quietly,
    split_into_batches,
)
from kerntrace.decode.catalog import Catalog
from kerntrace.decode.pairing import Status
from kerntrace.decode.parts import Markers, Outline
from kerntrace.decode.survey import Survey, distinct_sm
from kerntrace.errors import KerntraceError
from kerntrace.recording.contents import Recording

_SLOWEST_BLOCKS = 3
_SPAN = np.dtype([("warp", "i8"), ("name", "i4"), ("start_ns", "i8"), ("end_ns", "i8")])


@dataclass(frozen=True)
class BlockTime:
    launch: int
    block: tuple[int, int, int]
    sm: int
    duration_ns: int


@dataclass(frozen=True)
class Tail:
    """The end of a launch, from the moment that the first of its SMs has no more to do."""

    mean_ns: float
    idle_share: float  # of those SMs' time during the launches
    sms: int  # the most that a launch ran on
    device_sms: int
    is_partial: bool  # no launch is whole, so this is only about the warps that were recorded


@dataclass(frozen=True)
class Overlap:
    """Time on an SM, summed over SMs, in which any warp was in the first, the second, and both."""

    first: str
    second: str
    first_ns: int
    second_ns: int
    both_ns: int


@dataclass(frozen=True)
class Details:
    median_block_ns: int | None
    slowest_blocks: list[BlockTime]
    tail: Tail
    overlaps: list[Overlap]


class Analysis:
    def __init__(
        self,
        recording: Recording,
        overlaps: Sequence[tuple[str, str]] = (),
        progress: Progress = quietly,
    ) -> None:
        catalog, self._overlaps = Catalog(recording.modules), overlaps
        wanted = [_name_id(catalog, name) for pair in overlaps for name in pair]

        def measure(pieces: Array) -> tuple[Outline, Durations, Markers]:
            part = decode_batch(recording, catalog, pieces)
            ranges = part.markers.select(slice(part.range_count))
            is_wanted = np.isin(catalog.name_id[ranges.site], wanted) & (
                ranges.status <= Status.SPLIT
            )
            return (
                part.outline,
                durations_of(part, catalog, with_self=True),
                ranges.select(is_wanted),
            )

        batches = split_into_batches(recording.pieces)
        parts = list(progress(in_parallel(measure, batches), len(batches), "Decoding"))
        self.survey = Survey(recording, catalog, [part[0] for part in parts])
        self.figures = Figures(self.survey, [part[1] for part in parts])
        self._chosen = [(outline.source, markers) for outline, _, markers in parts]

    def details(self, kernel: KernelFigures) -> Details:
        survey = self.survey
        own = np.flatnonzero(survey.warps["kernel"] == kernel.id)
        overlaps = [self._overlap(kernel.id, *pair) for pair in self._overlaps]
        return Details(
            *self._blocks(own),
            self._tail(own),
            [each for each in overlaps if each.first_ns or each.second_ns],
        )

    def _blocks(self, own: Array) -> tuple[int | None, list[BlockTime]]:
        """Time the blocks whose recorded warps are all whole."""
        survey, warps = self.survey, self.survey.warps[own]
        columns = survey.launch_of_warp[own], warps["block_x"], warps["block_y"], warps["block_z"]
        order = order_by(*columns)
        starts, warps = np.flatnonzero(changes(*(each[order] for each in columns))), warps[order]
        ns = np.maximum.reduceat(warps["end_ns"], starts) - np.minimum.reduceat(
            warps["start_ns"], starts
        )
        whole = np.flatnonzero(
            np.logical_and.reduceat(warps["has_start"] & warps["has_exit"], starts)
        )
        slowest = []
        for index in whole[np.argsort(-ns[whole], kind="stable")[:_SLOWEST_BLOCKS]]:
            row = order[starts[index]]
            launch, x, y, z = (int(each[row]) for each in columns)
            slowest.append(
                BlockTime(launch, (x, y, z), int(survey.sm_of_warp[own[row]]), int(ns[index]))
            )
        median = int(np.percentile(ns[whole], 50, method="inverted_cdf")) if len(whole) else None
        return median, slowest

    def _tail(self, own: Array) -> Tail:
        survey = self.survey
        in_whole = own[self.figures.coverage.is_whole[survey.launch_of_warp[own]]]
        own = in_whole if len(in_whole) else own
        launch, sm = survey.launch_of_warp[own], survey.sm_of_warp[own]
        order = order_by(launch, sm)
        starts = np.flatnonzero(changes(launch[order], sm[order]))
        launches = survey.launches[launch[order][starts]]  # a row for each SM of each launch
        idle = launches["end_ns"] - np.maximum.reduceat(survey.warps["end_ns"][own][order], starts)
        firsts = np.flatnonzero(changes(launch[order][starts]))
        return Tail(
            mean_ns=float(np.maximum.reduceat(idle, firsts).mean()),
            idle_share=int(idle.sum())
            / max(int((launches["end_ns"] - launches["start_ns"]).sum()), 1),
            sms=int(np.diff(firsts, append=len(starts)).max()),
            device_sms=int(survey.of_source(launches, "sms").max()),
            is_partial=not len(in_whole),
        )

    def _overlap(self, kernel: int, first: str, second: str) -> Overlap:
        spans = self._spans[self.survey.warps["kernel"][self._spans["warp"]] == kernel]
        ids = [_name_id(self.survey.catalog, name) for name in (first, second)]
        chosen = (spans[np.isin(spans["name"], each)] for each in (ids[0], ids[1], ids))
        first_ns, second_ns, either_ns = (self._time_on_sms(each["warp"], each) for each in chosen)
        return Overlap(first, second, first_ns, second_ns, first_ns + second_ns - either_ns)

    def _time_on_sms(self, warp: Array, spans: Array) -> int:
        if not len(spans):
            return 0
        sm = distinct_sm(self.survey.warps["source"][warp], self.survey.sm_of_warp[warp])
        _, start, end = merge_spans(sm, spans["start_ns"], spans["end_ns"])
        return int((end - start).sum())

    @functools.cached_property
    def _spans(self) -> Array:
        survey, pairs = self.survey, self.survey.pairs
        is_whole = pairs.status[pairs.async_rows] == Status.COMPLETE
        begins = pairs.markers[pairs.async_rows[is_whole]]
        columns = [(begins["warp"], begins["name"], begins["ns"], pairs.async_end_ns[is_whole])]
        for (source, markers), first_warp in zip(self._chosen, survey.first_warps, strict=True):
            markers = survey.in_trace_time(markers, source, first_warp)
            name = survey.catalog.name_id[markers.site]
            columns.append((markers.warp + first_warp, name, markers.start_ns, markers.end_ns))
        spans: Array = np.rec.fromarrays(
            list(map(np.concatenate, zip(*columns, strict=True))), _SPAN
        )
        return spans


def _name_id(catalog: Catalog, name: str) -> int:
    if not name or name not in catalog.names:
        known = ", ".join(map(repr, sorted(filter(None, catalog.names))[:20])) or "none"
        raise KerntraceError(f"no range is called {name!r}; the recording's names are {known}")
    return catalog.names.index(name)
