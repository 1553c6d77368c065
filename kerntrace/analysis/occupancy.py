"""How many of a kernel's warps share an SM, and what keeps more out.

The limits are sm_90's, the only kind of card on which the waits for loads that call for this are
recorded. tests/test_findings.py holds them to NVIDIA's calculator, which a reader may not have.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from kerntrace.analysis.coverage import Coverage
from kerntrace.common.arrays import alike, pick
from kerntrace.common.units import counted
from kerntrace.decode.work import warps_in_block
from kerntrace.ring_layout import LANES

_PARTITIONS, _PARTITION_REGISTERS, _REGISTER_STEP = 4, 16_384, 8
_SHARED_BYTES, _RESERVED_BYTES, _SHARED_STEP = 228 << 10, 1 << 10, 128
_MOST_BLOCKS = 32
_EXPLAINS = 0.6  # of a limit's warps must be there on average, for it to be the cause


@dataclass(frozen=True)
class Occupancy:
    """Of the launches of the shape that takes most time."""

    warps: float  # on an SM while it has any, on average
    slots: int
    least_share: float  # of the slots, that any launch of any shape fills
    cause: str


def block_limits(warps: int, registers: int, shared_bytes: int) -> dict[str, int]:
    """How many blocks each resource lets an SM hold."""
    warp_registers = LANES * _rounded_up(max(registers, 1), _REGISTER_STEP)
    by_registers = _PARTITIONS * (_PARTITION_REGISTERS // warp_registers) // warps
    by_shared = _SHARED_BYTES // _rounded_up(shared_bytes + _RESERVED_BYTES, _SHARED_STEP)
    return {
        "the limit on blocks leaves": _MOST_BLOCKS,
        f"{registers} registers a thread leave": by_registers,
        f"{shared_bytes:,} bytes of shared memory a block leave": by_shared,
    }


def measure_occupancy(coverage: Coverage, kernel: int) -> Occupancy | None:
    """It needs whole launches that CUPTI timed, and a limit that accounts for what they show."""
    survey = coverage.survey
    is_usable = coverage.whole_launches(kernel) & (survey.launches["activity"] >= 0)
    launches = pick(survey.launches, is_usable)
    if not len(launches):
        return None
    timed = pick(survey.activity, launches["activity"])
    sizes = np.maximum(warps_in_block(timed), 1)
    shapes = alike(launches["blocks"], sizes, timed["shared_bytes"])
    rows = max(shapes, key=lambda each: int(launches["busy_ns"][each].sum()))
    warps = int(launches["warp_ns"][rows].sum()) / max(int(launches["busy_ns"][rows].sum()), 1)

    launch, shape, size = launches[rows[0]], timed[rows[0]], int(sizes[rows[0]])
    source = survey.recording.sources[int(launch["source"])]
    limits = block_limits(size, int(shape["registers"]), int(shape["shared_bytes"]))
    limit = min(limits, key=limits.__getitem__)
    blocks, cause = limits[limit], f"{limit} room for"
    if (given := -(-int(launch["blocks"]) // source.sms)) < blocks:
        blocks, cause = given, f"a grid of {counted(int(launch['blocks']), 'block')} gives it"
    if warps < _EXPLAINS * blocks * size:
        return None
    least = float((launches["warp_ns"] / np.maximum(launches["busy_ns"], 1)).min())
    cause += f" {counted(blocks, 'block')} of {counted(size, 'warp')}"
    return Occupancy(warps, source.slots_per_sm, least / source.slots_per_sm, cause)


def _rounded_up(number: int, step: int) -> int:
    return -(-number // step) * step
