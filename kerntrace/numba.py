"""Markers for Numba's `@cuda.jit` functions. They compile to nothing unless the kernel is traced.

import kerntrace.numba as kt

@cuda.jit
def kernel(...):
    kt.begin("step", k)
    ...
    kt.end("step")
    kt.mark("stored")

A name is a string literal. A payload is a bool, an integer or a float.
"""

from __future__ import annotations

from typing import Any

from kerntrace.frontends.numba import intrinsic, type_marker
from kerntrace.recording.sites import Kind

__all__ = ["begin", "end", "mark"]


@intrinsic
def begin(_: Any, name: Any, payload: Any = None) -> Any:
    """Begin a range, which lasts until `end` is called with the same name."""
    return type_marker(Kind.BEGIN, name, payload)


@intrinsic
def end(_: Any, name: Any) -> Any:
    """End the range of this name."""
    return type_marker(Kind.END, name)


@intrinsic
def mark(_: Any, name: Any, payload: Any = None) -> Any:
    """Record an instant."""
    return type_marker(Kind.MARK, name, payload)
