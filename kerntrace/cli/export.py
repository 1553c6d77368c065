"""`kerntrace export`"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from kerntrace.cli import options
from kerntrace.cli.reading import open_survey, start_lean
from kerntrace.common.files import check_output
from kerntrace.common.spans import Spans
from kerntrace.common.threads import meanwhile
from kerntrace.common.units import counted, format_size
from kerntrace.config import Selection

if TYPE_CHECKING:
    from kerntrace.decode.survey import Survey

_TABLES = ("slices", "warps", "launches", "flows", "activity", "losses")


@click.command("export", epilog="Example: kerntrace export script.ktrace --launches 7 -o 7.pftrace")
@options.recordings_argument
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path),
    metavar="OUT",
    help="A .pftrace, .parquet or .csv to write.",
)
@click.option(
    "--table", type=click.Choice(_TABLES), help="The table for .parquet or .csv. [default: slices]"
)
@options.list_option("--launches", "Draw the warps of only these launches, as in 0-3,8,100-.")
@options.kernel_option("Draw the warps of")
@options.list_option("--sms", "Draw only these SMs.")
@options.max_slices_option
def export_command(
    recordings: tuple[Path, ...],
    output: Path | None,
    table: str | None,
    launches: Spans,
    kernels: tuple[str, ...],
    sms: Spans,
    max_slices: int,
) -> None:
    """Turn RECORDINGS into one Perfetto trace, or one table. Needs no GPU.

    The trace goes beside the recording, unless -o says otherwise. The summary covers the whole
    recording, whatever is drawn.
    """
    start_lean()
    if output is None and len(recordings) > 1:
        raise click.UsageError("name the merged trace with -o")
    output = output or recordings[0].with_suffix(".pftrace")
    if output.suffix not in (".pftrace", ".parquet", ".csv"):
        raise click.BadParameter("its name ends in .pftrace, .parquet or .csv", param_hint="'-o'")
    if table and output.suffix == ".pftrace":
        raise click.UsageError("--table is for an output that ends in .parquet or .csv")
    if table in ("activity", "losses") and (launches or kernels or sms):
        raise click.UsageError(
            f"{table} is written whole; leave out --launches, --kernel and --sms"
        )
    check_output(output, *recordings)
    label = str(recordings[0]) if len(recordings) == 1 else f"{len(recordings)} recordings"
    selection = Selection(launches, kernels, sms, max_slices)
    if output.suffix == ".pftrace":
        export_and_report(
            open_survey(recordings, checks_all=not str(selection)), label, output, selection
        )
    else:
        _export_table(open_survey(recordings), table or _TABLES[0], output, selection)


def _export_table(survey: Survey, name: str, output: Path, selection: Selection) -> None:
    from kerntrace.analysis.coverage import Coverage
    from kerntrace.analysis.notes import notes_of
    from kerntrace.reports.table_files import write_table
    from kerntrace.reports.terminal import new_console, say

    coverage, console = Coverage(survey), new_console(stderr=True)
    rows = write_table(coverage, name, output, selection)
    for note in notes_of(coverage):
        say(console, f"Note: {note}.")
    size = format_size(output.stat().st_size)
    say(console, f"Wrote {output} ({size}), with {counted(rows, 'row')} of {name}.")


def export_and_report(
    survey: Survey,
    label: str | None,
    output: Path,
    selection: Selection,
    already_said: frozenset[str] = frozenset(),
) -> None:
    """`label` names the recording. With none, the trace is only a passing file."""
    from kerntrace.analysis.details import Analysis
    from kerntrace.perfetto.writer import write_perfetto
    from kerntrace.reports.summary import prepare_short, show_short
    from kerntrace.reports.terminal import new_console, say

    analysis = Analysis(survey)
    with meanwhile(lambda: prepare_short(analysis)):  # which raises again below, if it fails
        left_out = write_perfetto(analysis.figures.coverage, output, selection)
    show_short(console := new_console(stderr=True), analysis, left_out, already_said)
    if label:
        size = format_size(output.stat().st_size)
        advice = "Open it with `kerntrace open`, or at https://ui.perfetto.dev"
        say(console, f"Wrote {output} ({size}) from {label}. {advice}")
