"""`kerntrace demo`"""

from __future__ import annotations

import sys
from pathlib import Path

import click

from kerntrace.cli.compile import compile_and_report
from kerntrace.cli.export import export_and_report
from kerntrace.cli.options import trace_option
from kerntrace.cli.reading import open_survey
from kerntrace.common.files import PACKAGE_DIR, check_output, write_file
from kerntrace.compiler.options import DEFAULT_ARCH
from kerntrace.config import RunSettings, Selection
from kerntrace.supervisor.script import exit_like

_DEMO = PACKAGE_DIR / "demo"


@click.command("demo", epilog="Example: kerntrace demo -o attention.pftrace")
@trace_option
def demo_command(output: Path | None) -> None:
    """Trace a bundled attention kernel, into demo.pftrace and demo.ktrace.

    With no GPU, it compiles the kernel and exports a recording that was made on one.
    """
    from kerntrace.cli.tracing import trace_command
    from kerntrace.device import driver
    from kerntrace.errors import MissingToolError

    output = output or Path("demo.pftrace")
    obstacle = driver.why_no_cupy_kernels()
    if not obstacle:
        exit_like(
            trace_command([sys.executable, str(_DEMO / "attention.py")], output, RunSettings())[0]
        )

    bundled, recording = _DEMO / "attention.ktrace", output.with_suffix(".ktrace")
    for path in (output, recording):
        check_output(path, bundled)
    try:
        compile_and_report(_DEMO / "attention.cu", DEFAULT_ARCH, (), off=False)
        done = "It was compiled here, but not run"
    except MissingToolError as error:
        done = f"It was not compiled either: {error}"
    write_file(recording, bundled.read_bytes())
    survey = open_survey([recording])
    export_and_report(survey, str(recording), output, Selection())
    (source,) = survey.recording.sources.values()
    click.echo(
        f"\nNo GPU can run the kernel here ({obstacle}). {done}.\nThis trace comes from a "
        f"recording that is bundled with kerntrace, made on a real {source.device_name}.",
        err=True,
    )
