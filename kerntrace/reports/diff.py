"""What `kerntrace diff` prints."""

from __future__ import annotations

from rich.console import Console

from kerntrace.analysis.comparison import LEAST_TO_SPARE_ONE, Change
from kerntrace.common.units import format_time
from kerntrace.reports.terminal import Table, show_title


def show_changes(console: Console, changes: list[Change]) -> None:
    for kernel in dict.fromkeys(change.key.kernel for change in changes):
        own = [change for change in changes if change.key.kernel == kernel]
        table = Table(["mean of"], ["before", "after", "change", "noise", ""])
        for change in own:
            times = (
                format_time(each.mean) if each else "" for each in (change.before, change.after)
            )
            percent = "" if change.percent is None else f"{change.percent:+.1f}%"
            noise = "" if change.noise is None else f"±{change.noise:.1f}%"
            table.add_row(change.key.name, *times, percent, noise, change.verdict)
        show_title(console, kernel)
        table.show(console)
        sides = (each for change in own for each in (change.before, change.after))
        if any(each and not each.is_per_launch for each in sides):
            console.print(
                " Note: with one launch, the noise is only that between SMs. Launch it more."
            )
    console.print(
        f"\nA kernel with {LEAST_TO_SPARE_ONE} launches or more has its first, cold one left out."
    )
