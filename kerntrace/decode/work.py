"""The kernels, copies and memsets among the activity, as columns.

Most figures go through all of these, and a column is far quicker to read than a table's field.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from kerntrace.common.arrays import Array, in_blocks, number_values, pick
from kerntrace.ring_layout import LANES

_COPIED = "kind", "name", "pid", "device", "start_ns", "end_ns", "registers", "graph"


@dataclass(frozen=True)
class TimedWork:
    """Each array but the last has an element for each piece of work, in order of time."""

    rows: Array  # of the activity
    kind: Array
    name: Array  # a place in `name_ids`
    pid: Array
    device: Array
    start_ns: Array
    end_ns: Array
    registers: Array
    graph: Array
    warps: Array
    name_ids: Array

    @classmethod
    def of(cls, activity: Array, rows: Array) -> TimedWork:
        found = {name: np.empty(len(rows), activity.dtype[name]) for name in _COPIED}
        warps = np.empty(len(rows), np.int64)

        def copy(some: slice) -> None:
            block = pick(activity, rows[some])
            for name, column in found.items():
                column[some] = block[name]
            warps[some] = warps_of(block)

        in_blocks(copy, len(rows))
        name_ids, found["name"] = number_values(found["name"])
        return cls(rows=rows, warps=warps, name_ids=name_ids, **found)

    def places_of(self, rows: Array) -> Array:
        """Where these rows of the activity lie here. They must all be work."""
        return np.searchsorted(self.rows, rows)

    def length_ns(self, places: Array) -> Array:
        ns: Array = self.end_ns[places] - self.start_ns[places]
        return ns


def warps_of(rows: Array) -> Array:
    warps: Array = _volume(rows["grid"]) * warps_in_block(rows)
    return warps


def warps_in_block(rows: Array) -> Array:
    warps: Array = -(-_volume(rows["block"]) // LANES)
    return warps


def _volume(shapes: Array) -> Array:
    """`prod` is several times slower along so short an axis."""
    volume: Array = shapes[:, 0].astype(np.int64) * shapes[:, 1] * shapes[:, 2]
    return volume
