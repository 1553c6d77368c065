"""`kerntrace export`"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from kerntrace.cli import options
from kerntrace.files import check_output
from kerntrace.filters import Spans, Wanted
from kerntrace.units import format_size

if TYPE_CHECKING:
    from kerntrace.trace.recording import Recording


@click.command("export", epilog="Example: kerntrace export script.ktrace --launches 7 -o 7.pftrace")
@click.argument("recordings", nargs=-1, required=True, type=click.Path(path_type=Path))
@options.trace_option
@options.list_option("--launches", "Draw the warps of only these launches, as in 0-3,8,100-.")
@options.kernel_option("Draw the warps of")
@options.list_option("--sms", "Draw only these SMs.")
@options.max_slices_option
def export_command(
    recordings: tuple[Path, ...],
    output: Path | None,
    launches: Spans,
    kernels: tuple[str, ...],
    sms: Spans,
    max_slices: int,
) -> None:
    """Turn RECORDINGS into one Perfetto trace. Needs no GPU.

    The trace goes beside the recording, unless -o says otherwise. The summary covers the whole
    recording, whatever is drawn.
    """
    from kerntrace.trace.merge import read_recordings

    if output is None and len(recordings) > 1:
        raise click.UsageError("name the merged trace with -o")
    output = output or recordings[0].with_suffix(".pftrace")
    check_output(output, *recordings)
    label = str(recordings[0]) if len(recordings) == 1 else f"{len(recordings)} recordings"
    wanted = Wanted(launches, kernels, sms, max_slices)
    export_and_report(read_recordings(recordings), label, output, wanted)


def export_and_report(
    recording: Recording,
    label: str,
    output: Path,
    wanted: Wanted,
    already_said: frozenset[str] = frozenset(),
) -> None:
    from rich.console import Console

    from kerntrace.export.perfetto import write_perfetto
    from kerntrace.export.terminal import plain

    summary = write_perfetto(recording, output, wanted)
    console = Console(stderr=True, highlight=False)
    summary.show(console, already_said)
    console.print(
        plain(
            f"Wrote {output} ({format_size(output.stat().st_size)}) from {label}. "
            "Open it at https://ui.perfetto.dev"
        ),
        soft_wrap=True,
    )
