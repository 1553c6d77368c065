"""One block's warps, as the numbers from which the page draws them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from kerntrace.analysis.block_losses import losses_of
from kerntrace.analysis.coverage import Coverage
from kerntrace.analysis.one_launch import AXES, read_block, spread_of
from kerntrace.common.arrays import Array, join, pick
from kerntrace.common.units import counted, with_role
from kerntrace.decode.catalog import Action, Status
from kerntrace.decode.replay import Excerpt
from kerntrace.decode.survey import Survey
from kerntrace.reports.post_mortem import name_block

MOST_BARS = 4000
_BAR = np.dtype([(name, "i8") for name in ("row", "style", "start_ns", "end_ns", "is_guessed")])
_LIFETIME, _LOSS = 0, 1  # the first two styles


@dataclass(frozen=True)
class BarStyle:
    name: str
    kind: str  # warp, loss, range or wait
    file: str = ""
    line: int = 0


@dataclass(frozen=True)
class Picture:
    """Times count from the start of the launch."""

    launch: int
    sm: int
    title: str
    start_ns: int
    end_ns: int
    warps: list[str]
    styles: list[BarStyle]
    bars: list[list[int]]  # the fields of _BAR, in the order in which to draw them
    notes: list[str]


def picture_of(coverage: Coverage, kernel: int) -> Picture | None:
    """Show the slowest block of the last launch, or of one that did not finish.

    There is none if that part of the recording is damaged.
    """
    survey = coverage.survey
    own = np.flatnonzero(survey.launches["kernel"] == kernel)
    live = own[survey.launches["is_live"][own]]
    launch = int((live if len(live) else own)[-1])
    blocks = spread_of(survey, launch).blocks
    if not len(blocks):
        return None
    block = blocks[(blocks["end_ns"] - blocks["start_ns"]).argmax()]
    excerpt = read_block(survey, launch, block)
    if not len(warps := excerpt.warps):
        return None

    slices, styles = _slices(survey, excerpt.markers)
    notes = ["Not all of this launch was recorded."] if coverage.is_partial[launch] else []
    if instants := int(np.count_nonzero(excerpt.markers["action"] >= Action.MARK)):
        notes.append(f"Left out: {counted(instants, 'instant')}, such as marks and async ranges.")
    bars = join(_BAR, [slices, _losses(survey, excerpt)])
    span = int(warps["start_ns"].min()), int(warps["end_ns"].max())
    if len(bars) > MOST_BARS:
        count, which = len(bars), "end" if len(live) else "start"
        bars, span = _crop(bars, span, keeps_end=bool(len(live)))
        notes.append(f"Only the block's {which} is drawn: {len(bars):,} of {count:,} slices.")
    lifetimes = _as_bars(np.arange(len(warps)), _LIFETIME, warps)
    bars = join(_BAR, [lifetimes, bars])
    origin_ns = int(survey.launches["start_ns"][launch])
    for name in ("start_ns", "end_ns"):
        bars[name] -= origin_ns

    name, sm = name_block(tuple(int(block[axis]) for axis in AXES)), int(block["sm"])
    ending = ", which did not finish" if len(live) else ""
    return Picture(
        launch=launch,
        sm=sm,
        title=f"Block {name} on SM {sm}, the slowest of launch {launch}{ending}",
        start_ns=span[0] - origin_ns,
        end_ns=span[1] - origin_ns,
        warps=[
            with_role(f"warp {number}", survey.catalog.names[role])
            for number, role in warps[["warp", "role"]].tolist()
        ],
        styles=styles,
        bars=list(map(list, bars.tolist())),
        notes=notes,
    )


def _as_bars(row: Array | int, style: Array | int, spans: Array) -> Array:
    bars = np.zeros(len(spans), _BAR)
    bars["row"], bars["style"] = row, style
    bars["start_ns"], bars["end_ns"] = spans["start_ns"], spans["end_ns"]
    return bars


def _slices(survey: Survey, markers: Array) -> tuple[Array, list[BarStyle]]:
    """Waits go over ranges, and short ranges over the long ones that they lie in."""
    catalog = survey.catalog
    markers = pick(markers, np.isin(markers["action"], [Action.WAIT, Action.BEGIN, Action.END]))
    order = np.lexsort([markers["start_ns"] - markers["end_ns"], markers["action"] == Action.WAIT])
    markers = pick(markers, order)
    styles = [BarStyle("warp", "warp"), BarStyle("lost records", "loss")]
    numbers, which = np.unique(markers["site"], return_inverse=True)
    bars = _as_bars(markers["warp"], len(styles) + which, markers)
    bars["is_guessed"] = markers["status"] > Status.SPLIT
    for number in numbers.tolist():
        kind = "wait" if catalog.action[number] == Action.WAIT else "range"
        site, name = catalog.sites[number], catalog.names[catalog.name_id[number]]
        styles.append(BarStyle(name, kind, site.file, site.line))
    return bars, styles


def _losses(survey: Survey, block: Excerpt) -> Array:
    return join(
        _BAR,
        (
            _as_bars(row, _LOSS, losses_of(survey, block, warp))
            for row, warp in enumerate(block.warps)
        ),
    )


def _crop(bars: Array, span: tuple[int, int], *, keeps_end: bool) -> tuple[Array, tuple[int, int]]:
    """Narrow the span of time to one with few enough bars, and keep all that reach into it."""
    if keeps_end:
        edge = int(np.sort(bars["end_ns"])[-MOST_BARS - 1])
        return pick(bars, bars["end_ns"] > edge), (edge, span[1])
    edge = int(np.sort(bars["start_ns"])[MOST_BARS])
    return pick(bars, bars["start_ns"] < edge), (span[0], edge)
