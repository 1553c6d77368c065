"""Markers for TileLang kernels. They compile to nothing unless the kernel is traced.

import kerntrace.tilelang as kt

with T.Kernel(...):
    for k in T.Pipelined(steps, num_stages=3):
        with kt.range("step", k):
            ...
    kt.mark("stored")

A name is a string. A payload or a value is one number, and a key is an integer.
"""

from __future__ import annotations

from typing import Any

import tilelang  # noqa: F401 - first, as that may load the front end, which must not be half done

from kerntrace.frontends.tilelang_markers import emit, place_being_built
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
    emit(Kind.BEGIN, name, payload)


def end(name: str) -> None:
    """End the range of this name."""
    emit(Kind.END, name)


def mark(name: str, payload: Any = None) -> None:
    """Record an instant."""
    emit(Kind.MARK, name, payload)


def async_begin(name: str, key: Any) -> None:
    """Begin a range that may overlap others, or end in another warp of the block."""
    emit(Kind.ASYNC_BEGIN, name, key)


def async_end(name: str, key: Any) -> None:
    """End the async range of this name and key."""
    emit(Kind.ASYNC_END, name, key)


def flow_out(name: str, key: Any) -> None:
    """Start an arrow to wherever the block calls `flow_in` with the same name and key."""
    emit(Kind.FLOW_OUT, name, key)


def flow_in(name: str, key: Any) -> None:
    """End the arrow of this name and key."""
    emit(Kind.FLOW_IN, name, key)


def counter(name: str, value: Any) -> None:
    """Add a sample to a counter's track."""
    emit(Kind.COUNTER, name, value)


def role(name: str) -> None:
    """Label this warp in the trace, and group it in the summary."""
    emit(Kind.ROLE, name)


class range:
    """A range that lasts as long as a `with` block."""

    def __init__(self, name: str, payload: Any = None) -> None:
        self._name, self._payload, self._place = name, payload, place_being_built()

    def __enter__(self) -> None:
        begin(self._name, self._payload)

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if error is None or not issubclass(error, Exception):  # `break` is a BaseException
            emit(Kind.END, self._name, place=self._place)
