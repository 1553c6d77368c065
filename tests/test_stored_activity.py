"""Activity in the file: packed or plain, whole or damaged, and left there until it is wanted."""

import random
import threading
import tracemalloc

import numpy as np
import pytest

from kerntrace.common import arrays
from kerntrace.common.arrays import join
from kerntrace.common.progress import quietly
from kerntrace.recording import format, stored_activity, writer
from kerntrace.recording.activity_packing import (
    MOST_PACKED_ROWS,
    inflate_activity,
    pack_activity,
    restore_activity,
)
from kerntrace.recording.format import ACTIVITY, ACTIVITY_HEADER, Chunk
from kerntrace.recording.packing import deflate
from kerntrace.recording.reader import Reader, Window, read_recording
from kerntrace.supervisor.follower import Follower
from tests.support.bulk import BATCH_ROWS, timeline_batches, write_timeline
from tests.support.chunks import chunks_in, save_chunks
from tests.support.commands import DATA

INFLATED_ROW_BYTES = 84


def activity_kinds(path):
    return [kind for kind, _ in chunks_in(path) if kind.startswith(b"ACT")]


def real_batches(path):
    bodies = (body for kind, body in chunks_in(path) if kind == Chunk.ACTIVITY)
    return [np.frombuffer(body[ACTIVITY_HEADER.size :], ACTIVITY) for body in bodies]


@pytest.fixture
def traced_memory():
    tracemalloc.start()
    yield tracemalloc.get_traced_memory
    tracemalloc.stop()


def unpack_activity(body, count):
    restore_activity([inflate_activity(body, count)], rows := np.empty(count, ACTIVITY))
    return rows


@pytest.mark.parametrize("count", [0, 1, 2, 777, MOST_PACKED_ROWS])
@pytest.mark.parametrize("values", [range(256), (0, 255), (0, 128), (0,)], ids=str)
def test_any_bytes_come_back_as_they_were(count, values):
    data = np.random.default_rng(count).choice(values, count * ACTIVITY.itemsize).astype(np.uint8)
    packed = pack_activity(data.view(ACTIVITY))
    assert unpack_activity(memoryview(packed), count).tobytes() == data.tobytes()


def test_chunks_that_are_restored_together_come_back_as_they_were():
    rng, counts = np.random.default_rng(0), [0, 5, 1, 0, 300, 2, 0]
    chunks = [rng.choice([0, 1, 255], count * ACTIVITY.itemsize).astype("u1") for count in counts]
    packed = [memoryview(pack_activity(each.view(ACTIVITY))) for each in chunks]
    rows = np.empty(sum(counts), ACTIVITY)
    restore_activity(list(map(inflate_activity, packed, counts)), rows)
    assert rows.tobytes() == b"".join(chunks)


def test_the_layout_is_the_documented_one():
    rows = next(timeline_batches(6))
    by_kind, planes = sorted(rows, key=lambda row: row["kind"]), b""
    columns = [
        np.diff([0, *(int(row[name]) for row in by_kind)]).tolist()
        for name in ("correlation", "start_ns", "amount")
    ]
    for column in (*columns, [int(row["end_ns"] - row["start_ns"]) for row in by_kind]):
        coded = [2 * value if value >= 0 else -2 * value - 1 for value in column]
        planes += bytes(value >> shift & 255 for shift in range(0, 64, 8) for value in coded)
    recurring = b"".join(row[:4] + row[24:32] + row[40:] for row in map(np.void.tobytes, rows))
    assert unpack_activity(memoryview(deflate(planes + recurring)), 6).tobytes() == rows.tobytes()


def test_real_rows_come_back_and_shrink():
    batches = [rows for path in DATA.glob("*.ktrace") for rows in real_batches(path)]
    packed = [pack_activity(rows) for rows in batches]
    for rows, body in zip(batches, packed, strict=True):
        assert unpack_activity(memoryview(body), len(rows)).tobytes() == rows.tobytes()
    assert 4 * sum(map(len, packed)) < sum(rows.nbytes for rows in batches)
    longest = join(ACTIVITY, real_batches(DATA / "half_a_minute.v1.ktrace"))
    assert 10 * len(pack_activity(longest)) < longest.nbytes


def test_a_run_packs_and_a_capture_does_not(tmp_path):
    packed = write_timeline(tmp_path / "a", 3000)
    plain = write_timeline(tmp_path / "b", 3000, packs=False)
    assert (activity_kinds(packed), activity_kinds(plain)) == ([b"ACTZ"] * 3, [b"ACTS"] * 3)
    first, second = (read_recording(path).activity for path in (packed, plain))
    assert (len(first), first.tobytes()) == (3000, second.tobytes())


def test_packed_activity_is_not_taken_for_records(tmp_path):
    run = writer.RecordingWriter(tmp_path / "r", origin_ns=1)
    run.add_activity(1, next(timeline_batches(100)))
    run.close()
    assert (run.has_activity, run.has_records, run.record_bytes) == (True, False, 0)


def test_a_long_batch_is_split_and_what_was_dropped_is_counted_once(tmp_path):
    rows = join(ACTIVITY, timeline_batches(MOST_PACKED_ROWS + 100))
    run = writer.RecordingWriter(tmp_path / "r", origin_ns=1)
    run.add_activity(1, rows, dropped=5)
    run.add_activity(1, rows[:0], dropped=2)
    run.close()
    assert activity_kinds(tmp_path / "r") == [b"ACTZ", b"ACTZ", b"ACTS"]
    reader = Reader(tmp_path / "r", None)
    reader.read_on()
    for recording in (reader.recording(), reader.recording()):
        assert np.array_equal(recording.activity["correlation"], rows["correlation"])
        (note,) = recording.notes
        assert note.startswith("7 host or stream slices could not be timed")


def test_what_cannot_be_packed_is_written_plain_and_not_by_the_caller(tmp_path, monkeypatch):
    threads = set()

    def fail(_):
        threads.add(threading.current_thread().name)
        raise MemoryError

    monkeypatch.setattr(writer, "pack_activity", fail)
    path = write_timeline(tmp_path / "r", 2000)
    assert (activity_kinds(path), threads) == ([b"ACTS"] * 2, {"kerntrace-writer"})
    assert len(read_recording(path).activity) == 2000


@pytest.mark.parametrize(
    ("claimed", "inflated_rows", "padding"),
    [
        ((1 << 32) - 1, 10, 0),
        (MOST_PACKED_ROWS + 1, MOST_PACKED_ROWS + 1, 1 << 14),
        (MOST_PACKED_ROWS, MOST_PACKED_ROWS, 0),  # too many for its size
        (10, 1 << 20, 0),
        (10, 9, 64),
    ],
)
def test_a_chunk_that_is_not_what_it_claims_is_damage(
    tmp_path, traced_memory, claimed, inflated_rows, padding
):
    first, *rest = chunks_in(write_timeline(tmp_path / "r", 100))
    body = ACTIVITY_HEADER.pack(1, claimed, 0) + deflate(bytes(inflated_rows * INFLATED_ROW_BYTES))
    body += bytes(padding + -len(body) % 8)
    save_chunks(tmp_path / "r", [first, (b"ACTZ", body), *rest])
    tracemalloc.reset_peak()
    before, _ = traced_memory()
    recording = read_recording(tmp_path / "r")
    assert traced_memory()[1] - before < 2 << 20
    assert (len(recording.activity), recording.has_all_activity) == (100, False)
    assert list(recording.files[0].damage.values()) == [format.CHUNK_HEADER.size + len(body)]


@pytest.mark.parametrize("packs", [True, False])
def test_a_damaged_chunk_costs_only_its_own_rows(tmp_path, packs):
    path = write_timeline(tmp_path / "r", 3 * BATCH_ROWS, packs=packs)
    whole, data = read_recording(path).activity, bytearray(path.read_bytes())
    data[len(data) * 6 // 10] ^= 1
    path.write_bytes(data)
    recording = read_recording(path)
    assert (
        recording.activity.tobytes() == whole[:BATCH_ROWS].tobytes() + whole[-BATCH_ROWS:].tobytes()
    )
    assert "is damaged" in recording.caveats[0]


@pytest.mark.parametrize("group_rows", [1, 250, 10_000])
def test_rows_close_up_over_impossible_ones_in_any_group(tmp_path, monkeypatch, group_rows):
    monkeypatch.setattr(stored_activity, "_GROUP_ROWS", group_rows)
    rows = next(timeline_batches(1000))
    rows["kind"][[0, 99, 100, 555]] = 99
    run = writer.RecordingWriter(tmp_path / "r", origin_ns=1)
    for pid, some in enumerate(np.split(rows, 10)):
        run.add_activity(pid, some)
    run.close()
    recording, kept = read_recording(tmp_path / "r"), np.flatnonzero(rows["kind"] != 99)
    assert recording.activity["pid"].tolist() == (kept // 100).tolist()
    assert (recording.activity["end_ns"] + 1).tolist() == rows["end_ns"][kept].tolist()
    assert recording.notes[0].startswith("4 host or stream slices")


def test_lies_with_valid_checksums_are_damage_or_possible_rows(tmp_path):
    rng, chunks = random.Random(0), list(chunks_in(write_timeline(tmp_path / "r", 300)))
    at, damaged = [kind for kind, _ in chunks].index(b"ACTZ"), 0
    for _ in range(300):
        body = bytearray(chunks[at][1])
        body[rng.randrange(rng.choice([40, len(body)]))] = rng.randrange(256)
        lying = [*chunks[:at], (b"ACTZ", bytes(body)), *chunks[at + 1 :]]
        recording = read_recording(save_chunks(tmp_path / "r", lying))
        rows, damaged = recording.activity, damaged + (not recording.is_intact)
        assert len(rows) == 300 or not recording.has_all_activity
        assert (rows["start_ns"] <= rows["end_ns"]).all()
    assert damaged


def test_a_window_has_only_its_own_process(tmp_path):
    run, rows = writer.RecordingWriter(tmp_path / "r", origin_ns=1), next(timeline_batches(100))
    run.add_activity(1, rows)
    start = run.flush()
    run.add_activity(1, rows[:30])
    run.add_activity(2, rows)
    found = read_recording(tmp_path / "r", Window(start, run.flush(), 1)).activity
    run.close()
    assert found["pid"].tolist() == [1] * 30


def test_a_follower_does_not_hold_the_rows(tmp_path, traced_memory):
    run = writer.RecordingWriter(tmp_path / "r", origin_ns=1)
    follower, held = Follower(run, lambda: False), []
    for rows in timeline_batches(201 * BATCH_ROWS):
        run.add_activity(1, rows)
        run.flush()
        follower.scan()
        held.append(traced_memory()[0])
    run.close()
    assert held[-1] - held[100] < 2 * 100 * BATCH_ROWS  # of the 88 bytes that a row takes
    assert len(follower.finish(quietly).activity) == 201 * BATCH_ROWS


@pytest.mark.parametrize("packs", [True, False])
def test_the_rows_are_read_into_one_array_with_no_copy(tmp_path, traced_memory, monkeypatch, packs):
    monkeypatch.setattr(stored_activity, "_GROUP_ROWS", BATCH_ROWS)
    monkeypatch.setattr(arrays, "_MOST_THREADS", 2)  # each holds a group of chunks
    path = write_timeline(tmp_path / "r", 200 * BATCH_ROWS, packs=packs)
    reader = Reader(path, Window(0, None))
    reader.read_on()
    tracemalloc.reset_peak()
    before, _ = traced_memory()
    activity = reader.recording().activity
    assert len(activity) == 200 * BATCH_ROWS
    assert traced_memory()[1] - before < 1.1 * activity.nbytes
