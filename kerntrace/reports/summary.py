"""The summary as text, short after a run and in full on request, and as JSON."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from rich.console import Console
from rich.text import Text

from kerntrace.analysis.details import Analysis, Details
from kerntrace.analysis.figures import Figures, KernelFigures, Row
from kerntrace.common.units import counted, format_time
from kerntrace.decode.survey import Survey
from kerntrace.recording.format import ActivityKind
from kerntrace.reports.post_mortem import name_block, post_mortem
from kerntrace.reports.terminal import new_table, plain, say

_MOST_SHOWN = 20  # kernels, and rows of a table, in the short summary
_NOUNS = {
    ActivityKind.KERNEL: "kernel",
    ActivityKind.COPY: "copy",
    ActivityKind.MEMSET: "memset",
    ActivityKind.HOST_RANGE: "host range",
}
_SHORT, _FULL = ("mean", "p50", "p99"), ("total", "self", "mean", "p50", "p99")


def describe_clocks(survey: Survey) -> str:
    errors = []
    if survey.time_error_ns:
        errors.append(f"Warps' times are good to {survey.time_error_ns} ns.")
    sources = len(survey.recording.sources)
    if sources > 1 or (sources and len(survey.activity)):
        of_events = survey.activity["amount"][survey.activity["kind"] == ActivityKind.STREAM_RANGE]
        worst = format_time(survey.clock_error_ns + of_events.max(initial=0))
        rest = f", and ranges on streams to {worst}" * bool(len(of_events))
        errors.append(f"Host and GPU are aligned to {format_time(survey.clock_error_ns)}{rest}.")
    return " ".join(errors)


def show_short(
    console: Console,
    figures: Figures,
    left_out: Sequence[str] = (),
    already_said: Iterable[str] = (),
) -> None:
    for kernel in figures.ranked[:_MOST_SHOWN]:
        _show_kernel(console, figures.of(kernel), None)
    if more := len(figures.ranked[_MOST_SHOWN:]):
        console.print(f"\n{counted(more, 'more kernel')} in `kerntrace summary`")
    notes = [note for note in (*figures.survey.notes, *left_out) if note not in set(already_said)]
    _show_run(console, figures.survey, notes)


def show_in_full(console: Console, analysis: Analysis) -> None:
    for kernel in map(analysis.figures.of, analysis.figures.ranked):
        _show_kernel(console, kernel, analysis.details(kernel))
    _show_run(console, analysis.survey, analysis.survey.notes)


def as_json(analysis: Analysis) -> dict[str, Any]:
    survey, kernels = analysis.survey, []
    for kernel in map(analysis.figures.of, analysis.figures.ranked):
        fields = dataclasses.asdict(kernel) | dataclasses.asdict(analysis.details(kernel))
        kernels.append({name: fields[name] for name in fields if name != "id"})
    totals = ("events", "kept", "lost", "time_error_ns", "clock_error_ns", "notes")
    report = [line.strip() for line in post_mortem(survey)]
    return {
        "kernels": kernels,
        **{name: getattr(survey, name) for name in totals},
        "unfinished": report,
    }


def _show_run(console: Console, survey: Survey, notes: Sequence[str]) -> None:
    lines = [
        f"\nKept {counted(survey.events, 'event')} in {counted(survey.kept, 'record')}; "
        f"lost {counted(survey.lost, 'record')}."
    ]
    counts = np.bincount(survey.activity["kind"], minlength=max(ActivityKind) + 1)
    if timed := [counted(counts[kind], noun) for kind, noun in _NOUNS.items() if counts[kind]]:
        lines[0] += f" Timed {', '.join(timed)}."
    lines += filter(None, [describe_clocks(survey)])
    lines += (f"Note: {note}." for note in notes)
    lines += (line if line[0] == " " else f"\n{line}" for line in post_mortem(survey))
    for line in lines:
        say(console, line)


def _show_kernel(console: Console, kernel: KernelFigures, details: Details | None) -> None:
    name = plain(kernel.label)
    name.stylize("bold")
    facts = (
        f": {counted(kernel.launches, 'launch')} of {'at least ' * kernel.is_partial}"
        f"{format_time(kernel.mean_launch_ns)}, {counted(kernel.warps, 'warp')}, "
        f"{kernel.registers} registers ({kernel.untraced_registers} untraced)"
    )
    console.print(Text.assemble("\n", name, facts))
    times: Sequence[str] = _FULL if details else _SHORT
    most, notes = None if details else _MOST_SHOWN, []
    has_roles = any(kernel.roles)

    table = new_table(["range"], ["count", *times, "warp time"])
    for role, warps in kernel.roles.items():
        if has_roles:
            table.add_row(plain(f"{role or 'no role'}: {counted(warps, 'warp')}"), style="bold")
        rows = [row for row in kernel.rows if row.role == role]
        for row in rows[:most]:
            label = "  " * has_roles + row.name + f" ({row.kind})" * (row.kind != "range")
            table.add_row(plain(label), *_cells(row, times))
        if more := len(rows) - len(rows[:most]):
            notes.append(f"{counted(more, 'more name')} in `kerntrace summary`")
    if table.rows:
        console.print(table, soft_wrap=False)

    times = [each for each in times if each != "self"]
    table = new_table(["waits at", "for"], ["count", *times, "warp time"])
    for row in kernel.waits[:most]:
        place = row.name + f" ({row.role or 'no role'})" * has_roles
        table.add_row(plain(place), plain(row.kind), *_cells(row, times))
    if table.rows:
        console.print(*[""] * bool(kernel.rows), table, soft_wrap=False)
    if more := len(kernel.waits) - len(table.rows):
        notes.append(f"{counted(more, 'more line')} with waits in `kerntrace summary`")

    lines = [
        *(_describe(details) if details else ()),
        *(f"Note: {each}" for each in (*kernel.notes, *notes)),
    ]
    for line in lines:
        say(console, f" {line}.")


def _cells(row: Row, times: Sequence[str]) -> list[str]:
    values = (getattr(row, f"{each}_ns") for each in times)
    share = "" if row.share is None else f"{row.share:.1%}"
    return [f"{row.count:,}", *("" if ns is None else format_time(ns) for ns in values), share]


def _describe(details: Details) -> Iterator[str]:
    if details.median_block_ns is not None:
        slowest = (
            f"\n   block {name_block(each.block)} of launch {each.launch}, on SM {each.sm}, "
            f"{format_time(each.duration_ns)}"
            for each in details.slowest_blocks
        )
        median = format_time(details.median_block_ns)
        yield f"The median block takes {median}, and the slowest:{';'.join(slowest)}"
    tail = details.tail
    yield (
        f"A launch runs on {tail.sms} of {counted(tail.device_sms, 'SM')}. Its tail of "
        f"{format_time(tail.mean_ns)} leaves those idle for {tail.idle_share:.1%} of their time"
    )
    for each in details.overlaps:
        first, second = (each.both_ns / max(ns, 1) for ns in (each.first_ns, each.second_ns))
        yield (
            f'On an SM, "{each.first}" and "{each.second}" overlap for {first:.1%} of the former '
            f"and {second:.1%} of the latter"
        )
    low, high = details.tracer_share
    yield f"The tracer's own share is an estimated {low:.1%} to {high:.1%} of the time"
