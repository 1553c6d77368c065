"""Protobuf encoding of many like messages at once.

A message is a list of columns: constant bytes, or an array with an element for each message.
Varints are padded to a fixed width, which protobuf allows, so that like messages are equally long.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from isal import isal_zlib
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace, TracePacket

from kerntrace.common.arrays import Array, in_blocks, share_out

Columns = list[bytes | Array]

_VARINT, _FIXED64, _BYTES = 0, 1, 2
BLOCK_BYTES = 384 << 10  # Perfetto wants each compressed packet under 512 kB


def _plain_varint(value: int) -> bytes:
    return (
        bytes([value & 0x7F | 0x80]) + _plain_varint(value >> 7) if value >> 7 else bytes([value])
    )


def _tag(message: Any, field: str, wire_type: int) -> bytes:
    return _plain_varint(message.DESCRIPTOR.fields_by_name[field].number << 3 | wire_type)


def _padded(values: Array, width: int, last: bool = True) -> Array:
    """Spread the low `7 * width` bits over `width` bytes, by halving the groups each time."""
    spread = values.astype(f"<u{width}")
    word = spread.dtype.type
    group = width
    while group > 1:
        half = group // 2
        low = sum(((1 << 7 * half) - 1) << 8 * start for start in range(0, width, group))
        spread = (spread & word(low)) | ((spread & word(low << 7 * half)) << word(half))
        group = half
    spread |= word(int.from_bytes(b"\x80" * (width - last), "little"))
    return spread


def number(message: Any, field: str, values: Array | int) -> Columns:
    """A varint field. Negative numbers take all ten bytes, as protobuf's int64 does."""
    tag = _tag(message, field, _VARINT)
    if isinstance(values, int):
        return [tag + _plain_varint(values)]
    bits = 64 if values.min(initial=0) < 0 else int(values.max(initial=0)).bit_length()
    for width in (1, 2, 4, 8):
        if bits <= 7 * width:
            return [tag, _padded(values, width)]
    wide = values.astype(np.uint64)
    return [tag, _padded(wide, 8, last=False), _padded(wide >> np.uint64(56), 2)]


def double(message: Any, field: str, values: Array) -> Columns:
    return [_tag(message, field, _FIXED64), values.astype("<f8")]


def repeated_fixed64(message: Any, field: str, values: Array) -> Columns:
    """`values` has a row for each message."""
    tag = _tag(message, field, _FIXED64)
    items = np.empty(values.shape, [("tag", f"V{len(tag)}"), ("value", "<u8")])
    items["tag"], items["value"] = np.void(tag), values
    return [items.view(f"V{items[0].nbytes}").ravel()]


def nested(message: Any, field: str, columns: Columns) -> Columns:
    """A field that holds a message or a string."""
    return [_tag(message, field, _BYTES) + _plain_varint(_width(columns)), *columns]


def count_digits(values: Array) -> Array:
    return np.searchsorted(10 ** np.arange(1, 10), values, "right") + 1


def digits(values: Array, count: int) -> Columns:
    """Numbers that all have `count` digits, as text."""
    return [(values // 10**place % 10 + ord("0")).astype(np.uint8) for place in range(count)][::-1]


def _width(columns: Columns) -> int:
    return sum(len(each) if isinstance(each, bytes) else each.itemsize for each in columns)


def interleave(groups: Sequence[tuple[Array, Columns]]) -> tuple[Array, Array]:
    """Lay out groups of messages, each given with its places. Return the bytes and the ends.

    The plain loop would encode every message, and join them in the order of their places.
    """
    widths = np.zeros(sum(len(places) for places, _ in groups), np.int64)
    for places, columns in groups:
        widths[places] = _width(columns)
    ends = np.cumsum(widths)
    data = np.empty(ends[-1] if len(ends) else 0, np.uint8)
    for places, columns in groups:
        if len(places) and _width(columns):
            _place(columns, ends[places], data)
    return data, ends


def _place(columns: Columns, ends: Array, data: Array) -> None:
    width = _width(columns)
    at_any_byte: Array = np.ndarray(len(data) - width + 1, f"V{width}", data, 0, 1)

    def place(some: slice) -> None:
        own = [each if isinstance(each, bytes) else each[some] for each in columns]
        at_any_byte[ends[some] - width] = _rows(len(ends[some]), own)

    in_blocks(place, len(ends))


def _rows(count: int, columns: Columns) -> Array:
    template = b"".join(c if isinstance(c, bytes) else bytes(c.itemsize) for c in columns)
    rows, offset = np.empty(count, f"V{len(template)}"), 0
    rows[:] = np.void(template)
    for column in columns:
        if not isinstance(column, bytes):
            np.ndarray(count, column.dtype, rows.view(np.uint8), offset, len(template))[:] = column
        offset += _width([column])
    return rows


def compress(data: Array, ends: Array) -> list[bytes]:
    """Wrap serialised packets, which end at `ends`, in compressed packets."""
    cuts = np.searchsorted(ends, np.arange(BLOCK_BYTES, len(data), BLOCK_BYTES))
    blocks = [each for each in np.split(data, ends[cuts]) if len(each)]
    packets = [b""] * len(blocks)

    def wrap(at: int) -> None:
        packets[at] = _compressed(blocks[at])

    share_out(wrap, range(len(blocks)))
    return packets


def compress_blocks(data: Array, ends: list[int]) -> Iterator[bytes]:
    """The same for blocks that have been cut already, on this thread alone."""
    return (_compressed(each) for each in np.split(data, ends)[:-1] if len(each))


def _compressed(block: Array) -> bytes:
    inner = nested(TracePacket, "compressed_packets", [isal_zlib.compress(block.data, 1)])
    return b"".join(map(bytes, nested(Trace, "packet", inner)))
