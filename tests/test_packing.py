"""Packed records, and the buffers that they pass through."""

import numpy as np
import pytest

from kerntrace.common.buffers import Buffers
from kerntrace.recording import format, writer
from kerntrace.recording.format import PACKED_HEADER, PIECE
from kerntrace.recording.packing import deflate, pack, unpack
from kerntrace.recording.reader import read_recording
from tests.support.bulk import write_bulk
from tests.support.commands import DATA
from tests.support.reading import pieces_of


@pytest.mark.parametrize("seed", range(10))
def test_any_bytes_come_back_as_they_were(seed):
    rng = np.random.default_rng(seed)
    pieces = np.frombuffer(bytearray(rng.bytes(50 * PIECE.itemsize)), PIECE)
    pieces["count"] = rng.integers(1, 300, len(pieces))
    records = rng.integers(0, 1 << 64, pieces["count"].sum(), np.uint64)
    records[rng.random(len(records)) < 0.1] = 0
    found = unpack(memoryview(pack(pieces, records, 1_980_000, Buffers())), 50, Buffers())
    assert [each.tobytes() for each in found] == [pieces.tobytes(), records.tobytes()]


@pytest.mark.parametrize("end_ring", [0, 1, 25, 49, 50])
def test_the_first_rings_can_be_restored_alone(end_ring):
    pieces = np.zeros(50, PIECE)
    pieces["ring"], pieces["count"] = np.arange(50), 3
    records = np.random.default_rng(0).integers(0, 1 << 64, 150, np.uint64)
    body = memoryview(pack(pieces, records, 1_980_000, Buffers()))
    same_pieces, same = unpack(body, 50, Buffers(), end_ring)
    assert same_pieces.tobytes() == pieces.tobytes()
    assert same[: 3 * end_ring].tolist() == records[: 3 * end_ring].tolist()


@pytest.mark.parametrize("name", ["before.v2", "reduction.v1", "steps.v1", "pipeline.v1"])
def test_real_records_shrink_to_under_a_third(name):
    recording = read_recording(DATA / f"{name}.ktrace")
    chunks, khz = recording.records[0], recording.sources[0].clock_khz
    packed = sum(len(pack(*chunk.load(Buffers()), khz, Buffers())) for chunk in chunks)
    assert 3 * packed < sum(chunk.size for chunk in chunks)


@pytest.mark.parametrize(
    ("records", "inflated"), [(1 << 31, 100), (10, 1 << 24), (10, 129), (10, 130)]
)
def test_a_chunk_that_is_not_what_it_claims_is_refused(records, inflated):
    body = deflate(bytes(inflated))
    header = PACKED_HEADER.pack(records, len(body), 1, 0, 0, True, False)
    with pytest.raises(ValueError, match=r"impossible|not the size"):
        unpack(memoryview(header + body), 1, Buffers())


def test_a_writer_that_is_behind_does_not_pack(tmp_path, monkeypatch):
    packed = read_recording(write_bulk(tmp_path / "a", 2, 3, sms=1, packs=True))
    monkeypatch.setattr(writer, "_MOST_UNPACKED_BYTES", 0)
    plain = read_recording(write_bulk(tmp_path / "b", 2, 3, sms=1, packs=True))
    kinds = [{chunk.kind for chunk in each.records[0]} for each in (packed, plain)]
    assert kinds == [{format.Chunk.PACKED_RECORDS}, {format.Chunk.RECORDS}]
    assert pieces_of(packed) == pieces_of(plain)


def test_a_buffer_is_lent_again_only_once_every_view_of_it_is_gone():
    buffers = Buffers()
    first = buffers.take(1 << 20)
    address, view = first.ctypes.data, memoryview(first.view("<u8")[5:])
    del first
    second = buffers.take(1 << 20)
    assert second.ctypes.data != address
    del view
    assert buffers.take(1 << 19).ctypes.data == address
