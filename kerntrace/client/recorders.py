"""This process's one recorder, its hooks in other libraries, and its log of host ranges."""

from __future__ import annotations

import functools
import importlib
import os
from pathlib import Path
from typing import TYPE_CHECKING

from kerntrace import protocol
from kerntrace.client import cupti, state
from kerntrace.client.host_log import HostLog
from kerntrace.client.remote import RemoteRecorder
from kerntrace.device import driver
from kerntrace.errors import INSTALL_HINT, InstrumentError, MissingToolError
from kerntrace.frontends import boundary, cupy
from kerntrace.frontends.streams import current_streams

if TYPE_CHECKING:
    from kerntrace.client.local import LocalRecorder


def _choose_recorder() -> RemoteRecorder | LocalRecorder:
    if address := os.environ.get(protocol.SOCKET_VARIABLE):
        return RemoteRecorder(address)
    from kerntrace.client.local import LocalRecorder

    return LocalRecorder()


recorder = _choose_recorder()
host_log = HostLog(recorder)


@functools.cache
def start_in_child(front_end: str) -> None:
    """Hook a library, once. This is called in the middle of its import."""
    try:
        importlib.import_module(f"kerntrace.frontends.{front_end}").install(recorder)
    except InstrumentError as error:
        recorder.warn(str(error))


def at_exit() -> None:
    if isinstance(recorder, RemoteRecorder):
        recorder.at_exit()


@functools.cache
def cupy_hook() -> cupy.Hook:
    try:
        importlib.import_module(cupy.COMPILER_MODULE)
    except ImportError as error:
        raise MissingToolError(f"CuPy cannot be imported; {INSTALL_HINT}") from error
    return cupy.install(recorder)


def flush(*, is_idle: bool) -> tuple[Path, int]:
    """Return the recording, and how much has been written once all that is known is in it."""
    host_log.flush()
    cupti.flush()
    return recorder.flush(is_idle=is_idle)


def set_paused(paused: bool) -> None:
    """Switch recording while the GPU is idle, so that no launch is recorded in part."""
    if driver.has_started() and any(driver.is_capturing(*each) for each in current_streams()):
        recorder.warn("pause() and resume() do nothing during a graph capture; call them outside")
        return
    driver.wait_for_gpus()
    cupti.set_paused(paused)
    boundary.set_paused(paused)
    recorder.set_paused(paused)
    state.is_paused = paused
    host_log.show_pause(paused)
