"""Draws one launch: one block's warps as a timeline, and all SMs as an overview."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kerntrace.analysis import residency
from kerntrace.analysis.coverage import Coverage
from kerntrace.analysis.unfinished import Block
from kerntrace.common.arrays import Array, alike
from kerntrace.common.files import replace_atomically
from kerntrace.common.units import counted, escaped, format_time, shortened, with_role
from kerntrace.decode.survey import Survey
from kerntrace.decode.tables import Tables
from kerntrace.errors import KerntraceError
from kerntrace.reports.post_mortem import name_block
from kerntrace.ring_layout import LANES

# Ranges are cool and waits are warm. All differ in lightness too.
_RANGE_COLOURS = ("#4477aa", "#44aa99", "#88ccee", "#332288", "#117733", "#999933", "#9977cc")
_WAIT_COLOURS = ("#cc3311", "#ee7733", "#ddaa33", "#882255", "#ee99aa")
_LIFETIME, _OTHER = "#e4e4e4", "#888888"
_TIME_STEPS = 700
_MOST_VECTOR_BARS = 5000
_ROW, _WAIT_ROW = 0.86, 0.45  # the heights of bars
Placer = Callable[[Array], Array]  # from nanoseconds to places on an axis


def plot(tables: Tables, path: Path, launch: int | None, block: Block | None) -> str:
    """Return what was drawn."""
    try:
        import matplotlib
        from matplotlib.figure import Figure
    except ImportError:
        raise KerntraceError(
            "plots need matplotlib; install kerntrace with the extra plot"
        ) from None
    launch = _choose_launch(tables, launch)
    own = np.flatnonzero(tables.survey.launch_of_warp == launch)
    chosen, which = _choose_block(tables.survey.warps[own], block)
    row = tables.survey.launches[launch]
    kernel = escaped(shortened(tables.survey.catalog.kernels[row["kernel"]].name))
    length = row["end_ns"] - row["start_ns"]
    is_partial = Coverage(tables.survey).is_partial[launch]
    style = {
        "text.parse_math": False,
        "font.size": 9,
        "svg.fonttype": "none",
        "svg.hashsalt": "kerntrace",
    }
    with matplotlib.rc_context(style):
        heights = [max(0.24 * len(chosen), 1.6), 2.4]
        figure = Figure(figsize=(10, sum(heights) + 1.6), layout="constrained")
        upper, lower = figure.subfigures(2, 1, height_ratios=[each + 0.7 for each in heights])
        bound = "at least " if is_partial else ""
        title = f"{kernel}, launch {launch}: {bound}{format_time(length)}"
        figure.suptitle(title, fontweight="bold", fontsize=11)
        _draw_block(upper.subplots(), tables, own[chosen], int(row["start_ns"]), which)
        _draw_sms(lower.subplots(), tables, own, own[chosen], row)
        with replace_atomically(path) as file:
            figure.savefig(file, format=path.suffix[1:], dpi=140)
    return f"launch {launch} ({kernel}), {which}"


def _choose_launch(tables: Tables, asked: int | None) -> int:
    """The last launch of the kernel with the most warp time."""
    launches, warps = tables.survey.launches, tables.survey.warps
    if not len(launches):
        raise KerntraceError("the recording has no traced launch to draw")
    if asked is None:
        kernel = np.bincount(warps["kernel"], warps["end_ns"] - warps["start_ns"] + 1).argmax()
        return int(np.flatnonzero(launches["kernel"] == kernel)[-1])
    if asked >= len(launches):
        raise KerntraceError(f"the recording has launches 0 to {len(launches) - 1}; choose one")
    return asked


def _choose_block(warps: Array, asked: Block | None) -> tuple[Array, str]:
    places = np.column_stack([warps[f"block_{axis}"].astype(np.int64) for axis in "xyz"])
    blocks, which = np.unique(places, axis=0, return_inverse=True)
    which, start, end = which.ravel(), np.full(len(blocks), 1 << 62), np.zeros(len(blocks), int)
    np.minimum.at(start, which, warps["start_ns"])
    np.maximum.at(end, which, warps["end_ns"])
    found = np.flatnonzero((blocks == asked).all(1)) if asked else [(end - start).argmax()]
    if not len(found):
        first, last = (name_block(tuple(blocks[at].tolist())) for at in (0, -1))
        raise KerntraceError(
            f"the launch has no such block; those recorded run from {first} to {last}"
        )
    rows = np.flatnonzero(which == found[0])
    name = f"block {name_block(tuple(blocks[found[0]].tolist()))}"
    return rows[np.argsort(warps["warp"][rows])], name if asked else f"{name}, the slowest"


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


def _draw_slices(axes: Any, table: pa.Table, ids: Array, place: Placer, *, are_waits: bool) -> None:
    colours, height = (_WAIT_COLOURS, _WAIT_ROW) if are_waits else (_RANGE_COLOURS, _ROW)
    table = table.filter(pc.field("warp_id").isin(ids.tolist()))
    row = pc.index_in(table["warp_id"], pc.cast(ids, "int64")).to_numpy()
    start_ns, ns = (table[name].to_numpy() for name in ("start_ns", "duration_ns"))
    bars = np.array([place(start_ns), place(start_ns + ns), row])
    names, name = np.unique(table["name"].to_numpy(), return_inverse=True)
    for rank, number in enumerate(np.argsort(-np.bincount(name, ns, len(names)))):
        colour, label = _OTHER, "others"
        if rank < len(colours):
            colour, label = colours[rank], escaped(shortened(names[number], 44))
        # What is shorter on average is more likely to lie inside the rest, and goes on top.
        order = 2 + are_waits - ns[name == number].mean() / (ns.max() + 1)
        _bars(axes, bars[:, name == number], height, color=colour, label=label, zorder=order)
    guessed = ~np.isin(table["status"].cast("string").to_numpy(), ["complete", "split"])
    if guessed.any():
        hatched = {"facecolor": "none", "edgecolor": "white", "hatch": "///", "zorder": 4}
        _bars(axes, bars[:, guessed], height, **hatched)
        axes.set_xlabel("hatched: no begin or no end was recorded")


def _draw_losses(axes: Any, survey: Survey, warps: Array, place: Placer) -> None:
    losses = survey.losses
    style = {"color": "black", "linewidth": 4, "clip_on": False, "zorder": 5}
    for row, warp in enumerate(warps):
        span = warp["start_ns"], warp["end_ns"]
        is_own = (losses["source"] == warp["source"]) & (losses["ring"] // LANES == warp["slot"])
        # A loss ahead of a warp's first record has no length, and is known only to a timer's step.
        is_own &= losses["end_ns"] >= span[0] - survey.time_error_ns
        if len(gaps := losses[is_own & (losses["start_ns"] < span[1])]):
            start, end = (place(gaps[name].clip(*span)) for name in ("start_ns", "end_ns"))
            bars = np.array([start, end, np.full(len(gaps), row)])
            _bars(axes, bars, _ROW, label="lost records", **style)


def _draw_block(axes: Any, tables: Tables, ids: Array, origin_ns: int, which: str) -> None:
    survey, warps = tables.survey, tables.survey.warps[ids]
    scale, unit = _unit(int(warps["end_ns"].max()) - origin_ns)

    def place(ns: Array) -> Array:
        return np.asarray((ns - origin_ns) / scale)

    start, end = place(warps["start_ns"]), place(warps["end_ns"])
    _bars(axes, np.array([start, end, np.arange(len(ids))]), _ROW, color=_LIFETIME, label="warp")
    _draw_slices(axes, tables.ranges, ids, place, are_waits=False)
    _draw_slices(axes, tables.waits, ids, place, are_waits=True)
    _draw_losses(axes, survey, warps, place)

    roles = (escaped(shortened(survey.catalog.names[role], 20)) for role in warps["role"])
    labels = [
        with_role(f"warp {number}", role) for number, role in zip(warps["warp"], roles, strict=True)
    ]
    axes.set_yticks(range(len(ids)), labels)
    axes.set(
        xlim=(start.min(), max(end.max(), start.min() + 1 / scale)), ylim=(len(ids) - 0.4, -0.6)
    )
    axes.set_xlabel("; ".join(filter(None, [f"{unit} since the launch began", axes.get_xlabel()])))
    axes.set_title(f"{which[0].upper()}{which[1:]}, on SM {survey.sm_of_warp[ids[0]]}", loc="left")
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


def _draw_sms(axes: Any, tables: Tables, own: Array, block: Array, launch: Any) -> None:
    from matplotlib.patches import Rectangle

    survey, warps, origin_ns = tables.survey, tables.survey.warps, int(launch["start_ns"])
    length = max(int(launch["end_ns"]) - origin_ns, 1)
    (scale, unit), sms = _unit(length), survey.recording.sources[int(launch["source"])].sms
    times = np.unique(origin_ns + np.linspace(0, length, _TIME_STEPS + 1).astype(np.int64))
    resident = np.zeros((sms, len(times) - 1))
    for rows in alike(survey.sm_of_warp[own]):
        resident[survey.sm_of_warp[own[rows[0]]]] = residency.resident_warps(
            warps[own[rows]], times
        )[:-1]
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
        (warps["start_ns"][block].min() - origin_ns) / scale,
        (warps["end_ns"][block].max() - origin_ns) / scale,
    )
    corner = start, survey.sm_of_warp[block[0]] - 1.5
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
