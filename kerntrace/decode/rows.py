"""The NumPy types of the decoder's rows. native/rows.h defines and explains their fields."""

from __future__ import annotations

import re
from pathlib import Path

import numpy as np

from kerntrace.common.arrays import Array

_HEADER = Path(__file__).with_name("native").joinpath("rows.h").read_text()
_TYPES = {
    name: np.dtype(
        [(field, kind) for kind, field in re.findall(r"(\w+?)(?:_t)? (\w+);", body)], True
    )
    for body, name in re.findall(r"struct \{(.*?)\} (\w+);", re.sub("//.*", "", _HEADER), re.DOTALL)
}
SOURCE, SITE, KERNEL, FEED, REQUEST = map(
    _TYPES.__getitem__, ("Source", "Site", "Kernel", "Feed", "Request")
)
WARP, MARKER, LOSS, PART = map(_TYPES.__getitem__, ("Warp", "Marker", "Loss", "Part"))
CELL, OVERFLOW, COUNTS = map(_TYPES.__getitem__, ("Cell", "Overflow", "Counts"))

WARP_STATUSES = ["complete", "no_start", "no_exit", "no_start_or_exit"]


def warp_status(warps: Array) -> Array:
    """Indices into WARP_STATUSES."""
    status: Array = (~warps["has_start"] + 2 * ~warps["has_exit"]).astype(np.int8)
    return status


def warp_keys(warps: Array) -> Array:
    """Numbers that tell apart the warps of one source."""
    keys: Array = warps["slot"].astype(np.int64) << 32 | warps["ordinal"]
    return keys
