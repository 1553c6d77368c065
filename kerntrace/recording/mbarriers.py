"""What warps that spin on an mbarrier last saw of it, and what its 64 bits mean.

PTX calls those bits opaque. The counts and the phase are where ptxas's code for `mbarrier.init`,
`pending_count` and `try_wait.parity` has them, and tests/gpu/test_endings.py plants each field.

    63      62          43   42   41        21   20          1   0
    | phase | - arrivals due | 0 | - bytes due | - its arrivals | 0 |
"""

from __future__ import annotations

from typing import NamedTuple

from kerntrace.ring_layout import READING, READING_SITE_SHIFT

_COUNTS, _BYTES = 1 << 20, 1 << 21
_UNUSED = 1 | 1 << 42


class Due(NamedTuple):
    """What a phase lacks."""

    arrivals: int
    of_arrivals: int
    bytes: int  # negative if more have come than were expected


class MbarrierReading(NamedTuple):
    slot: int
    site: int  # the wait's number in its module
    address: int  # in its block's shared memory
    parity: int  # of the phase that the warp awaits
    word: int

    @classmethod
    def from_ring(cls, slot: int, fields: int, word: int) -> MbarrierReading:
        """kerntrace/ring_layout.py draws the fields."""
        site, rest = divmod(fields - READING, 1 << READING_SITE_SHIFT)
        return cls(slot, site, (rest >> 1) * 8, rest & 1, word)

    @property
    def due(self) -> Due | None:
        """Nothing if that phase is over, or if no mbarrier in use could have these bits."""
        word, half = self.word, _BYTES // 2
        due = Due(
            -(word >> 43) % _COUNTS, -(word >> 1) % _COUNTS, (half - (word >> 21)) % _BYTES - half
        )
        is_open = word >> 63 == self.parity and (due.arrivals or due.bytes)
        is_sound = not word & _UNUSED and due.of_arrivals >= max(due.arrivals, 1)
        return due if is_open and is_sound else None
