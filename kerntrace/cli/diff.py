"""`kerntrace diff`"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from kerntrace.cli.options import FAILED, INCONCLUSIVE
from kerntrace.cli.reading import open_survey, start_lean
from kerntrace.common.units import shortened

if TYPE_CHECKING:
    from kerntrace.analysis.comparison import Change

_NOTHING_IN_COMMON = "the recordings have no kernel in common; kernels are matched by name"


@click.command("diff", epilog="Example: kerntrace diff main.ktrace branch.ktrace --fail-above 5")
@click.argument("before", type=click.Path(path_type=Path))
@click.argument("after", type=click.Path(path_type=Path))
@click.option(
    "--fail-above",
    type=click.FloatRange(min=0),
    metavar="PERCENT",
    help="Exit with 1 if a kernel or a range is this much slower, beyond the noise, "
    "and with 3 if that cannot be told.",
)
@click.option("--launches-only", is_flag=True, help="Judge only whole kernels by --fail-above.")
@click.option("--all", "shows_all", is_flag=True, help="Show every row and every kernel.")
def diff_command(
    before: Path, after: Path, fail_above: float | None, launches_only: bool, shows_all: bool
) -> None:
    """Compare two recordings, kernel by kernel and range by range. Needs no GPU."""
    start_lean()
    from kerntrace.analysis.comparison import LAUNCH, compare, compare_gpu_time
    from kerntrace.analysis.coverage import Coverage
    from kerntrace.analysis.gpu_time import KERNEL, GpuTime
    from kerntrace.analysis.notes import notes_of
    from kerntrace.reports.diff import show_changes, show_time_changes
    from kerntrace.reports.terminal import new_console, say

    if fail_above != fail_above:
        raise click.BadParameter("it takes a number", param_hint="'--fail-above'")
    both = [Coverage(open_survey([path])) for path in (before, after)]
    tables, console = list(map(GpuTime, both)), new_console()
    changes, rows = compare(*both), compare_gpu_time(*tables)
    kernels = [each.change for each in rows if each.change.key.kind == KERNEL]
    if not any(each.before and each.after for each in kernels):
        click.ClickException(_NOTHING_IN_COMMON).show()
        sys.exit(FAILED if fail_above is None else INCONCLUSIVE)
    old, new = ([*notes_of(each.coverage), *each.caveats] for each in tables)
    lines = [
        *(f"Note: {before}: {note}." for note in old if note not in new),
        *(f"Note: {after}: {note}." for note in new if note not in old),
        *(f"Note: in both: {note}." for note in old if note in new),
    ]
    settings = [
        (each.config, {source.device_name for source in each.sources.values()})
        for each in (coverage.survey.recording for coverage in both)
    ]
    if settings[0] != settings[1]:
        lines.append("Note: they were recorded on different GPUs, or with different options.")
    judged = [each for each in changes if each.key.kind == LAUNCH or not launches_only]
    verdicts: dict[str, int] = {}
    failed = set()
    if fail_above is not None:
        has_warps = any(len(each.survey.launches) for each in both)
        labels = {each.change.key.kernel: each.label for each in rows}
        for kernel, line, status in _judge(judged if has_warps else kernels, labels, fail_above):
            verdicts[line] = status
            if status == FAILED:
                failed.add(kernel)
        if has_warps and not changes:
            verdicts["Cannot be judged: no kernel left warps in both recordings."] = INCONCLUSIVE
        elif has_warps and {each.key.kernel for each in kernels if each.matters} - {
            each.key.kernel for each in changes
        }:
            lines.append("Note: --fail-above judges only the kernels that left warps.")
    show_time_changes(console, rows, shows_all)
    show_changes(console, changes, rows, failed, shows_all)
    for line in ["", *lines, *verdicts] if lines or verdicts else ():
        say(console, line)
    sys.exit(min(verdicts.values(), default=0))


def _judge(
    changes: list[Change], labels: dict[str, str], percent: float
) -> Iterator[tuple[str, str, int]]:
    """The kernel, a line and an exit status for each that does not pass."""
    for each in filter(lambda change: change.matters, changes):
        kernel = each.key.kernel
        what = f"{labels.get(kernel) or shortened(kernel, 200)}, {each.key.name}"
        if doubt := each.doubt(percent):
            yield kernel, f"Cannot be judged: {what}, as {doubt}.", INCONCLUSIVE
        elif each.exceeds(percent):
            yield kernel, f"Over {percent:g}%: {what}, by {each.percent:.1f}%.", FAILED
