"""`kerntrace run`"""

from __future__ import annotations

import dataclasses
import importlib
import json
import os
import socket
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import click

from kerntrace.cli import options
from kerntrace.cli.export import export_and_report
from kerntrace.errors import KerntraceError
from kerntrace.files import check_output
from kerntrace.filters import DEFAULT_MAX_SLICES, EVERYTHING, Filter, Spans, Wanted
from kerntrace.host_clock import host_clock_ns
from kerntrace.runner import state
from kerntrace.runner.child import exit_like, running_script

if TYPE_CHECKING:
    from kerntrace.runner.supervisor import Supervisor

_LONGEST_SOCKET_FOLDER = 70  # a socket's whole path has 107 bytes at most


@dataclass(frozen=True)
class Settings:
    ring_size: int | None = None
    only: Filter = EVERYTHING
    paused: bool = False
    cupti: bool = True
    max_size: int = options.DEFAULT_CAP
    max_slices: int = DEFAULT_MAX_SLICES


@click.command(
    "run",
    cls=options.WithAuto,
    context_settings=options.SCRIPT_SETTINGS,
    epilog="Example: kerntrace run -o gemm.pftrace gemm.py --size 4096",
)
@options.trace_option
@options.auto_option
@options.kernel_option("Record")
@options.list_option("--blocks", "Record only these blocks, as in 0-3,8,100-. x counts fastest.")
@options.list_option("--sms", "Record only on these SMs.")
@click.option("--paused", is_flag=True, help="Record nothing until kerntrace.resume().")
@click.option("--no-cupti", is_flag=True, help="Leave out untraced kernels, copies and calls.")
@options.ring_size_option
@options.max_size_option
@options.max_slices_option
@options.script_argument
@options.script_arguments
def run_command(
    output: Path | None,
    auto: str,
    kernels: tuple[str, ...],
    blocks: Spans,
    sms: Spans,
    paused: bool,
    no_cupti: bool,
    ring_size: int | None,
    max_size: int,
    max_slices: int,
    script: str,
    args: tuple[str, ...],
) -> None:
    """Run SCRIPT as python would, and trace its kernels' markers, or their waits.

    Writes SCRIPT's name with .pftrace in the current folder, and the raw recording beside it with
    .ktrace. Exits as the script does.
    """
    output = output or Path(f"{Path(script).resolve().stem}.pftrace")
    only = Filter(kernels, blocks, sms, auto)
    settings = Settings(ring_size, only, paused, not no_cupti, max_size, max_slices)
    exit_like(trace_script([script, *args], output, settings))


def trace_script(command: Sequence[str], output: Path, settings: Settings) -> int:
    recording = output.with_suffix(".ktrace")
    for path in (output, recording):
        check_output(path, Path(command[0]))
    is_short = len(os.fsencode(tempfile.gettempdir())) < _LONGEST_SOCKET_FOLDER
    # Only its owner can enter the folder, so only the user's own processes reach the socket.
    private = tempfile.TemporaryDirectory(prefix="kerntrace-", dir=None if is_short else "/tmp")
    with private as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(os.path.join(folder, "socket"))
        listener.listen()
        variables, no_cupti = _variables(settings, listener.getsockname(), Path(folder))
        origin_ns = host_clock_ns()
        with running_script(command, variables) as script, listener:
            # All this loads while the script is starting, rather than before or after it.
            from kerntrace.device import driver
            from kerntrace.runner.activity_feed import without_cupti
            from kerntrace.runner.supervisor import Supervisor
            from kerntrace.trace.writer import RecordingWriter

            writer = RecordingWriter(
                recording.absolute(), command, settings.only, settings.max_size, origin_ns
            )
            supervisor = Supervisor(listener, writer, settings.ring_size)
            if no_cupti:
                supervisor.note(without_cupti(no_cupti))
            if settings.paused:
                supervisor.note("nothing was recorded until the script called kerntrace.resume()")
            no_gpu = driver.why_no_gpu()
            importlib.import_module("kerntrace.export.perfetto")
            status = script.wait()
            supervisor.stop(status)

    has_data = writer.has_records or writer.has_activity
    try:
        if writer.failure:
            raise KerntraceError(f"cannot write {recording}: {writer.failure.strerror}")
        if has_data:
            wanted = Wanted(max_slices=settings.max_slices)
            export_and_report(recording, output, wanted, frozenset(supervisor.warnings))
    except (KerntraceError, OSError) as error:
        later = f" Later, try: kerntrace export {recording}" if has_data else ""
        click.echo(f"kerntrace: no trace was written: {error}.{later}", err=True)
        return status or 1

    if not writer.has_records:
        reason = (
            f"there is no GPU to trace ({no_gpu})"
            if no_gpu
            else _why_no_warps(supervisor, settings)
        )
        what = "the trace has no warps" if has_data else "no trace was written"
        earlier = f" {output} is from an earlier run." if output.exists() and not has_data else ""
        click.echo(f"kerntrace: {what}: {reason}.{earlier}", err=True)
    return status


def _variables(settings: Settings, address: str, folder: Path) -> tuple[dict[str, str], str]:
    """What to tell the script's processes, and why they will not use CUPTI, if they will not."""
    from kerntrace.device import cupti

    variables = {
        state.SOCKET_VARIABLE: address,
        state.FILTER_VARIABLE: json.dumps(dataclasses.astuple(settings.only)),
    }
    if settings.paused:
        variables[state.PAUSED_VARIABLE] = "1"
    if not settings.cupti:
        return variables, "--no-cupti was given"
    try:
        return variables | {cupti.INJECTION_VARIABLE: str(cupti.build_helper(folder))}, ""
    except (KerntraceError, OSError) as error:
        return variables, str(error)


def _why_no_warps(supervisor: Supervisor, settings: Settings) -> str:
    only = settings.only
    if settings.paused and not supervisor.has_resumed:
        return "--paused was given, and the script never called kerntrace.resume()"
    if supervisor.modules.modules():
        if str(only):
            return f"no warp that was launched fits {only}; widen that"
        unless = " except during a pause" * supervisor.has_paused
        return f"kernels were instrumented, but none was launched{unless}"
    if supervisor.left_out:
        names = ", ".join(sorted(supervisor.left_out)[:10])
        return f"no kernel fits {Filter(only.kernels)}; those that could be traced include {names}"
    if supervisor.warnings:
        return "no kernel could be traced, for the reasons above"
    if only.auto:
        return "the script compiled no kernel from source, with CuPy, Triton or Numba"
    return (
        "the script compiled no kernel with markers. Try --auto, or add `#include <kerntrace.cuh>` "
        'and a KT_RANGE("name") to a kernel'
    )
