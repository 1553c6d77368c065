"""`kerntrace open`"""

from __future__ import annotations

from pathlib import Path

import click

from kerntrace.cli.options import PERFETTO_PORT, ui_option
from kerntrace.cli.reading import open_survey


@click.command("open", epilog="Example: kerntrace open script.pftrace")
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--no-browser", is_flag=True, help="Only print the link.")
@ui_option
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=PERFETTO_PORT,
    metavar="N",
    help="The port to serve on. The UI always asks for 9001, so another needs forwarding.",
)
def open_command(file: Path, no_browser: bool, ui: str, port: int) -> None:
    """Open a trace or a recording in Perfetto, at its last launch.

    FILE is served on loopback until the UI has fetched it. It is not uploaded.
    """
    import tempfile

    from kerntrace.cli.export import export_and_report
    from kerntrace.cli.serving import show_in_browser
    from kerntrace.config import Selection
    from kerntrace.perfetto.check import check_trace

    if file.suffix == ".pftrace":
        check_trace(file)
        show_in_browser(file, ui, port, launch=not no_browser)
        return
    with tempfile.TemporaryDirectory(prefix="kerntrace-") as folder:
        trace = Path(folder, file.with_suffix(".pftrace").name)
        export_and_report(open_survey([file]), None, trace, Selection())
        show_in_browser(trace, ui, port, launch=not no_browser)
