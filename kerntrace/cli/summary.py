"""`kerntrace summary`"""

from __future__ import annotations

import json
from pathlib import Path

import click

from kerntrace.cli import options
from kerntrace.cli.reading import open_survey, start_lean


@click.command("summary", epilog="Example: kerntrace summary gemm.ktrace --overlap load mma")
@options.recordings_argument
@click.option("--json", "wants_json", is_flag=True, help="Print JSON.")
@click.option(
    "--by",
    type=click.Choice(["range"]),
    help="Group the GPU's time by the host ranges in which its work was queued.",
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
    from kerntrace.analysis.details import Analysis
    from kerntrace.reports.summary import as_json, show_by_range, show_in_full
    from kerntrace.reports.terminal import new_console

    analysis = Analysis(open_survey(recordings), overlaps)
    if wants_json:
        click.echo(json.dumps(as_json(analysis, has_ranges=bool(by)), indent=2))
    elif by:
        show_by_range(new_console(), analysis)
    else:
        show_in_full(new_console(), analysis)
