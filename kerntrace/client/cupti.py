"""Talks to helper/activity.c, which the driver has loaded into this process."""

from __future__ import annotations

import ctypes
import functools
import os
from typing import Any

from kerntrace import protocol


@functools.cache
def _helper() -> Any:
    path = os.environ.get(protocol.INJECTION_VARIABLE, "")
    if not protocol.is_helper(path) or not os.path.exists(path):
        return None
    helper = ctypes.CDLL(path)
    helper.kerntrace_stream_id.restype = ctypes.c_int64
    helper.kerntrace_stream_id.argtypes = ctypes.c_void_p, ctypes.c_void_p
    helper.kerntrace_cupti_file.restype = ctypes.c_char_p
    return helper


def is_injected() -> bool:
    return _helper() is not None


def watching_flag() -> ctypes.c_int:
    """The helper's own variable, which is set while it records the work that is queued."""
    helper = _helper()
    return ctypes.c_int.in_dll(helper, "kerntrace_is_watching") if helper else ctypes.c_int()


def flush() -> None:
    if helper := _helper():
        helper.kerntrace_flush()


def finish() -> None:
    if helper := _helper():
        helper.kerntrace_finish()


def set_paused(paused: bool) -> None:
    if helper := _helper():
        helper.kerntrace_pause(paused)


def step_aside(reason: str) -> None:
    """The GPU must be idle."""
    if helper := _helper():
        helper.kerntrace_step_aside(reason.encode())


def find_lines(foreign_files: ctypes.Array[ctypes.c_char_p]) -> bool:
    """Give this thread's operators their lines. The patterns must stay alive, and end with NULL."""
    return bool(_helper() and _helper().kerntrace_find_lines(foreign_files))


def file_in_use() -> bytes | None:
    """The copy of CUPTI that kerntrace has attached to this process, once CUDA has started."""
    return _helper().kerntrace_cupti_file() if _helper() else None


def stream_id(context: int, stream: int) -> int | None:
    found = _helper().kerntrace_stream_id(context, stream) if _helper() else -1
    return None if found < 0 else int(found)
