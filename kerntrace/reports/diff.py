"""What `kerntrace diff` prints."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection

from rich.console import Console

from kerntrace.analysis.comparison import LAUNCH, LEAST_TO_SPARE_ONE, Change, TimeChange
from kerntrace.analysis.gpu_time import IDLE, KERNEL, Consumer
from kerntrace.common.units import format_time
from kerntrace.reports.terminal import Table, say, show_title

_MOST_ROWS, _MOST_KERNELS = 30, 5


def show_time_changes(console: Console, changes: list[TimeChange], shows_all: bool) -> None:
    work = [each for each in changes if each.change.key.kind != IDLE]
    shown = work if shows_all else work[:_MOST_ROWS]
    numbers = ["launches", "before", "after", "of the mean", "noise"]
    table = Table(["GPU time"], numbers, "", gap=2, elides=not shows_all)
    if len(work) > 1:
        old = [each.before for each in work if each.before]
        new = [each.after for each in work if each.after]
        table.add_row("(all work)", "", _total(old), _total(new), "", "", _change_of(old, new))
    for each in shown + changes[len(work) :]:
        totals = (_total([row]) if row else "" for row in (each.before, each.after))
        is_idle = each.change.key.kind == IDLE
        counts, verdict = ("", "") if is_idle else (_counts(each), _verdict(each, each.change))
        table.add_row(each.label, counts, *totals, *_percents(each.change), verdict)
    console.print()
    table.show(console)
    if hidden := len(work) - len(shown):
        say(console, f" The totals of {hidden:,} more changed by less.")


def show_changes(
    console: Console,
    changes: list[Change],
    rows: list[TimeChange],
    failed: Collection[str],
    shows_all: bool,
) -> None:
    """Of many kernels, show those in both recordings whose totals changed most, and the failed."""
    by_kernel = defaultdict(list)
    for change in changes:
        by_kernel[change.key.kernel].append(change)
    kernels = {each.change.key.kernel: each for each in rows if each.change.key.kind == KERNEL}
    shown = [name for name in kernels if name in by_kernel]
    shown += (name for name in by_kernel if name not in kernels)  # only an autotuner ran these
    if not shows_all and len(shown) > _MOST_KERNELS:
        in_both = [name for name in shown if by_kernel[name][0].percent is not None]
        shown = [name for name in shown if name in in_both[:_MOST_KERNELS] or name in failed]
    for name in shown:
        _show_kernel(console, by_kernel[name], kernels.get(name))
    console.print()
    if hidden := len(by_kernel) - len(shown):
        say(console, f"`kerntrace diff --all` has every row, and the inside of {hidden:,} more.")
    say(
        console,
        f"A mean of {LEAST_TO_SPARE_ONE} launches or more has the first, cold one left out.",
    )


def _show_kernel(console: Console, changes: list[Change], row: TimeChange | None) -> None:
    table = Table(["mean of"], ["before", "after", "change", "noise", ""])
    for change in changes:
        times = (format_time(each.mean) if each else "" for each in (change.before, change.after))
        verdict = _verdict(row, change) if row and change.key.kind == LAUNCH else change.verdict
        table.add_row(change.key.name, *times, *_percents(change), verdict)
    facts = f": {_counts(row)} launches" if row and row.has_other_count else ""
    show_title(console, row.label if row else changes[0].key.kernel, facts)
    table.show(console)
    sides = (each for change in changes for each in (change.before, change.after))
    if any(each and not each.is_per_launch for each in sides):
        is_repeated = row and all(each.launches > 1 for each in (row.before, row.after) if each)
        one, advice = ("recorded launch", "") if is_repeated else ("launch", " Launch it more.")
        say(console, f" Note: with one {one}, the noise is only that between SMs.{advice}")


def _verdict(row: TimeChange, mean: Change) -> str:
    """Where launches came or went, the mean can go one way and the total the other."""
    if row.before and row.after and row.has_other_count:
        against_total = "slower" if row.after.total_ns < row.before.total_ns else "faster"
        if mean.verdict == against_total:
            return _change_of([row.before], [row.after])
    return mean.verdict


def _counts(row: TimeChange) -> str:
    both = row.before, row.after
    return " -> ".join(dict.fromkeys(f"{each.launches:,}" for each in both if each))


def _total(rows: list[Consumer]) -> str:
    sign = ">" if any(each.is_lower_bound for each in rows) else ""
    return sign + format_time(sum(each.total_ns for each in rows))


def _change_of(old: list[Consumer], new: list[Consumer]) -> str:
    if any(each.is_lower_bound for each in old + new):
        return "partial"
    was, now = (sum(each.total_ns for each in rows) for rows in (old, new))
    return f"total {now / was - 1:+.1%}" if was else ""


def _percents(change: Change) -> tuple[str, str]:
    return (
        "" if change.percent is None else f"{change.percent:+.1f}%",
        "" if change.noise is None else f"±{change.noise:.1f}%",
    )
