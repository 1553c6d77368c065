"""All that is worked out from a recording, with slow blocks, tails and overlaps."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kerntrace.analysis.blame import Blame, costly_barriers, find_blame
from kerntrace.analysis.contexts import Contexts
from kerntrace.analysis.figures import Figures, KernelFigures
from kerntrace.analysis.gpu_time import GpuTime
from kerntrace.analysis.meetings import read_last_launch
from kerntrace.analysis.overlaps import Overlap, measure_overlaps
from kerntrace.analysis.pipelines import Pipeline, has_sides, judge_pipeline
from kerntrace.analysis.warp_groups import WarpGroup, group_warps, may_have_roles
from kerntrace.common.arrays import distinct, order_by, pick
from kerntrace.decode import tally
from kerntrace.decode.blocks import SLOWEST_BLOCKS, block_axes
from kerntrace.decode.survey import Survey

_MOST_DECODED = 50  # kernels that have a launch decoded again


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
    blocks: int | None  # of each launch, if all have as many
    is_partial: bool  # for want of whole launches, this is only about the recorded warps


@dataclass(frozen=True)
class Details:
    median_block_ns: int | None
    slowest_blocks: list[BlockTime]
    tail: Tail
    overlaps: list[Overlap]


@dataclass(frozen=True)
class Teamwork:
    """How the warps of a block work together, in one launch."""

    blame: list[Blame]
    inferred_roles: list[WarpGroup]
    pipeline: Pipeline | None = None


class Analysis:
    def __init__(self, survey: Survey, overlaps: Sequence[tuple[str, str]] = ()) -> None:
        self.survey, self.figures = survey, Figures(survey)
        self._overlaps = measure_overlaps(survey, overlaps)
        self._block_cells = pick(survey.scan.cells, survey.scan.cells["site"] == tally.BLOCKS)
        self._teamwork: dict[int, Teamwork] = {}

    @functools.cached_property
    def gpu_time(self) -> GpuTime:
        return GpuTime(self.figures.coverage)

    @functools.cached_property
    def contexts(self) -> Contexts:
        return Contexts(self.gpu_time)

    @functools.cached_property
    def ranked(self) -> list[int]:
        """The ids of the kernels that left warps, by their GPU time."""
        return [build for each in self.gpu_time.ranked for build in each.builds]

    def teamwork(self, kernel: KernelFigures) -> Teamwork | None:
        """It is None for a kernel that is too far down to be looked at."""
        if kernel.id not in self._teamwork and kernel.id in self.ranked[:_MOST_DECODED]:
            catalog, found = self.survey.catalog, Teamwork([], [])
            is_pipeline = has_sides(catalog, kernel)
            if costly_barriers(kernel) or may_have_roles(kernel) or is_pipeline:
                launch = read_last_launch(self.figures.coverage, kernel.id)
                groups = group_warps(catalog, launch) if may_have_roles(kernel) else []
                pipeline = judge_pipeline(catalog, launch) if is_pipeline else None
                found = Teamwork(find_blame(catalog, kernel, launch), groups, pipeline)
            self._teamwork[kernel.id] = found
        return self._teamwork.get(kernel.id)

    def has_hung(self, kernel: KernelFigures) -> bool:
        launches = self.survey.launches
        return bool(launches["is_live"][launches["kernel"] == kernel.id].any())

    def details(self, kernel: KernelFigures) -> Details:
        """Only blocks whose recorded warps are all whole are timed."""
        cells = pick(self._block_cells, self._block_cells["kernel"] == kernel.id)
        median = tally.quantiles(cells, 50)[0] if len(cells) else None
        return Details(
            median,
            self._slowest(kernel.id),
            self._tail(kernel.id),
            self._overlaps.get(kernel.id, []),
        )

    def _slowest(self, kernel: int) -> list[BlockTime]:
        blocks = pick(self.survey.slowest_blocks, self.survey.slowest_blocks["kernel"] == kernel)
        blocks = pick(blocks, order_by(-blocks["duration_ns"], blocks["launch"])[:SLOWEST_BLOCKS])
        columns = (
            blocks["launch"],
            *block_axes(blocks["block"]),
            blocks["sm"],
            blocks["duration_ns"],
        )
        return [
            BlockTime(launch, (x, y, z), sm, ns)
            for launch, x, y, z, sm, ns in np.transpose(columns).tolist()
        ]

    def _tail(self, kernel: int) -> Tail:
        is_own = self.survey.launches["kernel"] == kernel
        is_whole = self.figures.coverage.whole_launches(kernel)
        launches = pick(self.survey.launches, is_whole if is_whole.any() else is_own)
        sm_ns = int(((launches["end_ns"] - launches["start_ns"]) * launches["sms"]).sum())
        return Tail(
            mean_ns=float(launches["tail_ns"].mean()),
            idle_share=int(launches["idle_ns"].sum()) / max(sm_ns, 1),
            sms=int(launches["sms"].max()),
            device_sms=int(self.survey.of_source(launches, "sms").max()),
            blocks=int(blocks[0]) if len(blocks := distinct(launches["blocks"])) == 1 else None,
            is_partial=not is_whole.any(),
        )
