"""Plans how to fetch many short spans of rings with a few two-dimensional copies.

Rings lie one after another like the rows of a matrix. A box copies the same columns of
neighbouring rows, so it wastes bytes where their cursors differ, but saves a call per ring.
"""

from __future__ import annotations

import ctypes
from dataclasses import dataclass

import numpy as np

from kerntrace.common import native
from kerntrace.common.arrays import Array


@dataclass(frozen=True)
class CopyPlan:
    """Boxes, packed one after another in the staging buffer. All sizes count records."""

    row: Array
    column: Array
    height: Array
    width: Array
    box_at: Array
    # Where the spans then lie. Each has two parts, the second empty unless it wraps.
    part_at: Array
    part_length: Array


def plan_copies(row: Array, start: Array, length: Array, capacity: int, room: int) -> CopyPlan:
    """Plan for as many spans, from the first, as fit in `room`. Their rows must be ascending.

    A box takes in the next span for as long as that wastes less than another copy would cost.
    """
    boxes, parts = np.zeros((2 * len(row), 5), np.int64), np.zeros((2, 2 * len(row)), np.int64)
    spans = (np.ascontiguousarray(each, np.int64) for each in (row, start, length))
    count = native.call(
        "kt_plan_copies", *spans, len(row), capacity, room, boxes, *parts, returns=ctypes.c_int64
    )
    return CopyPlan(*boxes[: np.count_nonzero(boxes[:, 2])].T, *parts[:, : 2 * count])
