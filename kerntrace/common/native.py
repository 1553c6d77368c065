"""Calls the C loops over records. They run without Python's lock."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from kerntrace.common.arrays import Array
from kerntrace.common.files import native_library
from kerntrace.common.native_build import LIBRARY


@functools.cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL(str(native_library(LIBRARY)))


def call(name: str, *arguments: Array | int, returns: Any = None) -> Any:
    """Every argument is passed in 64 bits: a number as it is, and an array as its address."""
    words = (address_of(each) if isinstance(each, np.ndarray) else int(each) for each in arguments)
    return _function(name, len(arguments), returns)(*words)


def address_of(array: Array) -> int:
    assert array.flags.c_contiguous
    return int(array.ctypes.data)


@functools.cache
def _function(name: str, arguments: int, returns: Any) -> Callable[..., Any]:
    return ctypes.CFUNCTYPE(returns, *[ctypes.c_int64] * arguments)((name, library()))
