"""Asks client/helper/gate.c which launches are to be probed."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
from typing import Any

from kerntrace.common.files import native_library
from kerntrace.protocol import CHOICE_VARIABLE, HELPER_LIBRARY, HELPER_VARIABLE, TURNS_VARIABLE

_own: Any = None  # the helper, while a capture with a budget has given it a table


def gives_turns() -> bool:
    return TURNS_VARIABLE in os.environ


def was_asked_for() -> bool:
    """Whether the user has asked for launches to be left out."""
    return _own is not None or CHOICE_VARIABLE in os.environ


def may_leave_out() -> bool:
    return gives_turns() or was_asked_for()


def admits(kernel_id: int, blocks: int, stream: int, control: int = 0) -> bool:
    """Ask once for each launch, as this also counts it, and gives it its turn at `control`."""
    helper = _own or _runs_helper()
    return helper is None or bool(helper.kerntrace_admit(kernel_id, blocks, stream, control))


def use_table(descriptor: int) -> None:
    """In a process that has no `kerntrace run`. The descriptor is closed."""
    global _own
    with open(descriptor, "rb"):
        helper = _load(str(native_library(HELPER_LIBRARY)))
        helper.kerntrace_use_gate(descriptor)
    _own = helper


def drop_table() -> None:
    global _own
    helper, _own = _own, None
    helper.kerntrace_use_gate(-1)


@functools.cache
def _runs_helper() -> Any:
    if path := os.environ.get(HELPER_VARIABLE):
        with contextlib.suppress(OSError):
            zero = ctypes.c_uint64(0)
            ctypes.CDLL(path).kerntrace_admit(0, zero, None, zero)  # waits for the table
            return _load(path)
    return None


def _load(path: str) -> Any:
    """Its calls keep the GIL: beside a busy thread, getting that back takes milliseconds."""
    helper, word = ctypes.PyDLL(path), ctypes.c_uint64
    helper.kerntrace_admit.argtypes = ctypes.c_uint32, word, ctypes.c_void_p, word
    return helper
