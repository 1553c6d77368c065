"""Tells a Perfetto trace from another file, before a browser is asked to open it."""

from __future__ import annotations

from pathlib import Path

from google.protobuf.message import DecodeError
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import TracePacket

from kerntrace.errors import KerntraceError

_PACKET_TAG = b"\n"
_PACKED = (b"\x1f\x8b", b"PK")  # the UI also opens gzip and ZIP files
_MOST_PACKETS = 100_000  # so that a large trace from another tool is not held up


def check_trace(path: Path) -> None:
    """A trace is a sequence of packets, each with a tag and a length."""
    remedy = "make it again with `kerntrace export`, or open its .ktrace"
    size = path.stat().st_size
    with path.open("rb") as file:
        if file.peek().startswith(_PACKED):
            return
        for number in range(_MOST_PACKETS):
            if number and file.tell() == size:
                return
            tag, length, shift = file.read(1), 0, 0
            while shift < 64 and (byte := file.read(1)):
                length, shift = length | (byte[0] & 0x7F) << shift, shift + 7
                if byte[0] < 0x80:
                    break
            is_packet = tag == _PACKET_TAG and shift > 0 and file.tell() + length <= size
            if not number and not (is_packet and _parses(file.read(length))):
                raise KerntraceError(f"{path} is not a Perfetto trace; {remedy}")
            if not is_packet:
                raise KerntraceError(f"{path} is damaged or cut short; {remedy}")
            file.seek(length if number else 0, 1)


def _parses(packet: bytes) -> bool:
    try:
        return bool(TracePacket.FromString(packet).ListFields())
    except DecodeError:
        return False
