"""A mergeable count of durations, from which totals are exact and quantiles nearly so.

A cell counts the markers of one site whose durations agree in their first PRECISION bits, so a
quantile is off by less than one part in 256. A small recording's cells keep every bit.
"""

from __future__ import annotations

import numpy as np

from kerntrace.common.arrays import Array, changes, join, order_by
from kerntrace.decode.rows import CELL

PRECISION, EXACT = 9, 63
QUANTILE_ERROR = 2.0 ** (1 - PRECISION)

# In place of a site. A warp's total is its lifetime, and its inner time is the part not seen.
WARPS, BLOCKS = 0, 1
# In place of a marker's duration.
UNMEASURED, UNFINISHED, UNPAIRED = -1, -2, -3
UNNESTED = -4  # beside its duration, for one that partly overlaps another
# Less a grid id, in a cell that counts one launch's markers or warps a second time. Above the id
# is the epoch in which the warp began, as a graph's replays share one. Picks are epochs apart.
FIRST_GRID, EPOCH_SHIFT = -16, 25
# In place of a warp's.
WHOLE, GAPPED, PARTIAL, LIVE = range(4)

# A sampled launch's sums, so that it can be weighted.
LAUNCH_CELL = np.dtype(
    [
        *((name, "i4") for name in ("source", "kernel", "role", "site")),
        *((name, "i8") for name in ("grid_id", "total_ns", "inner_ns")),
    ]
)

_KEYS = "kernel", "role", "site", "value"
_FEWEST_MERGED = 1 << 16


class Tally:
    def __init__(self) -> None:
        self._tables: list[Array] = []
        self._rows = self._merged_rows = 0

    def copy(self) -> Tally:
        twin = Tally()
        twin.add(self.cells())
        return twin

    def add(self, cells: Array) -> None:
        self._tables.append(cells)
        self._rows += len(cells)
        if self._rows > 2 * self._merged_rows + _FEWEST_MERGED:
            self.cells()

    def cells(self) -> Array:
        """In order of kernel, role, site and value."""
        cells = join(CELL, self._tables)
        self._tables = [merge_cells(*(cells[name] for name in CELL.names or ()))]
        self._rows = self._merged_rows = len(self._tables[0])
        return self._tables[0]


def count(kernel: Array, role: Array | int, site: Array | int, ns: Array, precision: int) -> Array:
    """Make cells of durations, or of the negative values that stand in for them."""
    total = np.maximum(ns, 0)
    spare_bits = np.maximum(np.frexp(total)[1] - precision, 0)
    columns = kernel, role, site, ns >> spare_bits << spare_bits, 1, total, 0
    return merge_cells(*np.broadcast_arrays(*columns))


def as_launch_cells(cells: Array, source: int) -> Array:
    rows = np.zeros(len(cells), LAUNCH_CELL)
    for name in ("kernel", "role", "site", "total_ns", "inner_ns"):
        rows[name] = cells[name]
    rows["source"], rows["grid_id"] = source, FIRST_GRID - cells["value"]
    return rows


def quantiles(cells: Array, *percents: int) -> list[int]:
    """The least durations that so many are at or below, each as the mean of its cell."""
    order = cells["value"].argsort(kind="stable")
    counts = cells["count"][order].cumsum()
    found = order[counts.searchsorted([-(-int(counts[-1]) * each // 100) for each in percents])]
    means: list[int] = (cells["total_ns"][found] // cells["count"][found]).tolist()
    return means


def merge_cells(*columns: Array) -> Array:
    """Make cells from a column for each of their fields."""
    keys, order = columns[: len(_KEYS)], order_by(*columns[: len(_KEYS)])
    starts = np.flatnonzero(changes(*(key[order] for key in keys)))
    cells = np.zeros(len(starts), CELL)
    for name, column in zip(CELL.names or (), columns, strict=True):
        is_key = name in _KEYS
        cells[name] = column[order[starts]] if is_key else np.add.reduceat(column[order], starts)
    return cells
