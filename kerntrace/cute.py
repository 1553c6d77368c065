"""Markers for CuTe DSL kernels. They compile to nothing unless the program is traced.

import kerntrace.cute as kt

@cute.kernel
def kernel(...):
    for k in cutlass.range(steps):
        with kt.range("step", k):
            ...
    kt.mark("stored")

A name is a string. A payload or a value is one number, and a key is an integer.
"""

from __future__ import annotations

from typing import Any

from kerntrace.frontends.cute import callers_place, emit
from kerntrace.recording.sites import Kind

__all__ = [  # and `range`, which must not hide the built-in
    "async_begin",
    "async_end",
    "begin",
    "counter",
    "end",
    "flow_in",
    "flow_out",
    "mark",
    "role",
]


def begin(name: str, payload: Any = None) -> None:
    """Begin a range, which lasts until `end` is called with the same name."""
    emit(Kind.BEGIN, name, payload, callers_place())


def end(name: str) -> None:
    """End the range of this name."""
    emit(Kind.END, name, None, callers_place())


def mark(name: str, payload: Any = None) -> None:
    """Record an instant."""
    emit(Kind.MARK, name, payload, callers_place())


def async_begin(name: str, key: Any) -> None:
    """Begin a range that may overlap others, or end in another warp of the block."""
    emit(Kind.ASYNC_BEGIN, name, key, callers_place())


def async_end(name: str, key: Any) -> None:
    """End the async range of this name and key."""
    emit(Kind.ASYNC_END, name, key, callers_place())


def flow_out(name: str, key: Any) -> None:
    """Start an arrow to wherever the block calls `flow_in` with the same name and key."""
    emit(Kind.FLOW_OUT, name, key, callers_place())


def flow_in(name: str, key: Any) -> None:
    """End the arrow of this name and key."""
    emit(Kind.FLOW_IN, name, key, callers_place())


def counter(name: str, value: Any) -> None:
    """Add a sample to a counter's track."""
    emit(Kind.COUNTER, name, value, callers_place())


def role(name: str) -> None:
    """Label this warp in the trace, and group it in the summary."""
    emit(Kind.ROLE, name, None, callers_place())


class range:
    """A range that lasts as long as a `with` block."""

    def __init__(self, name: str, payload: Any = None) -> None:
        self._name, self._payload, self._place = name, payload, callers_place()

    def __enter__(self) -> None:
        emit(Kind.BEGIN, self._name, self._payload, self._place)

    def __exit__(self, *_: object) -> None:
        emit(Kind.END, self._name, None, self._place)
