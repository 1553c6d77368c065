"""Takes the warps of some SMs out of a pick, between the drain and the recording.

A launch in which only some SMs run probes behaves unlike one in which all do. So a pick runs them
everywhere, and the recording keeps a part. That is renumbered, as if no more had been written.
"""

from __future__ import annotations

import ctypes
from typing import NamedTuple

import numpy as np

from kerntrace.common import native
from kerntrace.common.arrays import Array
from kerntrace.ring_layout import Geometry


class Sifted(NamedTuple):
    kernel: int = 0  # which writes to no side ring
    turn: int = 0  # its SMs to leave out, as in ring_layout.py


class Sieve:
    def __init__(self, geometry: Geometry) -> None:
        self._slots_per_sm = geometry.slots_per_sm
        self._removed = np.zeros(geometry.slots, np.int64)  # records, from each main ring
        self._is_removing = np.zeros(geometry.slots, bool)  # its latest warp

    def sift(self, pieces: Array, records: Array, sifted: Sifted) -> tuple[Array, Array]:
        """Give what stays, in the same memory."""
        if not (sifted.turn or self._removed.any()):
            return pieces, records
        state = self._slots_per_sm, self._removed, self._is_removing
        kept = native.call(
            "kt_sift", pieces, len(pieces), records, *state, *sifted, returns=ctypes.c_int64
        )
        return pieces[pieces["count"] > 0], records[:kept]
