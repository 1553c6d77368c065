"""The start of a summary: where the whole program's GPU time goes, and what to fix."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from rich.console import Console

from kerntrace.analysis.contexts import Grouping, MainCaller
from kerntrace.analysis.details import Analysis
from kerntrace.analysis.findings import Finding
from kerntrace.analysis.gpu_time import IDLE, KERNEL, Consumer
from kerntrace.common.units import format_time
from kerntrace.recording.sites import CLOSED_PREFIX
from kerntrace.reports.terminal import Table, say, show_title, without_middle

_WAIT_COLUMNS = 34
_OUTSIDE = {
    Grouping.RANGE: "(in no range)",
    Grouping.OPERATOR: "(in no operator)",
    Grouping.LINE: "(line unknown)",
}


def show_gpu_time(console: Console, analysis: Analysis, most: int | None = None) -> None:
    ranked = analysis.gpu_time.ranked
    work = [each for each in ranked if each.kind != IDLE]
    shown, rest = work[:most], work[most:] if most else []
    waits = [without_middle(_remark(analysis, each), _WAIT_COLUMNS) for each in shown]
    numbers, remark = ["launches", "total", "mean", "share", "seen"], "largest wait" * any(waits)
    table = Table(["GPU time"], numbers, remark, gap=2, elides=bool(most))
    for each, wait in zip(shown, waits, strict=True):
        table.add_row(each.label, *_cells(each), wait)
        if launcher := analysis.contexts.launcher_of(each):
            table.add_aside(f"  {_describe_launcher(launcher)}")
    if rest:
        table.add_row(f"({len(rest):,} more)", *_cells(_together(rest)), "")
    for each in ranked[len(work) :]:
        table.add_row(each.label, *_cells(each), "")
    if work:
        console.print()
    table.show(console)
    for caveat in analysis.gpu_time.caveats:
        say(console, f" {caveat}.")


def show_contexts(console: Console, analysis: Analysis, by: Grouping) -> None:
    table = Table([f"GPU time by {by.value}"], ["launches", "total", "share"], elides=True)
    for context in analysis.contexts.grouped(by):
        name = "(its call is missing)" if context.path is None else " > ".join(context.path)
        launches = sum(each.launches for each in context.rows)
        rows = [(name or _OUTSIDE[by], launches, context.total_ns)]
        rows += ((f"  {each.label}", each.launches, each.total_ns) for each in context.rows)
        for label, count, ns in rows:
            share = ns / max(analysis.gpu_time.busy_ns, 1)
            table.add_row(label, f"{count:,}", format_time(ns), f"{share:.1%}")
    table.show(console)
    for caveat in analysis.gpu_time.caveats:
        say(console, f" {caveat}.")


def show_findings(console: Console, findings: Sequence[Finding]) -> None:
    if findings:
        show_title(console, "What to fix")
    for each in findings:
        where = "".join(f" {word} {text}" for word, text in _whereabouts(each) if text)
        saving = f"could save up to {format_time(each.bound_ns)}"
        say(console, f" {each.cause[0].upper()}{each.cause[1:]}{where}: a fix {saving}.")
        say(console, f"   {each.evidence}.")


def gpu_time_as_json(analysis: Analysis) -> list[dict[str, Any]]:
    return [
        dataclasses.asdict(each)
        | {
            "largest_wait": _largest_wait(analysis, each),
            "untouched": analysis.survey.recording.untouched.get(each.name),
            "launcher": (found := analysis.contexts.launcher_of(each))
            and dataclasses.asdict(found) | {"text": _describe_launcher(found)},
            "builds": [analysis.figures.of(build).label for build in each.builds],
        }
        for each in analysis.gpu_time.ranked
    ]


def contexts_as_json(analysis: Analysis, by: Grouping) -> list[dict[str, Any]]:
    return [
        {
            f"{by.value}s": each.path,
            "total_ns": each.total_ns,
            "rows": list(map(dataclasses.asdict, each.rows)),
        }
        for each in analysis.contexts.grouped(by)
    ]


def _describe_launcher(launcher: MainCaller) -> str:
    share = f"{int(100 * launcher.share)}% " if launcher.share < 1 else ""
    within = f" in {launcher.within}" if launcher.within else ""
    line = f", {launcher.line}" if launcher.line else ""
    return f"{share}from {launcher.operator}{within}{line}"


def _whereabouts(finding: Finding) -> list[tuple[str, str]]:
    return [("in", finding.kernel), ("at", finding.place)]


def _together(rows: Sequence[Consumer]) -> Consumer:
    launches, ns = (sum(getattr(each, name) for each in rows) for name in ("launches", "total_ns"))
    share = sum(each.share or 0 for each in rows)
    is_bound = any(each.is_lower_bound for each in rows)
    return Consumer("", "", "", launches, ns, ns / launches, share, is_bound, None)


def _cells(row: Consumer) -> list[str]:
    seen = "?" if row.kind == KERNEL else ""
    if row.seen is not None:  # rounded so that 100% means all, and 0% none
        seen = "<1%" if 0 < row.seen < 0.01 else f"{int(100 * row.seen)}%"
    return [
        "" if row.kind == IDLE else f"{row.launches:,}",
        ">" * row.is_lower_bound + format_time(row.total_ns),
        "" if row.kind == IDLE else format_time(row.mean_ns),
        "" if row.share is None else f"{row.share:.1%}",
        seen,
    ]


def _remark(analysis: Analysis, consumer: Consumer) -> str:
    reason = analysis.survey.recording.untouched.get(consumer.name, "")
    if reason.startswith(CLOSED_PREFIX):
        return f"({reason.removeprefix(CLOSED_PREFIX)}, only timed)"
    return _largest_wait(analysis, consumer)


def _largest_wait(analysis: Analysis, consumer: Consumer) -> str:
    builds = list(map(analysis.figures.of, consumer.builds))
    # A build counts for its warps' time, and for that of the launches that it left out.
    weights = [
        each.warp_ns * (1 + each.left_out_launches / each.recorded_launches) for each in builds
    ]
    totals: dict[tuple[str, str], float] = defaultdict(float)
    for kernel, weight in zip(builds, weights, strict=True):
        for row in kernel.waits:
            totals[row.kind, row.place] += kernel.share_of([row]) * weight
    if not totals:
        return ""
    kind, place = max(totals, key=totals.__getitem__)
    return f"{totals[kind, place] / max(sum(weights), 1):.0%} {kind}, {place}"
