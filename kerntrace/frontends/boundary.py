"""Talks to client/boundary/ from within a traced process."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

from kerntrace.protocol import BOUNDARY_VARIABLE, DRIVER_NAME, PROBES_ALL_VARIABLE

LAUNCHES, MODULES = 1, 2


@functools.cache
def _boundary() -> Any:
    if folder := os.environ.get(BOUNDARY_VARIABLE):
        with contextlib.suppress(OSError):  # the run may have ended
            # Its functions only set flags, and keep the GIL, as some are called at each launch.
            return ctypes.PyDLL(os.path.join(folder, DRIVER_NAME))
    return None


def is_present() -> bool:
    return BOUNDARY_VARIABLE in os.environ


def probes_all() -> bool:
    """Whether it takes each kernel that no front end has probed."""
    return PROBES_ALL_VARIABLE in os.environ


def set_paused(paused: bool) -> None:
    if boundary := _boundary():
        boundary.kerntrace_pause(paused)


def adopt(module: int, symbol: str, kernel_id: int, control: int, original: int | None) -> None:
    """Have it put a probed kernel's launches through the gate. `original` takes its arguments."""
    _adopt(module, symbol.encode(), kernel_id, control, original)


def adopt_in_graphs(function: int, kernel_id: int, control: int, original: int | None) -> None:
    """The same for one whose other launches the caller gates."""
    _adopt(function, None, kernel_id, control, original)


def _adopt(*arguments: int | bytes | None) -> None:
    if boundary := _boundary():
        function, pointer = boundary.kerntrace_adopt, ctypes.c_void_p
        function.argtypes = pointer, ctypes.c_char_p, ctypes.c_uint, ctypes.c_uint64, pointer
        function(*arguments)


@contextlib.contextmanager
def hands_off(what: int) -> Iterator[None]:
    """This thread's LAUNCHES get no twins meanwhile, or the MODULES that it loads never do."""
    boundary = _boundary()
    before = boundary and boundary.kerntrace_hands_off(what)
    try:
        yield
    finally:
        if boundary:
            boundary.kerntrace_hands_off(before)


def call_hands_off(launch: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    """Like `hands_off(LAUNCHES)`, at less cost for each launch."""
    if not (boundary := _boundary()):
        return launch(*arguments, **keywords)
    before = boundary.kerntrace_hands_off(LAUNCHES)
    try:
        return launch(*arguments, **keywords)
    finally:
        boundary.kerntrace_hands_off(before)
