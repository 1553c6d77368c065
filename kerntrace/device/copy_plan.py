"""Plans how to fetch many short spans of rings with a few two-dimensional copies.

Rings lie one after another like the rows of a matrix. A box copies the same columns of
neighbouring rows, so it wastes bytes where their cursors differ, but saves a call per ring.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from kerntrace.common.arrays import Array, changes, number_runs, offsets, order_by

# Issuing a copy takes about as long as moving this many records: 7 µs, at 50 GB/s.
_COPY_COST = 40_000
_HEIGHTS = (1 << 20, 2048, 512, 64, 8, 1)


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
    size: int

    @property
    def cost(self) -> int:
        return self.size + _COPY_COST * len(self.row)


def plan_copies(row: Array, start: Array, length: Array, capacity: int, room: int) -> CopyPlan:
    """Plan for as many spans, from the first, as fit in `room`. Their rows must be ascending."""
    column = start & (capacity - 1)
    before_wrap = np.minimum(length, capacity - column)
    columns = np.column_stack([column, np.zeros_like(column)]).ravel()
    lengths = np.column_stack([before_wrap, length - before_wrap]).ravel()
    count = max(int(np.searchsorted(np.cumsum(length), room, "right")), 1)
    while True:
        parts = np.repeat(row[:count], 2), columns[: 2 * count], lengths[: 2 * count]
        needed = int(length[:count].sum())
        best = _boxes(*parts, _HEIGHTS[0])
        for height in _HEIGHTS[1:]:
            if best.size <= min(needed + 8 * _COPY_COST, room):
                break
            best = min(best, _boxes(*parts, height), key=lambda plan: plan.cost)
        if best.size <= room or count == 1:
            return best
        count = max(min(count * room // best.size, count * 3 // 4), 1)


def _boxes(row: Array, column: Array, length: Array, height: int) -> CopyPlan:
    used = np.flatnonzero(length)
    group = row[used] // height * 2 + used % 2
    order = order_by(group)
    used, new_box = used[order], changes(group[order])
    starts, box = np.flatnonzero(new_box), number_runs(new_box)
    top, left = row[used][starts], np.minimum.reduceat(column[used], starts)
    heights = np.maximum.reduceat(row[used], starts) - top + 1
    widths = np.maximum.reduceat((column + length)[used], starts) - left
    box_at = offsets(heights * widths)
    part_at = np.zeros(len(row), np.int64)
    part_at[used] = box_at[box] + (row[used] - top[box]) * widths[box] + column[used] - left[box]
    return CopyPlan(
        top, left, heights, widths, box_at, part_at, length, int((heights * widths).sum())
    )
