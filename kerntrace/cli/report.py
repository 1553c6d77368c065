"""`kerntrace report`"""

from __future__ import annotations

import functools
from pathlib import Path

import click

from kerntrace.cli import options
from kerntrace.cli.reading import open_survey, start_lean
from kerntrace.common.files import check_output, write_file
from kerntrace.common.units import escaped, format_size


@click.command(
    "report", epilog="Example: kerntrace report main.ktrace branch.ktrace -o change.html"
)
@click.argument("recording", type=click.Path(path_type=Path))
@click.argument("other", type=click.Path(path_type=Path), required=False)
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path),
    metavar="OUT.html",
    help="Where to write the page. [default: beside the recording]",
)
@click.option(
    "--source",
    "folder",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    metavar="FOLDER",
    help="Read source that a recording lacks from this folder.",
)
@click.option("--no-source", is_flag=True, help="Put no source code on the page.")
@options.ui_option
def report_command(
    recording: Path,
    other: Path | None,
    output: Path | None,
    folder: Path | None,
    no_source: bool,
    ui: str,
) -> None:
    """Write one page that works offline, from the ranked kernels down to their lines.

    With OTHER, it shows the two recordings side by side. Needs no GPU.
    """
    paths = [recording, other] if other else [recording]
    if output is None and other:
        raise click.UsageError("name the page of two recordings with -o")
    output = output or recording.parent / f"{recording.stem}.html"
    if output.suffix not in (".html", ".htm"):
        raise click.BadParameter("a page's name ends in .html", param_hint="'-o'")
    if folder and no_source:
        raise click.UsageError("give either --source or --no-source")
    check_output(output, *paths)

    start_lean()
    from kerntrace.analysis.details import Analysis
    from kerntrace.cli.embedding import embed_trace
    from kerntrace.cli.serving import origin_of
    from kerntrace.reports.page.contents import describe_recording
    from kerntrace.reports.page.document import as_html
    from kerntrace.reports.page.listings import Listings

    origin_of(ui)  # so that a bad address is refused before any work
    surveys, recordings = [open_survey([path]) for path in paths], []
    for name, survey in zip(_tell_apart(paths), surveys, strict=True):
        analysis, listings = Analysis(survey), Listings(survey, not no_source, folder)
        embed = functools.partial(embed_trace, analysis.figures.coverage, ui)
        recordings.append(describe_recording(name, analysis, listings, embed))
    write_file(output, page := as_html(recordings))
    holds = "some" if any(each["texts"] for each in recordings) else "no"
    click.echo(
        escaped(f"Wrote {output} ({format_size(len(page))}), with {holds} source code."), err=True
    )


def _tell_apart(paths: list[Path]) -> list[str]:
    """Folders stay off the page unless they are needed."""
    names = [path.name for path in paths]
    return names if len(set(names)) == len(names) else list(map(str, paths))
