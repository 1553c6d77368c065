"""Puts client/boundary/ in front of the driver, for the processes of one run."""

from __future__ import annotations

import ctypes
import os
from pathlib import Path

from kerntrace.common.files import native_library
from kerntrace.errors import DeviceError
from kerntrace.protocol import BOUNDARY_LIBRARY, DRIVER_NAME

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
