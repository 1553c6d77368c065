"""What goes at the size cap, and how a reader finds its way among what stays."""

import random
from typing import NamedTuple

import numpy as np
import pytest

import kerntrace
from kerntrace.common.progress import quietly
from kerntrace.recording import format
from kerntrace.recording.chunk_file import ChunkFile, as_json
from kerntrace.recording.format import ACTIVITY, PIECE, Cut, Name, SourceInfo
from kerntrace.recording.reader import Window, read_recording
from kerntrace.recording.writer import RecordingWriter
from kerntrace.supervisor.follower import Follower
from tests.support.bulk import timeline_batches
from tests.support.chunks import chunks_in, save_chunks
from tests.support.reading import as_chunk

CAP, SECOND = 200_000, 10**9
ROWS = next(timeline_batches(1024))


class Step(NamedTuple):
    start: int
    end: int
    records: int
    rows: int


class Run:
    """Step n, counted from 1, is written at n seconds. Its records do not shrink when packed."""

    def __init__(self, path, cap=CAP, **options):
        self.path, self.cap, self.steps = path, cap, {}
        self.writer = RecordingWriter(path, max_bytes=cap, origin_ns=1, **options)
        self.writer.add_source(SourceInfo(0, 1, 0, "made up", 1, 4, 4096, 4096, 32, 2_000_000, 0))
        self._rng = np.random.default_rng(0)

    def step(self, records, rows, times=1):
        for _ in range(times):
            number, start = len(self.steps) + 1, self.writer.flush()
            self.writer.now = lambda number=number: number * SECOND
            if records:
                pieces = np.zeros(1, PIECE)
                pieces["count"] = records
                words = self._rng.integers(0, 1 << 64, records, np.uint64)
                self.writer.add_records(0, number, pieces, words)
            if rows:
                some = ROWS[:rows].copy()
                some["graph"] = number
                self.writer.add_activity(1, some)
            self.steps[number] = Step(start, self.writer.flush(), records, rows)
            assert self.path.stat().st_size <= (self.cap or 1 << 40)
        return self

    def close(self):
        self.writer.close()
        assert self.path.stat().st_size <= (self.cap or 1 << 40)
        return read_recording(self.path)


def with_records(recording):
    return [chunk.since_ns for chunk in recording.records.get(0, ())]


def with_rows(recording):
    return sorted(set(recording.activity["graph"].tolist()))


@pytest.mark.parametrize(("packs", "rows"), [(True, 12), (False, 8)])
def test_the_timeline_never_makes_room_for_records(tmp_path, packs, rows):
    recording = Run(tmp_path / "r", packs=packs).step(1000, rows, times=200).close()
    first = with_records(recording)[0]
    assert (with_records(recording), first > 150) == ([*range(first, 201)], True)
    assert (len(recording.activity), recording.has_all_activity) == (200 * rows, True)
    assert (recording.cut.until_ns, recording.cut.activity_until_ns) == ((first - 1) * SECOND, 0)
    assert recording.notes == [
        f"the recording reached its size cap, and let go of {1000 * (first - 1):,} records from "
        f"its first {first - 1} s, but of no host or stream slice. Raise --max-size to keep more"
    ]


@pytest.mark.parametrize("packs", [True, False])
def test_a_timeline_that_is_too_large_goes_and_older_records_stay(tmp_path, packs):
    run = Run(tmp_path / "r", packs=packs).step(1000, 100, times=4)
    for _ in range(196):
        run.step(0, 100)
        assert len(read_recording(run.path).activity) * ACTIVITY.itemsize <= CAP
    recording = run.close()
    first = with_rows(recording)[0]
    assert (with_rows(recording), 170 < first < 192) == ([*range(first, 201)], True)
    assert (with_records(recording), recording.late_sources) == ([1, 2, 3, 4], set())
    assert (recording.cut.until_ns, recording.has_all_activity) == (0, False)
    assert recording.notes == [
        f"the recording's timeline reached its size cap, and let go of {100 * (first - 1):,} host "
        f"or stream slices from its first {first - 1} s, but of no record. Raise --max-size to "
        "keep more"
    ]


def test_the_note_tells_records_and_activity_apart(tmp_path):
    recording = Run(tmp_path / "r").step(1000, 30, times=200).close()
    records, rows = with_records(recording)[0] - 1, with_rows(recording)[0] - 1
    assert rows < records
    assert (
        f"{1000 * records:,} records from its first {records} s, and of {30 * rows:,} host or "
        f"stream slices from its first {rows} s."
    ) in recording.notes[0]


@pytest.mark.parametrize("packs", [True, False])
@pytest.mark.parametrize("seed", range(6))
def test_any_mix_is_counted_and_every_window_finds_what_is_left_of_it(tmp_path, seed, packs):
    rng, run = random.Random(seed), Run(tmp_path / "r", packs=packs)
    for _ in range(8):
        records, rows = rng.choice([0, 5, 300, 3000]), rng.choice([0, 1, 20, 150])
        run.writer.add_names([Name(1, "stays" * rng.randrange(100))])
        run.step(records, rows if records else rows or 1, times=rng.randrange(10, 40))
    whole, steps = run.close(), run.steps
    kept = [steps[number].records for number in with_records(whole)]
    assert (whole.is_intact, whole.cut != Cut()) == (True, True)
    assert sum(kept) + whole.cut.records == sum(each.records for each in steps.values())
    assert len(whole.activity) + whole.cut.activities == sum(each.rows for each in steps.values())
    for chunk in whole.records.get(0, ()):
        assert chunk.offset == steps[chunk.since_ns].start + format.CHUNK_HEADER.size
    for _ in range(40):
        first, last = sorted(rng.choices(list(steps), k=2))
        part = read_recording(run.path, Window(steps[first].start, steps[last].end, 1))
        for find in (with_records, with_rows):
            assert find(part) == [number for number in find(whole) if first <= number <= last]
        assert bool(part.cut.records) == (first * SECOND <= whole.cut.until_ns)
        assert part.lacks_activity == (first * SECOND <= whole.cut.activity_until_ns)
        assert (part.is_intact, part.end >= steps[last].end) == (True, True)


def test_a_capture_ends_where_the_next_can_begin(tmp_path):
    run = Run(tmp_path / "r")
    for number in range(1, 100):
        step = run.step(500, 60).steps[number]
        part = read_recording(run.path, Window(step.start, step.end, 1))
        assert (with_records(part), with_rows(part)) == ([number], [number])
        assert (part.end, part.notes) == (step.end, [])
    assert run.close().cut.activities


def test_the_file_is_not_copied_for_every_chunk(tmp_path, monkeypatch):
    copies, evict = [], ChunkFile._evict
    monkeypatch.setattr(ChunkFile, "_evict", lambda *given: copies.append(1) or evict(*given))
    run = Run(tmp_path / "r", packs=False).step(0, 100, times=17).step(100, 0, times=1000)
    assert len(run.close().activity) == 1700
    assert 0 < len(copies) <= run.steps[1017].end // (CAP // 8)


@pytest.mark.parametrize(("records", "stays"), [(20_000, True), (30_000, False)])
def test_one_huge_chunk_stays_only_if_it_fits(tmp_path, records, stays):
    run = Run(tmp_path / "r", packs=False).step(1000, 10, times=10).step(records, 10)
    recording = run.close()
    assert (with_records(recording), len(recording.activity)) == ([11] if stays else [], 110)
    assert recording.cut.records == (10_000 if stays else 10_000 + records)


def test_the_cap_holds_when_names_take_most_of_it(tmp_path):
    run = Run(tmp_path / "r", packs=False)
    run.writer.add_names([Name(1, "x" * (CAP * 9 // 10))])
    recording = run.step(100, 10, times=100).close()
    assert (with_records(recording)[-1], with_rows(recording)[-1]) == (100, 100)


def test_a_follower_ends_with_the_timeline_that_the_file_has(tmp_path):
    run = Run(tmp_path / "r")
    follower = Follower(run.writer, lambda: False)
    for _ in range(60):
        run.step(0, 100)
        assert follower.survey().recording.cut == read_recording(run.path).cut
    recording = run.close()
    assert with_rows(follower.finish(quietly)) == with_rows(recording) != [*range(1, 61)]
    assert len(kerntrace.load(run.path).activity) == len(recording.activity)


def test_a_file_with_one_shift_reads_as_it_always_has(tmp_path):
    run = Run(tmp_path / "r", cap=None, packs=False).step(100, 10, times=6)
    run.close()
    data, steps = run.path.read_bytes(), run.steps
    gone, head = steps[3].end - steps[1].start, format.FILE_HEADER.size
    fields = {"records": 300, "activities": 30, "until_ns": 3 * SECOND}
    fields |= {"until_offset": steps[3].end, "shift": gone - 272}
    cut = as_chunk(b"CUT ", as_json(fields, 256))
    run.path.write_bytes(data[:head] + cut + data[head : steps[1].start] + data[steps[3].end :])
    whole = read_recording(run.path)
    assert (with_records(whole), with_rows(whole), whole.end) == ([4, 5, 6], [4, 5, 6], len(data))
    assert "300 records from its first 3 s, and of 30 host or stream" in whole.notes[0]
    part = read_recording(run.path, Window(steps[5].start, steps[5].end, 1))
    assert (with_records(part), with_rows(part), part.notes) == ([5], [5], [])
    early = read_recording(run.path, Window(steps[2].start, steps[2].end, 1))
    assert (with_records(early), early.cut.records, early.lacks_activity) == ([4, 5, 6], 300, True)


@pytest.mark.parametrize("body", [b"", b"\xff" * 8, bytes(16)])
def test_an_impossible_gap_is_damage_and_costs_nothing_else(tmp_path, body):
    run = Run(tmp_path / "r").step(1000, 10, times=50)
    whole, chunks = run.close(), list(chunks_in(run.path))
    chunks[[kind for kind, _ in chunks].index(b"GAP ")] = b"GAP ", body
    found = read_recording(save_chunks(run.path, chunks))
    assert (found.is_intact, found.end) == (False, whole.end)
    assert (with_records(found), with_rows(found)) == (with_records(whole), with_rows(whole))
