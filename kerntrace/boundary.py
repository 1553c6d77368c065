"""Puts client/boundary/ in front of the driver, and talks to it from within a traced process."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kerntrace.common.files import native_library
from kerntrace.errors import DeviceError
from kerntrace.protocol import BOUNDARY_LIBRARY, BOUNDARY_VARIABLE, DRIVER_NAME, PROBES_ALL_VARIABLE

LAUNCHES, MODULES = 1, 2
_REAL_NAME = "libkerntrace_driver.so"


class _Place(ctypes.Structure):
    _fields_ = (("file", ctypes.c_char_p), ("rest", ctypes.c_void_p * 3))


def set_up(folder: Path) -> Path:
    """Make a folder for the front of the loader's path."""
    if set(str(folder)) & set(":;$"):
        raise DeviceError(f"the loader cannot search {folder}; set TMPDIR to a plainer name")
    try:
        # A boundary lacks this function, so it is the real driver's within another run too.
        function = ctypes.CDLL(DRIVER_NAME).cuInit
    except (OSError, AttributeError):
        raise DeviceError("no NVIDIA driver was found") from None
    ctypes.CDLL(None).dladdr(function, ctypes.byref(place := _Place()))
    folder.mkdir()
    (folder / _REAL_NAME).symlink_to(os.path.realpath(os.fsdecode(place.file)))
    for name in (DRIVER_NAME, "libcuda.so"):
        (folder / name).symlink_to(native_library(BOUNDARY_LIBRARY))
    return folder


@functools.cache
def _boundary() -> Any:
    if folder := os.environ.get(BOUNDARY_VARIABLE):
        with contextlib.suppress(OSError):  # the run may have ended
            return ctypes.CDLL(os.path.join(folder, DRIVER_NAME))
    return None


def probes_all() -> bool:
    """Whether it takes each kernel that no front end has probed."""
    return PROBES_ALL_VARIABLE in os.environ


def set_paused(paused: bool) -> None:
    if boundary := _boundary():
        boundary.kerntrace_pause(paused)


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
