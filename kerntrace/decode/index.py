"""A recording's index is its scan, saved. It says in which segments each launch lies.

It is only a short cut. One that is damaged, of another layout or about other chunks is ignored, and
the recording is scanned.
"""

from __future__ import annotations

import json
import struct
from typing import Any

import numpy as np

from kerntrace.common.arrays import Array
from kerntrace.decode import segments, tally
from kerntrace.decode.blocks import BLOCK
from kerntrace.decode.catalog import PAYLOAD_TYPES, Catalog
from kerntrace.decode.launches import LAUNCH, find_launches
from kerntrace.decode.rows import CELL, LOSS, MARKER, OVERFLOW, WARP
from kerntrace.decode.scan import Scan
from kerntrace.decode.slice_counts import SLICE_COUNT
from kerntrace.recording import format
from kerntrace.recording.contents import Recording
from kerntrace.recording.fields import LATEST_NS
from kerntrace.recording.packing import deflate, inflate
from kerntrace.ring_layout import RECORD_BYTES

_VERSION = 2  # raise it when the decoder would scan a recording differently
_TABLES: dict[str, np.dtype[Any]] = {
    "launches": LAUNCH,
    "cells": CELL,
    "launch_cells": tally.LAUNCH_CELL,
    "slowest_blocks": BLOCK,
    "sm_counts": SLICE_COUNT,
    "remains": WARP,
    "latest": MARKER,
    "few_warps": WARP,
    "few_losses": LOSS,
    "loss_periods": LOSS,
    "overflows": OVERFLOW,
    "ordinals": np.dtype("<u4"),
}
_LENGTH = struct.Struct("<I")
_MOST_BYTES = 1 << 30


def encode_index(scan: Scan, recording: Recording) -> bytes:
    tables = [_without_padding(getattr(scan, name)) for name in _TABLES]
    about = {
        "key": scan_key(recording),
        "rows": list(map(len, tables)),
        "counts": {name: value for name, value in vars(scan).items() if name not in _TABLES},
        "stalls": [recording.files[0].stall_ns, recording.files[0].lossy_stall_ns],
    }
    text = json.dumps(about).encode()
    body = _LENGTH.pack(len(text)) + text + deflate(b"".join(map(bytes, tables)))
    return body + bytes(-len(body) % RECORD_BYTES)


def read_index(recording: Recording, catalog: Catalog) -> Scan | None:
    if recording.index is None:
        return None
    body, file = recording.index.read(), recording.index.file
    file.damage.pop(recording.index.start, None)  # nothing is lost with it
    if body is None or file.damage:
        return None
    try:
        end = _LENGTH.size + _LENGTH.unpack_from(body)[0]
        about = json.loads(bytes(body[_LENGTH.size : end]))
        if about["key"] != scan_key(recording):
            return None
        sizes = [
            int(count) * kind.itemsize
            for count, kind in zip(about["rows"], _TABLES.values(), strict=True)
        ]
        if min(sizes) < 0 or sum(sizes) > _MOST_BYTES:
            return None
        data = memoryview(inflate(body[end:], sum(sizes)))
        fields: dict[str, Any] = {name: int(value) for name, value in about["counts"].items()}
        for (name, kind), size in zip(_TABLES.items(), sizes, strict=True):
            fields[name], data = np.frombuffer(bytearray(data[:size]), kind), data[size:]
        scan = Scan(**fields)
        if not _is_possible(scan, recording, catalog):
            return None
        file.stall_ns, file.lossy_stall_ns = map(int, about["stalls"])
    except (
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        OverflowError,
        RecursionError,
        struct.error,
    ):
        return None
    return scan


def scan_key(recording: Recording) -> int:
    """A checksum of all that a scan depends on."""
    chunks = [[each.checksum for each in own] for _, own in sorted(recording.records.items())]
    layout = _VERSION, segments.SEGMENT_WORDS, [kind.descr for kind in _TABLES.values()]
    described = layout, chunks, recording.sources, recording.modules, sorted(recording.late_sources)
    return format.checksum(ascii(described).encode())


def _without_padding(rows: Array) -> Array:
    """The bytes between fields are whatever the memory held before."""
    clean = np.zeros(len(rows), rows.dtype)
    for name in rows.dtype.names or (slice(None),):
        clean[name] = rows[name]
    return clean


def _is_possible(scan: Scan, recording: Recording, catalog: Catalog) -> bool:
    """Whether all that it names exists, so that an index which lies can crash nothing."""
    sources, launches, cells = recording.sources, scan.launches, scan.cells
    counts = {
        number: len(list(segments.split_into_segments(own)))
        for number, own in recording.records.items()
    }
    slots = sum(
        (count + 1) * sources[at].sms * sources[at].slots_per_sm for at, count in counts.items()
    )
    ids = {"source": list(counts), "kernel": list(catalog.kernels)}
    bounds = {
        "role": (0, len(catalog.names)),
        "site": (0, len(catalog.sites)),
        "payload_type": (0, len(PAYLOAD_TYPES)),
        "launch": (0, len(launches)),
        "dimensions": (1, 4),
        **dict.fromkeys(("count", "slices", "records", "warps"), (1, LATEST_NS)),
        **dict.fromkeys(("start_ns", "end_ns"), (-LATEST_NS, 2 * LATEST_NS)),
        **dict.fromkeys(("sm", "ring", "slot", "first_segment", "last_segment"), (0, 1 << 26)),
    }
    for rows in (getattr(scan, name) for name in _TABLES if name != "ordinals"):
        for name in rows.dtype.names:
            low, high = bounds.get(name, (0, 0))
            known = ids.get(name)
            if high and ((rows[name] < low) | (rows[name] >= high)).any():
                return False
            if known is not None and not np.isin(rows[name], known).all():
                return False
    for source, count in counts.items():
        own = launches[launches["source"] == source]
        if (own["last_segment"] >= count).any() or (
            own["first_segment"] > own["last_segment"]
        ).any():
            return False
        for warps in (scan.remains, scan.few_warps):
            warps = warps[warps["source"] == source]
            is_placed = warps["slot"] < sources[source].sms * sources[source].slots_per_sm
            if (find_launches(own, warps) < 0).any() or not is_placed.all():
                return False
    with_warps = cells["kernel"][cells["site"] == tally.WARPS]
    return (
        len(scan.ordinals) == slots
        and set(with_warps.tolist()) == set(launches["kernel"].tolist())
        and bool((launches["start_ns"] <= launches["end_ns"]).all())
        and bool(np.isin(scan.latest["warp"], np.arange(len(scan.remains))).all())
    )
