"""`kerntrace diff`"""

from __future__ import annotations

import sys
from pathlib import Path

import click


@click.command("diff", epilog="Example: kerntrace diff main.ktrace branch.ktrace --fail-above 5")
@click.argument("before", type=click.Path(path_type=Path))
@click.argument("after", type=click.Path(path_type=Path))
@click.option(
    "--fail-above",
    type=click.FloatRange(min=0),
    metavar="PERCENT",
    help="Exit with 1 if a kernel or a range is this much slower, beyond the noise.",
)
@click.option("--launches-only", is_flag=True, help="Judge only whole kernels by --fail-above.")
def diff_command(before: Path, after: Path, fail_above: float | None, launches_only: bool) -> None:
    """Compare two recordings, kernel by kernel and range by range. Needs no GPU."""
    from kerntrace.analysis.comparison import LAUNCH, compare
    from kerntrace.decode.tables import decode_tables
    from kerntrace.recording.reader import read_recording
    from kerntrace.reports.diff import show_changes
    from kerntrace.reports.terminal import new_console, say, with_progress

    if fail_above != fail_above:
        raise click.BadParameter("it takes a number", param_hint="'--fail-above'")
    both = [decode_tables(read_recording(path), with_progress) for path in (before, after)]
    changes, console = compare(*both), new_console()
    show_changes(console, changes)
    lines = [
        f"Note: {path}: {note}."
        for path, tables in zip((before, after), both, strict=True)
        for note in tables.survey.notes
    ]
    settings = [
        (each.config, {source.device_name for source in each.sources.values()})
        for each in (tables.survey.recording for tables in both)
    ]
    if settings[0] != settings[1]:
        lines.append("Note: they were recorded on different GPUs, or with different options.")
    judged = (each for each in changes if each.key.kind == LAUNCH or not launches_only)
    failures = [] if fail_above is None else [each for each in judged if each.exceeds(fail_above)]
    lines += (
        f"Over {fail_above:g}%: {each.key.kernel}, {each.key.name}, by {each.percent:.1f}%."
        for each in failures
    )
    for line in ["", *lines] if lines else ():
        say(console, line)
    sys.exit(bool(failures))
