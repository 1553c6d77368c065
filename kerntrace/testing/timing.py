"""Repeats a launch from the same starting state, and times it with CUDA events."""

from __future__ import annotations

import functools
import random
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from kerntrace.common.arrays import Array
from kerntrace.common.files import INSTRUMENT_DIR

Launch = Callable[[], None]

_PAIRS_PER_ROUND = 8


def _as_bytes(array: Any) -> Any:
    """All the memory from an array's first element to its last, as kernels ignore strides."""
    import cupy

    reach = [
        (extent - 1) * stride for extent, stride in zip(array.shape, array.strides, strict=True)
    ]
    low, high = sum(min(each, 0) for each in reach), sum(max(each, 0) for each in reach)
    return cupy.ndarray(
        high - low + array.itemsize if array.size else 0, np.uint8, array.data + low
    )


class Workspace:
    """The arrays that a launch may change. Leaving the `with` block puts back what they held."""

    def __init__(self, arrays: Mapping[str, Any], scratch: Mapping[str, Any]) -> None:
        self._compared = list(arrays)
        self._arrays = {name: _as_bytes(array) for name, array in {**arrays, **scratch}.items()}
        self._saved = {name: array.copy() for name, array in self._arrays.items()}
        self._written = set(scratch)

    def __enter__(self) -> Workspace:
        return self

    def __exit__(self, *_: object) -> None:
        self._written = set(self._arrays)
        self.restore()

    def restore(self) -> None:
        for name in self._written:
            saved = self._saved[name]
            self._arrays[name].data.copy_from_device_async(saved.data, saved.size)

    def outputs(self, launch: Launch) -> dict[str, Any]:
        """Launch once, and return copies of the arrays that changed."""
        self.restore()
        launch()
        changed = {
            name: self._arrays[name].copy()
            for name in self._compared
            if (self._arrays[name] != self._saved[name]).any()
        }
        self._written.update(changed)
        return changed


def differing(first: dict[str, Any], second: dict[str, Any]) -> list[str]:
    return sorted(
        name
        for name in first.keys() | second.keys()
        if name not in first or name not in second or (first[name] != second[name]).any()
    )


@functools.cache
def _gate() -> Any:
    import cupy

    return cupy.RawKernel((INSTRUMENT_DIR / "gate.cu").read_text(), "gate")


def time_pairs(first: Launch, second: Launch, workspace: Workspace, pairs: int) -> Array:
    """Return a row of two times in ns for each of at least this many pairs, run in random order.

    A gate holds the stream while each round is queued, so that no time includes waiting for Python.
    """
    import cupy

    is_open = np.frombuffer(cupy.cuda.alloc_pinned_memory(4), np.int32, 1)
    events = [(cupy.cuda.Event(), cupy.cuda.Event()) for _ in range(2 * _PAIRS_PER_ROUND)]
    chance, launches = random.Random(), (first, second)
    times = []
    for _ in range(-(-pairs // _PAIRS_PER_ROUND)):
        leaders = chance.sample([0, 1] * (_PAIRS_PER_ROUND // 2), _PAIRS_PER_ROUND)
        is_open[0] = 0
        _gate()((1,), (1,), (np.uint64(is_open.ctypes.data),))
        try:
            for pair, leader in enumerate(leaders):
                for side in (leader, 1 - leader):
                    start, end = events[2 * pair + side]
                    workspace.restore()
                    start.record()
                    launches[side]()
                    end.record()
        finally:
            is_open[0] = 1
            cupy.cuda.get_current_stream().synchronize()
        times += [cupy.cuda.get_elapsed_time(start, end) * 1e6 for start, end in events]
    return np.reshape(times, (-1, 2))
