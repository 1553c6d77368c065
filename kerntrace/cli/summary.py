"""`kerntrace summary`"""

from __future__ import annotations

import json
from pathlib import Path

import click

from kerntrace.cli import options
from kerntrace.cli.reading import open_survey, start_lean
from kerntrace.errors import KerntraceError


@click.command("summary", epilog="Example: kerntrace summary gemm.ktrace --overlap load mma")
@options.recordings_argument
@click.option("--json", "wants_json", is_flag=True, help="Print JSON.")
@click.option(
    "--by",
    type=click.Choice(["range", "operator", "line"]),
    help="Group the GPU's time by the host ranges, operators or Python lines that queued its work.",
)
@click.option(
    "--overlap",
    "overlaps",
    nargs=2,
    multiple=True,
    metavar="NAME NAME",
    help="Say how much two ranges overlap on an SM. It may be repeated.",
)
def summary_command(
    recordings: tuple[Path, ...],
    wants_json: bool,
    by: str | None,
    overlaps: tuple[tuple[str, str], ...],
) -> None:
    """Say where the GPU's time and each kernel's goes, and what to fix. Needs no GPU."""
    start_lean()
    from kerntrace.analysis.contexts import Grouping
    from kerntrace.analysis.details import Analysis
    from kerntrace.reports.summary import as_json, show_grouped, show_in_full
    from kerntrace.reports.terminal import new_console

    analysis = Analysis(open_survey(recordings), overlaps)
    if by and by != Grouping.RANGE and not analysis.contexts.has_operators:
        raise KerntraceError(
            f"--by {by} needs PyTorch's operators, and this recording has none; make one with "
            "`kerntrace run --operators`"
        )
    if wants_json:
        click.echo(json.dumps(as_json(analysis, [Grouping(by)] if by else []), indent=2))
    elif by:
        show_grouped(new_console(), analysis, Grouping(by))
    else:
        show_in_full(new_console(), analysis)
