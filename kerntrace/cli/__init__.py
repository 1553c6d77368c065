"""The `kerntrace` command. Each command imports what it needs only when it runs."""

from __future__ import annotations

from typing import Any

import click

from kerntrace import __version__
from kerntrace.cli.compile import compile_command
from kerntrace.cli.demo import demo_command
from kerntrace.cli.diff import diff_command
from kerntrace.cli.doctor import doctor_command
from kerntrace.cli.export import export_command
from kerntrace.cli.nvcc import nvcc_command
from kerntrace.cli.open import open_command
from kerntrace.cli.overhead import overhead_command
from kerntrace.cli.plot import plot_command
from kerntrace.cli.report import report_command
from kerntrace.cli.run import run_command
from kerntrace.cli.summary import summary_command
from kerntrace.common.messages import escape_what_the_locale_lacks
from kerntrace.common.units import escaped
from kerntrace.errors import KerntraceError, explain


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        escape_what_the_locale_lacks()
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (KerntraceError, OSError, MemoryError) as error:
            raise click.ClickException(escaped(explain(error))) from error


@click.group(
    cls=_Commands,
    commands=[
        *(run_command, open_command, summary_command, report_command, diff_command, plot_command),
        *(export_command, nvcc_command, compile_command, overhead_command, doctor_command),
        demo_command,
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="Example: kerntrace run script.py",
)
@click.version_option(__version__, prog_name="kerntrace")
def main() -> None:
    """See what happens inside your GPU kernels, warp by warp."""
