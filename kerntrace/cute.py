"""Markers for CuTe DSL kernels. They compile to nothing unless the program is traced.

import kerntrace.cute as kt

@cute.kernel
def kernel(...):
    for k in cutlass.range(steps):
        with kt.range("step", k):
            ...
    kt.mark("stored")

A name is a string. A payload is one number: a constant, or a scalar of any type.
"""

from __future__ import annotations

from typing import Any

from kerntrace.frontends.cute import callers_place, emit
from kerntrace.recording.sites import Kind

__all__ = ["begin", "end", "mark"]  # and `range`, which must not hide the built-in


def begin(name: str, payload: Any = None) -> None:
    """Begin a range, which lasts until `end` is called with the same name."""
    emit(Kind.BEGIN, name, payload, callers_place())


def end(name: str) -> None:
    """End the range of this name."""
    emit(Kind.END, name, None, callers_place())


def mark(name: str, payload: Any = None) -> None:
    """Record an instant."""
    emit(Kind.MARK, name, payload, callers_place())


class range:
    """A range that lasts as long as a `with` block."""

    def __init__(self, name: str, payload: Any = None) -> None:
        self._name, self._payload, self._place = name, payload, callers_place()

    def __enter__(self) -> None:
        emit(Kind.BEGIN, self._name, self._payload, self._place)

    def __exit__(self, *_: object) -> None:
        emit(Kind.END, self._name, None, self._place)
