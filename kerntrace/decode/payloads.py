"""From a payload's bits to its value."""

from __future__ import annotations

import numpy as np

from kerntrace.common.arrays import Array
from kerntrace.recording.sites import PayloadType


def payload_values(kind: PayloadType, bits: Array) -> Array:
    """The payloads of one type, widened to int64, uint64 or float64."""
    if kind is PayloadType.F32:
        with np.errstate(invalid="ignore"):  # a signalling NaN is still a NaN
            return bits.astype(np.uint32).view(np.float32).astype(np.float64)
    if kind is PayloadType.S32:
        return bits.astype(np.int32).astype(np.int64)
    return bits.view({PayloadType.F64: np.float64, PayloadType.S64: np.int64}.get(kind, np.uint64))


def as_numbers(types: Array, bits: Array) -> tuple[Array, Array, Array]:
    """Payloads of any types: each as a float, each as an int64, and which are integers."""
    number, integer = np.zeros(len(types)), np.zeros(len(types), np.int64)
    is_integer = np.zeros(len(types), bool)
    for index, kind in enumerate(PayloadType, 1):
        chosen = np.flatnonzero(types == index)
        number[chosen] = values = payload_values(kind, bits[chosen])
        if values.dtype.kind != "f":
            integer[chosen], is_integer[chosen] = values.view(np.int64), True
    return number, integer, is_integer
