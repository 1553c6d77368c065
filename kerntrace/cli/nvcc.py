"""`kerntrace nvcc`, and `kerntrace-nvcc`"""

from __future__ import annotations

import os
import sys

import click

from kerntrace import protocol
from kerntrace.common.messages import print_warning
from kerntrace.common.units import escaped
from kerntrace.config import Auto
from kerntrace.errors import KerntraceError, explain


@click.command(
    "nvcc",
    context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False},
    add_help_option=False,
    epilog="Example: kerntrace nvcc --auto -arch=sm_90a gemm.cu -o gemm && kerntrace run ./gemm",
)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
@click.pass_context
def nvcc_command(context: click.Context, arguments: tuple[str, ...]) -> None:
    """Stand in for nvcc, and build kernels that record under `kerntrace run`.

    It takes nvcc's own ARGUMENTS, and --auto[=warps] to trace kernels that have no markers. For a
    build system that wants a single path, there is kerntrace-nvcc.
    """
    if arguments in ((), ("-h",), ("--help",)):
        click.echo(context.get_help())
        return
    sys.exit(_build(list(arguments)))


def main() -> None:
    try:
        sys.exit(_build(sys.argv[1:]))
    except (KerntraceError, OSError, MemoryError) as error:
        sys.exit(f"kerntrace-nvcc: {escaped(explain(error))}")


def _build(arguments: list[str]) -> int:
    from kerntrace.compiler.nvcc.build import build_like_nvcc
    from kerntrace.compiler.nvcc.steps import find_nvcc

    config = protocol.inherited_config()
    own = [word for word in arguments if word.partition("=")[0] == "--auto"]
    if own:
        config = config.with_auto(Auto.parse(own[-1].partition("=")[2] or True))
    status = build_like_nvcc(
        find_nvcc(), [word for word in arguments if word not in own], config, _warn
    )
    return status if status >= 0 else 128 - status


def _warn(text: str) -> None:
    """A build under `kerntrace run` may have its output hidden."""
    if address := os.environ.get(protocol.SOCKET_VARIABLE):
        from kerntrace.client.remote import RemoteRecorder

        RemoteRecorder(address).warn(text)
    else:
        print_warning(text)
