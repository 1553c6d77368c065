"""Talks to activity.c inside a traced process."""

from __future__ import annotations

import ctypes
import functools
import os
from pathlib import Path
from typing import Any

from kerntrace.device.helper import is_ours, loads

INJECTION_VARIABLE = "CUDA_INJECTION64_PATH"


def why_taken() -> str:
    taken = os.environ.get(INJECTION_VARIABLE)
    return (
        f"another tool has it, through {INJECTION_VARIABLE}" if taken and not is_ours(taken) else ""
    )


@functools.cache
def find_library() -> str:
    """Where CUPTI is, or nothing."""
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        return str(load_nvidia_dynamic_lib("cupti").abs_path or "")
    except (ImportError, RuntimeError, ValueError, OSError):
        return ""


@functools.cache
def _helper() -> Any:
    path = os.environ.get(INJECTION_VARIABLE, "")
    if not is_ours(path) or not loads(Path(path)):
        return None
    helper = ctypes.CDLL(path)
    helper.kerntrace_stream_id.restype = ctypes.c_int64
    helper.kerntrace_stream_id.argtypes = ctypes.c_void_p, ctypes.c_void_p
    return helper


def is_injected() -> bool:
    return _helper() is not None


def flush() -> None:
    if helper := _helper():
        helper.kerntrace_flush()


def set_paused(paused: bool) -> None:
    if helper := _helper():
        helper.kerntrace_pause(paused)


def step_aside(reason: str) -> None:
    """The GPU must be idle."""
    if helper := _helper():
        helper.kerntrace_step_aside(reason.encode())


def stream_id(context: int, stream: int) -> int | None:
    found = _helper().kerntrace_stream_id(context, stream) if _helper() else -1
    return None if found < 0 else int(found)
