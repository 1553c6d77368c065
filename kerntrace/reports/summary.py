"""The summary as text, short after a run and in full on request, and as JSON."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from rich.console import Console

from kerntrace.analysis.contexts import Grouping
from kerntrace.analysis.coverage import Coverage, own_work
from kerntrace.analysis.details import Analysis, Details, Teamwork
from kerntrace.analysis.figures import REST, KernelFigures, Row
from kerntrace.analysis.findings import find, worth_a_look
from kerntrace.analysis.notes import notes_of
from kerntrace.analysis.slowdown import Slowdown
from kerntrace.common.units import counted, format_time
from kerntrace.decode.survey import Survey
from kerntrace.decode.tally import QUANTILE_ERROR
from kerntrace.recording.format import ActivityKind, OwnWork
from kerntrace.reports.post_mortem import name_block, post_mortem
from kerntrace.reports.program import (
    contexts_as_json,
    gpu_time_as_json,
    show_contexts,
    show_findings,
    show_gpu_time,
)
from kerntrace.reports.terminal import Table, as_text, say, show_title, without_middle

# Of the short summary. A screen has some lines more, for the advice and the file's name.
_SCREEN_LINES, _MOST_RANKED, _MOST_FINDINGS, _MOST_ROWS = 40, 8, 2, 12
_NAME_COLUMNS = 180
_NOUNS = {
    ActivityKind.KERNEL: "kernel",
    ActivityKind.COPY: "copy",
    ActivityKind.MEMSET: "memset",
    ActivityKind.HOST_RANGE: "host range",
    ActivityKind.NVTX_RANGE: "NVTX range",
    ActivityKind.OPERATOR: "operator",
}
_SHORT, _FULL = ("mean", "p50", "p99"), ("total", "self", "mean", "p50", "p99")


def describe_clocks(survey: Survey) -> str:
    errors = []
    if survey.time_error_ns:
        errors.append(f"Warps' times are good to {survey.time_error_ns} ns.")
    sources = len(survey.recording.sources)
    if sources > 1 or (sources and len(survey.activity)):
        of_ranges = survey.ranges["amount"][survey.ranges["kind"] == ActivityKind.STREAM_RANGE]
        worst = format_time(survey.clock_error_ns + of_ranges.max(initial=0))
        rest = f", and ranges on streams to {worst} at worst" if len(of_ranges) else ""
        errors.append(f"Host and GPU are aligned to {format_time(survey.clock_error_ns)}{rest}.")
    return " ".join(errors)


def prepare_short(analysis: Analysis) -> None:
    """Work out what `show_short` is likely to need, as far as that reads no records."""
    describe_clocks(analysis.survey)  # first, as an export needs the causes that it finds
    for consumer in analysis.gpu_time.ranked[:_MOST_RANKED]:
        analysis.contexts.launcher_of(consumer)
    for consumer in worth_a_look(analysis):
        for build in consumer.builds:
            analysis.figures.of(build)


def show_short(
    console: Console,
    analysis: Analysis,
    left_out: Sequence[str] = (),
    already_said: Iterable[str] = (),
) -> None:
    """Fill a screen. The first kernel, the notes and a hang's report are shown at any length."""
    figures, said = analysis.figures, set(already_said)
    notes = [note for note in (*notes_of(figures.coverage), *left_out) if note not in said]
    ending = _ending(analysis.figures.coverage, notes)
    findings = find(analysis, _MOST_FINDINGS)

    def show_opening(console: Console) -> None:
        show_gpu_time(console, analysis, _MOST_RANKED)
        show_findings(console, findings)

    show_opening(console)
    room, shown = _SCREEN_LINES - _height(show_opening) - len(ending), 0
    for label, kernel in _short_titles(analysis):
        show = functools.partial(_show_kernel, kernel=kernel, title=label)
        room -= _height(show)
        if shown and room < 0:
            break
        show(console)
        shown += 1
    if analysis.gpu_time.ranked:
        more = len(analysis.ranked) - shown
        what = f"the inside of {counted(more, 'more kernel')}" if more else "more"
        say(console, f"\n`kerntrace summary` has {what}, and `kerntrace report` makes a page.")
    for line in ending:
        say(console, line)


def show_in_full(console: Console, analysis: Analysis) -> None:
    show_gpu_time(console, analysis)
    show_findings(console, find(analysis))
    for title, kernel in _short_titles(analysis):
        teamwork = analysis.teamwork(kernel) or Teamwork([], [])
        judged = *teamwork.inferred_roles, *teamwork.blame, teamwork.pipeline
        lines = [each.evidence for each in judged if each]
        lines += _describe(analysis.details(kernel))
        if title != kernel.label:
            lines.append(f"Its name is {without_middle(kernel.name, _NAME_COLUMNS)}")
        _show_kernel(console, kernel, title, lines)
    if analysis.ranked:
        say(console, "\nThese times include the probes' cost, which `measure_overhead` measures.")
    for line in _ending(analysis.figures.coverage, notes_of(analysis.figures.coverage)):
        say(console, line)


def show_grouped(console: Console, analysis: Analysis, by: Grouping) -> None:
    show_contexts(console, analysis, by)
    for line in _ending(analysis.figures.coverage, notes_of(analysis.figures.coverage)):
        say(console, line)


def as_json(analysis: Analysis, groupings: Sequence[Grouping] = ()) -> dict[str, Any]:
    survey, kernels = analysis.survey, []
    for kernel in map(analysis.figures.of, analysis.figures.ranked):
        fields = dataclasses.asdict(kernel) | dataclasses.asdict(analysis.details(kernel))
        del fields["id"], fields["role_shares"]
        teamwork = analysis.teamwork(kernel)
        for name in ("blame", "inferred_roles"):
            fields[name] = teamwork and list(map(_with_evidence, getattr(teamwork, name)))
        fields["pipeline"] = teamwork and teamwork.pipeline and _with_evidence(teamwork.pipeline)
        # Scripts may read this. Only a measurement can narrow it, so it claims nothing.
        kernels.append(fields | {"tracer_share": [0.0, 1.0]})
    totals = ("events", "kept", "lost", "time_error_ns", "clock_error_ns")
    return {
        "gpu_time": gpu_time_as_json(analysis),
        **{
            f"gpu_time_by_{by.value}": contexts_as_json(analysis, by) if by in groupings else None
            for by in Grouping
        },
        "gpu_time_notes": list(analysis.gpu_time.caveats),
        "findings": list(map(dataclasses.asdict, find(analysis))),
        "kernels": kernels,
        **{name: getattr(survey, name) for name in totals},
        "left_out": analysis.figures.coverage.left_out.total,
        "lost_is_exact": survey.recording.is_intact,
        "quantile_error": QUANTILE_ERROR if survey.scan.is_rounded else 0.0,
        "unseen": list(map(dataclasses.asdict, analysis.figures.coverage.unseen_kernels())),
        "notes": notes_of(analysis.figures.coverage),
        "unfinished": [line.strip() for line in post_mortem(survey)],
    }


def _with_evidence(judged: Any) -> dict[str, Any]:
    return dataclasses.asdict(judged) | {"evidence": judged.evidence}


def _height(show: Callable[[Console], None]) -> int:
    return as_text(show).count("\n")


def _short_titles(analysis: Analysis) -> Iterator[tuple[str, KernelFigures]]:
    for consumer in analysis.gpu_time.ranked:
        for kernel in map(analysis.figures.of, consumer.builds):
            yield consumer.label + kernel.label.removeprefix(kernel.name), kernel


def _describe_loss(survey: Survey) -> str:
    if survey.recording.is_intact:
        return counted(survey.lost, "record")
    return f"at least {counted(survey.lost, 'record')}" if survey.lost else "an unknown number"


def describe_run(coverage: Coverage) -> list[str]:
    survey = coverage.survey
    lines = [
        f"\nKept {counted(survey.events, 'event')} in {counted(survey.kept, 'record')}; "
        f"lost {_describe_loss(survey)}."
    ]
    if left_out := coverage.left_out.total:
        lines[0] += f" Left out {counted(left_out, 'launch')} on purpose."
    counts = {kind: int(np.count_nonzero(survey.kinds == kind.value)) for kind in _NOUNS}
    counts[ActivityKind.HOST_RANGE] -= sum(len(own_work(survey, each)) for each in OwnWork)
    if timed := [counted(counts[kind], noun) for kind, noun in _NOUNS.items() if counts[kind]]:
        lines[0] += f" Timed {', '.join(timed)}."
    lines += filter(None, [describe_clocks(survey)])
    if survey.scan.is_rounded:
        lines.append(f"Medians and p99s are good to {QUANTILE_ERROR:.1%}.")
    if len(set_up := own_work(survey, OwnWork.SET_UP)):
        ns = (set_up["end_ns"] - set_up["start_ns"]).sum()
        lines.append(
            f"kerntrace's set-up held up {counted(len(set_up), 'first launch')} for "
            f"{format_time(ns)} in all, which the program's own timers include."
        )
    return lines


def _ending(coverage: Coverage, notes: Sequence[str]) -> list[str]:
    return [
        *describe_run(coverage),
        *(f"Note: {note}." for note in notes),
        *(line if line[0] == " " else f"\n{line}" for line in post_mortem(coverage.survey)),
    ]


def _show_kernel(
    console: Console, kernel: KernelFigures, title: str, details: Sequence[str] = ()
) -> None:
    more = "" if kernel.launches_is_exact else "at least "
    longer = "at least " if kernel.is_partial else ""
    warps = counted(kernel.warps, "warp")
    if kernel.warps_launched and kernel.warps < kernel.warps_launched:
        warps = f"{kernel.warps:,} of {counted(kernel.warps_launched, 'warp')}"
    facts = (
        f": {more}{counted(kernel.launches, 'launch')} of {longer}"
        f"{format_time(kernel.mean_launch_ns)}, {warps}, "
        f"{kernel.registers} registers ({kernel.untraced_registers} untraced)"
    )
    show_title(console, title, facts)
    times: Sequence[str] = _FULL if details else _SHORT
    most, notes = None if details else _MOST_ROWS, []
    has_roles = any(kernel.roles)
    nests = any(row.self_share != row.share for row in kernel.rows)
    has_errors = any(row.share_error is not None for row in (*kernel.rows, *kernel.waits))
    share = ["warp time", "±"] if has_errors else ["warp time"]
    shares = [*share, "as self"] if nests else share

    table = Table(["range"], ["count", *times, *shares], gap=2 if nests else 3)
    for role, count in kernel.roles.items():
        if has_roles:
            table.add_heading(f"{role or 'no role'}: {counted(count, 'warp')}")
        rows = [row for row in kernel.rows if row.role == role]
        rest = [row for row in kernel.rest if row.role == role and not kernel.waits]
        for row in rows[:most] + rest:
            label = row.name if row.kind in ("range", REST) else f"{row.name} ({row.kind})"
            table.add_row(
                f"  {label}" if has_roles else label, *_cells(row, times, has_errors, nests)
            )
        if hidden := len(rows) - len(rows[:most]):
            notes.append(f"{counted(hidden, 'more name')} in `kerntrace summary`")
    table.show(console)

    times = [each for each in times if each != "self"]
    table = Table(["waits at", "for"], ["count", *times, *share])
    for row in kernel.waits[:most] + (kernel.rest if kernel.waits else []):
        place = f"{row.place} ({row.role or 'no role'})" if has_roles else row.place
        table.add_row(place, "" if row.kind == REST else row.kind, *_cells(row, times, has_errors))
    if kernel.rows and kernel.waits:
        console.print()
    table.show(console)
    if hidden := len(kernel.waits) - len(kernel.waits[:most]):
        notes.append(f"{counted(hidden, 'more wait')} in `kerntrace summary`")

    if kernel.slowdown:
        say(console, f" {_describe_slowdown(kernel.slowdown)}.")
    for line in (*details, *(f"Note: {each}" for each in (*kernel.notes, *notes))):
        say(console, f" {line}.")


def _describe_slowdown(slowdown: Slowdown) -> str:
    low, high = slowdown.interval
    return (
        f"Probes change its time by {slowdown.percent:+.1f}% ({low:+.1f}% to {high:+.1f}%), in "
        f"{counted(slowdown.launches, 'launch')} against unprobed ones of the same shape"
    )


def _cells(
    row: Row, times: Sequence[str], has_error: bool, has_self_share: bool = False
) -> list[str]:
    values = (getattr(row, f"{each}_ns") for each in times)
    shares = [row.share, row.share_error] if has_error else [row.share]
    shares += [row.self_share] if has_self_share else []
    return [
        "" if row.kind == REST else f"{row.count:,}",
        *("" if ns is None else format_time(ns) for ns in values),
        *("" if each is None else f"{each:.1%}" for each in shares),
    ]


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
    sms = f"{tail.sms} of {counted(tail.device_sms, 'SM')}"
    if tail.is_partial:
        yield f"Warps were recorded on {sms}. With no whole launch to go by, the tail is unknown"
    else:
        yield (
            f"A launch runs on {sms}. Its tail of {format_time(tail.mean_ns)} leaves those idle "
            f"for {tail.idle_share:.1%} of their time"
        )
    for each in details.overlaps:
        first, second = (each.both_ns / max(ns, 1) for ns in (each.first_ns, each.second_ns))
        yield (
            f'On an SM, "{each.first}" and "{each.second}" overlap for {first:.1%} of the former '
            f"and {second:.1%} of the latter"
        )
