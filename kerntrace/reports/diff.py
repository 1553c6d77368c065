"""What `kerntrace diff` prints."""

from __future__ import annotations

from rich.console import Console

from kerntrace.analysis.comparison import LEAST_TO_SPARE_ONE, Change, TimeChange
from kerntrace.analysis.gpu_time import IDLE
from kerntrace.common.units import format_time
from kerntrace.reports.terminal import Table, say, show_title

_MOST_SHOWN = 30


def show_time_changes(console: Console, changes: list[TimeChange]) -> None:
    work = [each for each in changes if each.change.key.kind != IDLE]
    numbers = ["launches", "before", "after", "of the mean", "noise"]
    table = Table(["GPU time"], numbers, "", gap=2, elides=True)
    for each in work[:_MOST_SHOWN] + changes[len(work) :]:
        both, is_idle = (each.before, each.after), each.change.key.kind == IDLE
        counts = dict.fromkeys(f"{row.launches:,}" for row in both if row and not is_idle)
        totals = (
            ">" * row.is_lower_bound + format_time(row.total_ns) if row else "" for row in both
        )
        verdict = "" if is_idle else each.change.verdict
        table.add_row(each.label, " -> ".join(counts), *totals, *_percents(each.change), verdict)
    console.print()
    table.show(console)
    if hidden := len(work[_MOST_SHOWN:]):
        say(console, f" The totals of {hidden:,} more changed by less.")


def show_changes(console: Console, changes: list[Change]) -> None:
    for kernel in dict.fromkeys(change.key.kernel for change in changes):
        own = [change for change in changes if change.key.kernel == kernel]
        table = Table(["mean of"], ["before", "after", "change", "noise", ""])
        for change in own:
            times = (
                format_time(each.mean) if each else "" for each in (change.before, change.after)
            )
            table.add_row(change.key.name, *times, *_percents(change), change.verdict)
        show_title(console, kernel)
        table.show(console)
        sides = (each for change in own for each in (change.before, change.after))
        if any(each and not each.is_per_launch for each in sides):
            console.print(
                " Note: with one launch, the noise is only that between SMs. Launch it more."
            )
    console.print(
        f"\nA mean of {LEAST_TO_SPARE_ONE} launches or more has the first, cold one left out."
    )


def _percents(change: Change) -> tuple[str, str]:
    return (
        "" if change.percent is None else f"{change.percent:+.1f}%",
        "" if change.noise is None else f"±{change.noise:.1f}%",
    )
