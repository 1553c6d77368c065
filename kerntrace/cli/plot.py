"""`kerntrace plot`"""

from __future__ import annotations

import re
from pathlib import Path

import click

from kerntrace.cli.reading import open_survey, start_lean
from kerntrace.common.files import check_output
from kerntrace.errors import KerntraceError


@click.command("plot", epilog="Example: kerntrace plot gemm.ktrace -o gemm.png --block 3,1")
@click.argument("recording", type=click.Path(path_type=Path))
@click.option("-o", "--output", type=click.Path(path_type=Path), help="A .png or .svg to write.")
@click.option(
    "--launch",
    type=click.IntRange(min=0),
    metavar="N",
    help="[default: the last of the kernel with the most warp time]",
)
@click.option("--block", metavar="X[,Y[,Z]]", help="[default: the slowest]")
def plot_command(
    recording: Path, output: Path | None, launch: int | None, block: str | None
) -> None:
    """Draw one block's warps, and all SMs, for a launch. Needs the extra plot, and no GPU."""
    start_lean()
    from kerntrace.analysis.coverage import Coverage
    from kerntrace.analysis.notes import notes_of
    from kerntrace.reports.plot import plot
    from kerntrace.reports.terminal import new_console, say

    output = output or recording.with_suffix(".png")
    if output.suffix not in (".png", ".svg"):
        raise KerntraceError(f"a plot's name ends in .png or .svg, unlike {output}")
    if block is not None and not re.fullmatch(r"[0-9]{1,10}(,[0-9]{1,5}){0,2}", block):
        raise KerntraceError(f"{block!r} is not a block; write one like 7 or 3,1")
    check_output(output, recording)
    x, y, z, *_ = *map(int, (block or "0").split(",")), 0, 0
    coverage, console = (
        Coverage(open_survey([recording], checks_all=False)),
        new_console(stderr=True),
    )
    drawn = plot(coverage, output, launch, (x, y, z) if block else None)
    for line in (
        *(f"Note: {note}." for note in notes_of(coverage)),
        f"Wrote {output}: {drawn}.",
    ):
        say(console, line)
