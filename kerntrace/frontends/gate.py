"""Asks client/helper/gate.c which launches `kerntrace run` wants probed."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
from collections.abc import Callable

from kerntrace.protocol import HELPER_VARIABLE, TURNS_VARIABLE


def gives_turns() -> bool:
    return TURNS_VARIABLE in os.environ


def admits(kernel_id: int, blocks: int, stream: int, control: int = 0) -> bool:
    """Ask once for each launch, as this also counts it, and gives it its turn at `control`."""
    admit = _admit()
    return admit is None or bool(admit(kernel_id, blocks, stream, control))


@functools.cache
def _admit() -> Callable[[int, int, int, int], int] | None:
    if path := os.environ.get(HELPER_VARIABLE):
        with contextlib.suppress(OSError):
            zero = ctypes.c_uint64(0)
            ctypes.CDLL(path).kerntrace_admit(0, zero, None, zero)  # waits for the table
            # This one keeps the GIL: beside a busy thread, getting it back takes milliseconds.
            admit = ctypes.PyDLL(path).kerntrace_admit
            admit.argtypes = ctypes.c_uint32, ctypes.c_uint64, ctypes.c_void_p, ctypes.c_uint64
            return admit
    return None
