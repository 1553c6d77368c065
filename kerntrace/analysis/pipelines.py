"""Whether a pipeline's consumers starve or its producer is held back, in one launch."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from kerntrace.analysis.figures import KernelFigures
from kerntrace.analysis.meetings import Meetings
from kerntrace.common.arrays import Array, distinct, pick
from kerntrace.common.spans import as_spans, format_spans
from kerntrace.decode.catalog import Catalog
from kerntrace.decode.places import full_place_of
from kerntrace.recording.sites import PipelineSide

_LEAST_SHARE = 0.2  # of a side's own time
_LEAST_MEAN_NS = 64  # a wait that is over at once still shows the probes' own time
_MOSTLY = 0.5


@dataclass(frozen=True)
class SideWait:
    """All that one side of a pipeline waits at its mbarriers."""

    side: PipelineSide
    place: str  # where it waits most
    warps: list[int]  # their indices in a block
    share: float  # of their time
    largest_share: float  # of any one index's
    mean_ns: float

    @property
    def is_long(self) -> bool:
        return self.share >= _LEAST_SHARE and self.mean_ns >= _LEAST_MEAN_NS

    def __str__(self) -> str:
        who, whose = ("warps {} wait", "their") if len(self.warps) > 1 else ("warp {} waits", "its")
        who = who.format(format_spans(as_spans(self.warps)))
        share = f"{self.share:.0%} of {whose} time"
        return f"{who} for {self.side.awaits} for {share}, most at {self.place}"


@dataclass(frozen=True)
class Pipeline:
    starves: bool  # or else the producer is held back
    consumer: SideWait | None
    producer: SideWait | None

    @property
    def evidence(self) -> str:
        consumer, producer = self.consumer, self.producer
        if not (self.starves and consumer):
            rest = f". The consumer does not starve: {consumer}" if consumer else ""
            return f"The producer is held back: {producer}{rest}"
        text = f"The consumer starves: {consumer}"
        if not producer or set(producer.warps) & set(consumer.warps):
            return text
        if producer.share < _MOSTLY:
            return f"{text}. The producer does not keep up: {producer}"
        return (
            f"{text}. The producer has no stage left to fill, so there are too few or memory is "
            f"the limit: {producer}"
        )


def has_sides(catalog: Catalog, kernel: KernelFigures) -> bool:
    sites = catalog.sites_of(np.array([kernel.id])).tolist()
    return any(row.kind == "mbarrier" for row in kernel.waits) and any(
        catalog.sites[each].side for each in sites
    )


def judge_pipeline(catalog: Catalog, launch: Meetings) -> Pipeline | None:
    """Only whole warps count. It gives nothing if neither side waits for long."""
    is_whole = launch.warps["is_sound"] & launch.warps["has_exit"]
    usable = np.flatnonzero(is_whole[launch.whose] & launch.slices["is_measured"])
    sites = launch.slices["site"][usable]

    def measure(side: PipelineSide) -> SideWait | None:
        own = [each for each in distinct(sites).tolist() if catalog.sites[each].side is side]
        return _measure(catalog, launch, side, usable[np.isin(sites, own)]) if own else None

    consumer, producer = measure(PipelineSide.CONSUMER), measure(PipelineSide.PRODUCER)
    starves = bool(consumer and consumer.is_long)
    return (
        Pipeline(starves, consumer, producer)
        if starves or (producer and producer.is_long)
        else None
    )


def _measure(catalog: Catalog, launch: Meetings, side: PipelineSide, rows: Array) -> SideWait:
    slices, whose = pick(launch.slices, rows), launch.whose[rows]
    ns, warps = slices["end_ns"] - slices["start_ns"], pick(launch.warps, distinct(whose))
    lives = np.bincount(warps["warp"], warps["end_ns"] - warps["start_ns"])
    waits = np.bincount(launch.warps["warp"][whose], ns)
    names = catalog.name_id[slices["site"]]
    site = catalog.sites[slices["site"][(names == np.bincount(names, ns + 1).argmax()).argmax()]]
    # The parts of a split warp can each wait at once.
    return SideWait(
        side=side,
        place=full_place_of(site),
        warps=distinct(warps["warp"]).tolist(),
        share=min(float(waits.sum() / max(lives.sum(), 1)), 1.0),
        largest_share=min(float((waits / np.maximum(lives, 1)).max()), 1.0),
        mean_ns=float(ns.mean()),
    )
