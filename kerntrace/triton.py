"""Markers for `@triton.jit` functions. They compile to nothing unless the kernel is traced.

import kerntrace.triton as kt

@triton.jit
def kernel(...):
    for k in range(steps):
        with kt.range("step", k):
            ...
    kt.mark("stored")

A name is a string literal. A payload is one number: a constant, or a scalar of any type.
"""

from __future__ import annotations

from typing import Any

from kerntrace.frontends.triton import declare_builtins, emit
from kerntrace.recording.sites import Kind

__all__ = ["begin", "end", "mark"]  # and `range`, which must not hide the built-in


def begin(name: str, payload: Any = None, _semantic: Any = None) -> None:
    """Begin a range, which lasts until `end` is called with the same name."""
    emit(Kind.BEGIN, name, payload, _semantic)


def end(name: str, _semantic: Any = None) -> None:
    """End the range of this name."""
    emit(Kind.END, name, None, _semantic)


def mark(name: str, payload: Any = None, _semantic: Any = None) -> None:
    """Record an instant."""
    emit(Kind.MARK, name, payload, _semantic)


class range:
    """A range that lasts as long as a `with` block."""

    def __init__(self, name: str, payload: Any = None, _semantic: Any = None) -> None:
        self._name, self._payload, self._semantic = name, payload, _semantic

    def __enter__(self) -> None:
        begin(self._name, self._payload, self._semantic)

    def __exit__(self, *_: object) -> None:
        end(self._name, self._semantic)


declare_builtins(begin, end, mark, range)
