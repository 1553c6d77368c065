"""Draws one launch: one block's warps as a timeline, and all SMs as an overview."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from kerntrace.analysis.block_losses import losses_of
from kerntrace.analysis.coverage import Coverage
from kerntrace.analysis.one_launch import AXES, read_block, spread_of
from kerntrace.analysis.unfinished import Block
from kerntrace.common.arrays import Array, pick
from kerntrace.common.files import replace_atomically
from kerntrace.common.units import counted, escaped, format_time, shortened, with_role
from kerntrace.decode.catalog import Action, Catalog, Status
from kerntrace.decode.replay import Excerpt
from kerntrace.decode.survey import Survey
from kerntrace.errors import KerntraceError
from kerntrace.reports.post_mortem import name_block

# Ranges are cool and waits are warm. All differ in lightness too.
_RANGE_COLOURS = ("#4477aa", "#44aa99", "#88ccee", "#332288", "#117733", "#999933", "#9977cc")
_WAIT_COLOURS = ("#cc3311", "#ee7733", "#ddaa33", "#882255", "#ee99aa")
_LIFETIME, _OTHER = "#e4e4e4", "#888888"
_MOST_VECTOR_BARS = 5000
_ROW, _WAIT_ROW = 0.86, 0.45  # the heights of bars
Placer = Callable[[Array], Array]  # from nanoseconds to places on an axis


def plot(coverage: Coverage, path: Path, launch: int | None, block: Block | None) -> str:
    """Return what was drawn."""
    try:
        import matplotlib
        from matplotlib.figure import Figure
    except ImportError:
        raise KerntraceError(
            "plots need matplotlib; install kerntrace with the extra plot"
        ) from None
    survey = coverage.survey
    launch = _choose_launch(survey, launch)
    spread = spread_of(survey, launch)
    chosen, which = _choose_block(spread.blocks, block)
    excerpt = read_block(survey, launch, chosen)
    row = survey.launches[launch]
    kernel = escaped(shortened(survey.catalog.kernels[row["kernel"]].name))
    length = row["end_ns"] - row["start_ns"]
    is_partial = coverage.is_partial[launch]
    style = {
        "text.parse_math": False,
        "font.size": 9,
        "svg.fonttype": "none",
        "svg.hashsalt": "kerntrace",
    }
    with matplotlib.rc_context(style):
        heights = [max(0.24 * len(excerpt.warps), 1.6), 2.4]
        figure = Figure(figsize=(10, sum(heights) + 1.6), layout="constrained")
        upper, lower = figure.subfigures(2, 1, height_ratios=[each + 0.7 for each in heights])
        bound = "at least " if is_partial else ""
        title = f"{kernel}, launch {launch}: {bound}{format_time(length)}"
        figure.suptitle(title, fontweight="bold", fontsize=11)
        _draw_block(upper.subplots(), survey, excerpt, int(row["start_ns"]), which)
        _draw_sms(lower.subplots(), survey, spread.resident, chosen, row)
        with replace_atomically(path) as file:
            figure.savefig(file, format=path.suffix[1:], dpi=140)
    return f"launch {launch} ({kernel}), {which}"


def _choose_launch(survey: Survey, asked: int | None) -> int:
    """The last launch of the kernel with the most warp time."""
    launches = survey.launches
    if not len(launches):
        raise KerntraceError("the recording has no traced launch to draw")
    if asked is None:
        kernel = np.bincount(launches["kernel"], launches["warp_ns"] + launches["warps"]).argmax()
        return int(np.flatnonzero(launches["kernel"] == kernel)[-1])
    if asked >= len(launches):
        raise KerntraceError(f"the recording has launches 0 to {len(launches) - 1}; choose one")
    return asked


def _choose_block(blocks: Array, asked: Block | None) -> tuple[Array, str]:
    if not len(blocks):
        raise KerntraceError("that part of the recording is damaged; choose another launch")
    places = np.column_stack([blocks[name].astype(np.int64) for name in AXES])
    slowest = [(blocks["end_ns"] - blocks["start_ns"]).argmax()]
    found = np.flatnonzero((places == asked).all(1)) if asked else slowest
    if not len(found):
        first, last = (name_block(tuple(places[at].tolist())) for at in (0, -1))
        raise KerntraceError(
            f"the launch has no such block; those recorded run from {first} to {last}"
        )
    name = f"block {name_block(tuple(places[found[0]].tolist()))}"
    return blocks[found[0]], name if asked else f"{name}, the slowest"


def _unit(ns: int) -> tuple[float, str]:
    return next(
        (scale, name)
        for scale, name in ((1e9, "s"), (1e6, "ms"), (1e3, "µs"), (1, "ns"))
        if ns >= 2 * scale or scale == 1
    )


def _bars(axes: Any, bars: Array, height: float, **style: Any) -> None:
    from matplotlib.collections import PolyCollection

    start, end, row = bars
    corners = [
        (start, row - height / 2),
        (start, row + height / 2),
        (end, row + height / 2),
        (end, row - height / 2),
    ]
    shapes = np.transpose(np.array(corners, float), (2, 0, 1))
    axes.add_collection(
        PolyCollection(shapes, rasterized=len(row) > _MOST_VECTOR_BARS, **{"linewidth": 0, **style})
    )


def _draw_slices(
    axes: Any, catalog: Catalog, markers: Array, place: Placer, *, are_waits: bool
) -> None:
    colours, height = (_WAIT_COLOURS, _WAIT_ROW) if are_waits else (_RANGE_COLOURS, _ROW)
    actions = [Action.WAIT] if are_waits else [Action.BEGIN, Action.END]
    markers = pick(markers, np.isin(markers["action"], actions))
    ns = markers["end_ns"] - markers["start_ns"]
    bars = np.array([place(markers["start_ns"]), place(markers["end_ns"]), markers["warp"]])
    ids, name = np.unique(catalog.name_id[markers["site"]], return_inverse=True)
    names = [catalog.names[each] for each in ids]
    for rank, number in enumerate(np.argsort(-np.bincount(name, ns, len(names)))):
        colour, label = _OTHER, "others"
        if rank < len(colours):
            colour, label = colours[rank], escaped(shortened(names[number], 44))
        # What is shorter on average is more likely to lie inside the rest, and goes on top.
        order = 2 + are_waits - ns[name == number].mean() / (ns.max() + 1)
        _bars(axes, bars[:, name == number], height, color=colour, label=label, zorder=order)
    guessed = markers["status"] > Status.SPLIT
    if guessed.any():
        hatched = {"facecolor": "none", "edgecolor": "white", "hatch": "///", "zorder": 4}
        _bars(axes, bars[:, guessed], height, **hatched)
        axes.set_xlabel("hatched: no begin or no end was recorded")


def _draw_losses(axes: Any, survey: Survey, block: Excerpt, place: Placer) -> None:
    style = {"color": "black", "linewidth": 4, "clip_on": False, "zorder": 5}
    for row, warp in enumerate(block.warps):
        if len(gaps := losses_of(survey, block, warp)):
            start, end = place(gaps["start_ns"]), place(gaps["end_ns"])
            bars = np.array([start, end, np.full(len(gaps), row)])
            _bars(axes, bars, _ROW, label="lost records", **style)


def _draw_block(axes: Any, survey: Survey, block: Excerpt, origin_ns: int, which: str) -> None:
    warps = block.warps
    scale, unit = _unit(int(warps["end_ns"].max()) - origin_ns)

    def place(ns: Array) -> Array:
        return np.asarray((ns - origin_ns) / scale)

    start, end = place(warps["start_ns"]), place(warps["end_ns"])
    _bars(axes, np.array([start, end, np.arange(len(warps))]), _ROW, color=_LIFETIME, label="warp")
    _draw_slices(axes, survey.catalog, block.markers, place, are_waits=False)
    _draw_slices(axes, survey.catalog, block.markers, place, are_waits=True)
    _draw_losses(axes, survey, block, place)

    roles = (escaped(shortened(survey.catalog.names[role], 20)) for role in warps["role"])
    labels = [
        with_role(f"warp {number}", role) for number, role in zip(warps["warp"], roles, strict=True)
    ]
    axes.set_yticks(range(len(warps)), labels)
    axes.set(
        xlim=(start.min(), max(end.max(), start.min() + 1 / scale)), ylim=(len(warps) - 0.4, -0.6)
    )
    axes.set_xlabel("; ".join(filter(None, [f"{unit} since the launch began", axes.get_xlabel()])))
    axes.set_title(f"{which[0].upper()}{which[1:]}, on SM {warps['sm'][0]}", loc="left")
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(axis="y", length=0)
    legend = {
        each.get_label(): each
        for each in axes.collections
        if not each.get_label().startswith("_child")
    }
    axes.legend(
        legend.values(),
        [f" {each}" for each in legend],
        loc="upper left",
        bbox_to_anchor=(1, 1),
        frameon=False,
        handletextpad=0.3,
    )


def _draw_sms(axes: Any, survey: Survey, resident: Array, block: Array, launch: Any) -> None:
    from matplotlib.patches import Rectangle

    origin_ns = int(launch["start_ns"])
    length = max(int(launch["end_ns"]) - origin_ns, 1)
    (scale, unit), sms = _unit(length), len(resident)
    extent = 0, length / scale, sms - 0.5, -0.5
    image = axes.imshow(
        resident,
        cmap="Blues",
        aspect="auto",
        interpolation="nearest",
        extent=extent,
        vmin=0,
        vmax=max(1.25 * resident.max(), 1),
    )
    axes.figure.colorbar(image, ax=axes, label="resident warps", pad=0.01, fraction=0.04)
    start, end = (
        (block["start_ns"] - origin_ns) / scale,
        (block["end_ns"] - origin_ns) / scale,
    )
    corner = start, block["sm"] - 1.5
    axes.add_patch(
        Rectangle(corner, end - start, 3, fill=False, color=_WAIT_COLOURS[0], clip_on=False)
    )
    axes.set(xlabel=f"{unit} since the launch began", ylabel="SM")
    remarks = f"; {counted(survey.lost, 'record')} lost" if survey.lost else ""
    if survey.recording.config.cuts_launches:
        remarks += "; only some were recorded"
    axes.set_title(
        f"{counted(int(launch['blocks']), 'block')} on all SMs, with that one outlined{remarks}",
        loc="left",
    )
