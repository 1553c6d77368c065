"""One traced run, from starting the command to its summary."""

from __future__ import annotations

import gc
import importlib
import os
import socket
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from kerntrace import protocol
from kerntrace.cli.export import export_and_report
from kerntrace.common.files import check_output, native_library
from kerntrace.common.host_clock import host_clock_ns
from kerntrace.common.messages import tell
from kerntrace.config import Auto, ProbeConfig, Route, RunSettings, Selection
from kerntrace.device import boundary, cupti
from kerntrace.errors import KerntraceError, explain
from kerntrace.supervisor.script import running_script

if TYPE_CHECKING:
    from kerntrace.decode.survey import Survey
    from kerntrace.supervisor.run_state import RunState

_LONGEST_SOCKET_FOLDER = 70  # a socket's whole path has 107 bytes at most
_LONGEST_TURN_SECONDS = 0.0002  # for which another thread may keep the drain waiting


def trace_command(command: Sequence[str], output: Path, settings: RunSettings) -> tuple[int, bool]:
    """Return the status to exit with, and whether a trace was written."""
    recording = output.with_suffix(".ktrace")
    named = (part for word in command for part in (word, word.partition("=")[2]))
    inputs = [Path(each) for each in named if os.path.exists(each)]
    for path in (output, recording):
        check_output(path, *inputs)
    is_short = len(os.fsencode(tempfile.gettempdir())) < _LONGEST_SOCKET_FOLDER
    # Only its owner can enter the folder, so only the user's own processes reach the socket.
    private = tempfile.TemporaryDirectory(prefix="kerntrace-", dir=None if is_short else "/tmp")
    with private as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(os.path.join(folder, "socket"))
        listener.listen()
        variables, no_cupti = _variables(settings, listener.getsockname())
        no_boundary = _stand_at_the_boundary(settings, Path(folder), variables)
        origin_ns = host_clock_ns()
        with running_script(command, variables) as script, listener:
            # All this loads while the script is starting, rather than before or after it.
            from kerntrace.device import driver
            from kerntrace.recording.writer import RecordingWriter
            from kerntrace.reports.terminal import with_progress
            from kerntrace.supervisor.activity_feed import without_cupti
            from kerntrace.supervisor.run_state import RunState
            from kerntrace.supervisor.server import Supervisor
            from kerntrace.supervisor.watch import Watch

            writer = RecordingWriter(
                recording.absolute(), command, settings.config, settings.max_size, origin_ns
            )
            usual_turn = sys.getswitchinterval()
            sys.setswitchinterval(_LONGEST_TURN_SECONDS)
            supervisor = Supervisor(listener, run := RunState(writer, settings))

            def show(survey: Survey) -> None:
                selection = Selection(max_slices=settings.max_slices)
                export_and_report(
                    survey, str(recording), output, selection, frozenset(run.warnings)
                )

            run.has_python |= command[0] == sys.executable
            if no_cupti:
                run.note(without_cupti(no_cupti))
            elif no_nvtx := cupti.why_taken(protocol.NVTX_VARIABLE):
                run.note(f"there are no NVTX ranges and no operators, as {no_nvtx}")
            if no_boundary and settings.config.auto is not Auto.OFF and not driver.why_no_gpu():
                run.note(f"kernels that come as machine code are not probed, as {no_boundary}")
            if settings.only_range:
                run.note(f"only what was inside a range like {settings.only_range!r} was recorded")
            elif settings.paused:
                run.note("nothing was recorded until the script called kerntrace.resume()")
            if settings.standby:
                run.note("only what came between one SIGUSR2 and the next was recorded")
                tell(f"standing by. To start recording, and to stop: kill -USR2 {os.getpid()}")
                if no_boundary and not driver.why_no_gpu():
                    run.warn(f"--standby cannot switch the rings, as {no_boundary}")
            no_gpu = driver.why_no_gpu()
            importlib.import_module("kerntrace.perfetto.writer")
            gc.freeze()  # going through all those modules would hold up the drain
            status = Watch(script, supervisor, show).wait()
            sys.setswitchinterval(usual_turn)
            supervisor.stop(status)

    has_data = writer.has_data
    if writer.failure:
        kept = "What came before is kept" if has_data else "No trace was written"
        tell(f"cannot write {recording}: {writer.failure.strerror}. {kept}")
        status = status or 1
    try:
        if has_data:
            show(supervisor.follower.finish(with_progress))
    except (KerntraceError, OSError, MemoryError) as error:
        tell(f"no trace was written: {explain(error)}. Later, try: kerntrace export {recording}")
        return status or 1, False

    if not writer.has_records and not writer.failure:
        reason = _why_no_warps(run, status, has_boundary=not no_boundary)
        reason = f"there is no GPU to trace ({no_gpu})" if no_gpu else reason
        what = "the trace has no warps" if has_data else "no trace was written"
        earlier = f". {output} is from an earlier run" if output.exists() and not has_data else ""
        tell(f"{what}: {reason}{earlier}")
    return status, has_data


def _variables(settings: RunSettings, address: str) -> tuple[dict[str, str], str]:
    """What to tell the script's processes, and why they will not use CUPTI, if they will not."""
    variables = {
        protocol.SOCKET_VARIABLE: address,
        **protocol.config_as_variable(settings.config),
    }
    if settings.paused:
        variables[protocol.PAUSED_VARIABLE] = "1"
    if settings.only_range:
        variables[protocol.RANGE_VARIABLE] = settings.only_range
    if str(settings.launches) or settings.launches.budget_percent:
        variables[protocol.CHOICE_VARIABLE] = "1"
    if settings.standby:
        variables[protocol.STANDBY_VARIABLE] = "1"
    no_cupti = cupti.why_taken() if settings.cupti else "--no-cupti was given"
    try:
        variables[protocol.HELPER_VARIABLE] = str(native_library(protocol.HELPER_LIBRARY))
    except KerntraceError as error:
        return variables, no_cupti or str(error)
    if settings.launches.may_sample:
        variables[protocol.TURNS_VARIABLE] = "1"
    if not no_cupti:
        variables[protocol.INJECTION_VARIABLE] = variables[protocol.HELPER_VARIABLE]
        if not cupti.why_taken(protocol.NVTX_VARIABLE):
            variables[protocol.NVTX_VARIABLE] = variables[protocol.HELPER_VARIABLE]
            if settings.operators:
                variables[protocol.OPERATORS_VARIABLE] = "1"
    return variables, no_cupti


def _stand_at_the_boundary(settings: RunSettings, folder: Path, variables: dict[str, str]) -> str:
    """Return why not, or nothing."""
    if settings.config.route is Route.PTX or settings.in_process:
        return f"{'--in-process' if settings.in_process else '--route ptx'} was given"
    try:
        variables[protocol.BOUNDARY_VARIABLE] = str(boundary.set_up(folder / "driver"))
    except (KerntraceError, OSError) as error:
        return explain(error)
    if settings.config.auto is not Auto.OFF:
        variables[protocol.PROBES_ALL_VARIABLE] = "1"
    return ""


def _why_no_warps(run: RunState, status: int, *, has_boundary: bool) -> str:
    config = run.settings.config
    if run.switch and not run.switch.was_ever_on:
        return "--standby was given, and no SIGUSR2 came"
    if run.settings.only_range and not run.has_resumed:
        return f"the script began no kerntrace.range that fits --range {run.settings.only_range!r}"
    if run.settings.paused and not run.has_resumed:
        return "--paused was given, and the script never called kerntrace.resume()"
    if run.modules.modules():
        if skip := run.settings.launches.skip:
            return f"no kernel with probes was launched more than {skip:,} times; lower --skip"
        if str(config):
            return f"no warp that was launched fits {config}; widen that"
        unless = " except during a pause" if run.has_paused else ""
        return f"kernels were instrumented, but none was launched{unless}"
    has_refusals = any("untraced" in warning for warning in run.warnings)
    if status and not has_refusals and not run.has_built_files:
        return "the script failed, or was ended, before it ran a kernel with probes"
    if run.expected_kernels and not has_refusals:
        return "the program has kernels with probes, but launched none in a way that kerntrace sees"
    if run.left_out:
        names, asked = ", ".join(sorted(run.left_out)[:10]), ProbeConfig(config.kernels)
        return f"no kernel fits {asked}; those that could be traced include {names}"
    if run.untouched and not (run.has_python or run.has_built_files):
        return (
            "no kernel could be traced, for the reasons above. For the PTX route, build your own "
            "with `kerntrace nvcc --auto` in place of nvcc"
        )
    if has_refusals or run.untouched:
        return "no kernel could be traced, for the reasons above"
    if run.has_built_files:
        return "what `kerntrace nvcc` built has no markers; add some, or add --auto to that build"
    if config.auto is Auto.OFF:
        return (
            "it ran no kernel with markers. Try --auto, or add `#include <kerntrace.cuh>` and a "
            'KT_RANGE("name") to a kernel'
        )
    if has_boundary:
        return "it launched no kernel in a way that kerntrace sees; `kerntrace doctor` may say why"
    if not run.has_python:
        return (
            "no kernel has probes; build the program with `kerntrace nvcc --auto` in place of nvcc"
        )
    return (
        "it ran no kernel that CuPy, Triton, torch.compile or Numba compiled. The PTX route can "
        "only time those that come as machine code, like JAX's and eager PyTorch's"
    )
