"""The index, and the scan that follows a run in order to write it. The recordings are made up."""

import json
import os
import random
import struct
import time

import numpy as np
import pytest

import kerntrace
from kerntrace.analysis.coverage import Coverage
from kerntrace.common.buffers import Buffers
from kerntrace.common.progress import quietly
from kerntrace.config import Selection
from kerntrace.decode import feeding, index, launches, scan, segments, survey
from kerntrace.decode.catalog import Catalog
from kerntrace.decode.replay import AS_THEY_END, Scope, replay
from kerntrace.perfetto import quotas
from kerntrace.perfetto.writer import write_perfetto
from kerntrace.recording import format, stored, writer
from kerntrace.recording.packing import deflate, inflate
from kerntrace.recording.reader import read_recording
from kerntrace.supervisor.follower import Follower
from tests.support.bulk import write_bulk
from tests.support.commands import cli_in_process
from tests.support.exported import COUNTERS, SLICES
from tests.support.reading import add_index, as_chunk, in_small_steps, survey_of
from tests.support.synthetic import random_rings
from tests.support.trace_processor import open_trace

LAUNCHES = 40
LIES = int(os.environ.get("KERNTRACE_LIES", "15"))  # for each seed


@pytest.fixture(autouse=True)
def _small(monkeypatch):
    in_small_steps(monkeypatch, 4000)
    monkeypatch.setattr("kerntrace.decode.feeding.BATCH_WORDS", 1 << 20)
    monkeypatch.setattr(scan, "FEW_WARPS", 0)
    monkeypatch.setattr(writer, "_CHUNK_BYTES", 96 * 64)  # an SM to a chunk


@pytest.fixture
def indexed(tmp_path):
    add_index(path := write_bulk(tmp_path / "r.ktrace", LAUNCHES, 1, sms=4, packs=True))
    return path


@pytest.fixture
def loads(monkeypatch):
    found, load = [], stored.StoredChunk.read

    def read(chunk, *arguments):
        found.extend([chunk.start] if isinstance(chunk, stored.StoredRecords) else [])
        return load(chunk, *arguments)

    monkeypatch.setattr(stored.StoredChunk, "read", read)
    return found


def without_index(path):
    data = path.read_bytes()
    path.with_name("plain.ktrace").write_bytes(data[: data.rindex(format.SYNC + b"INDX")])
    return path.with_name("plain.ktrace")


def export(path, *options):
    said = cli_in_process("export", path, "-o", "x.pftrace", *options, cwd=path.parent).stderr
    with open_trace(path.with_name("x.pftrace")) as processor:
        return said.rpartition("Wrote")[0], sorted(processor.rows(SLICES))


def summary(path):
    return json.loads(cli_in_process("summary", path, "--json", cwd=path.parent).stdout)


@pytest.mark.parametrize(
    ("options", "warps", "most_chunks"),
    [
        (["--launches=20", "--sms=2"], 64, 4),
        (["--launches=3,30"], 512, 32),
        (["--sms=1"], 2560, 40),
    ],
)
def test_an_export_reads_only_what_it_draws(indexed, loads, options, warps, most_chunks):
    said, slices = export(indexed, *options)
    assert 0 < len(set(loads)) <= most_chunks
    assert sum(name.startswith("block") for _, _, name, *_ in slices) == warps
    assert export(without_index(indexed), *options) == (said, slices)
    assert len(set(loads)) == 4 * LAUNCHES
    everything = set(export(indexed)[1])
    assert {row for row in slices if row[0].startswith("SM")} <= everything


def test_an_export_that_cuts_launches_reads_no_chunk_twice(tmp_path, monkeypatch, loads):
    monkeypatch.setattr(launches, "_FEWEST_COUNTED", 1)
    add_index(path := write_bulk(tmp_path / "r.ktrace", 3, 1, sms=4, packs=True))
    surveyed = survey_of(path)
    most = int(surveyed.launches["slices"][-1]) * 2 // 3
    loads.clear()
    write_perfetto(Coverage(surveyed), tmp_path / "t", Selection(max_slices=most))
    assert 0 < len(loads) == len(set(loads))

    def drawn():
        said, slices = export(path, f"--max-slices={most}")
        with open_trace(path.with_name("x.pftrace")) as processor:
            others = (processor.rows(each) for each in (COUNTERS, "select count(*) from flow"))
            return said, slices, *map(sorted, others)

    at_once = drawn()
    assert {row[0] for row in at_once[1] if row[0].startswith("SM")} == {"SM 0", "SM 1"}
    monkeypatch.setattr(launches, "_FEWEST_COUNTED", 1 << 30)
    monkeypatch.setattr(quotas, "_MOST_UNDRAWN", 0)
    path.write_bytes(without_index(path).read_bytes())
    assert drawn() == at_once


def test_a_small_part_of_a_segment_takes_fewer_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(segments, "SEGMENT_WORDS", 1 << 22)
    monkeypatch.setattr(feeding, "usable_cores", lambda: 1)
    surveyed = survey_of(write_bulk(tmp_path / "r", LAUNCHES, 1, sms=4, packs=True))
    monkeypatch.setattr(feeding, "BATCH_WORDS", surveyed.segments[0][0].words // 4 - 1)

    def warps_of_batches(count):
        scope = Scope(np.arange(count))
        return list(replay(surveyed, scope, AS_THEY_END, lambda each: len(each.warps)))

    assert warps_of_batches(LAUNCHES) == [64 * LAUNCHES] * 4
    assert warps_of_batches(2) == [4 * 64 * 2]


def test_a_plot_reads_only_its_launch(indexed, loads):
    cli_in_process("plot", indexed, "--launch=7", "-o", "x.svg", cwd=indexed.parent)
    assert 0 < len(set(loads)) <= 16
    assert "32 blocks on all SMs" in indexed.with_name("x.svg").read_text()


def test_a_summary_needs_no_scan(indexed, monkeypatch):
    scanned = summary(without_index(indexed))
    monkeypatch.setattr(survey, "scan_recording", None)
    assert summary(indexed) == scanned
    assert scanned["quantile_error"] == 1 / 256


def test_an_index_does_not_hide_damage(indexed):
    data = bytearray(indexed.read_bytes())
    data[read_recording(indexed).records[0][81].start + 100] ^= 1
    indexed.write_bytes(data)
    found = summary(indexed)
    assert (found["lost"], found["lost_is_exact"]) == (64 * 7, False)
    assert "is damaged" in export(indexed, "--launches=20")[0]


def test_a_damaged_index_costs_nothing(indexed):
    whole, data = summary(indexed), bytearray(indexed.read_bytes())
    data[-20] ^= 1
    start = data.rindex(format.SYNC + b"INDX")
    for spoiled in (data, data[:-20], data[: start + 10], data[: start + 3]):
        indexed.write_bytes(spoiled)
        assert summary(indexed) == whole


def test_the_index_of_another_recording_is_ignored(indexed, tmp_path):
    other = write_bulk(tmp_path / "other", LAUNCHES, 2, sms=4, packs=True)
    whole, data = summary(other), indexed.read_bytes()
    other.write_bytes(other.read_bytes() + data[data.rindex(format.SYNC + b"INDX") :])
    assert summary(other) == whole


@pytest.mark.parametrize("seed", range(6))
def test_an_index_that_lies_crashes_nothing(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(scan, "FEW_WARPS", 1000 * (seed % 2))
    monkeypatch.setattr(launches, "_FEWEST_COUNTED", 1)
    in_small_steps(monkeypatch, 100)
    rng, rings = random.Random(seed), random_rings(seed, auto=True)
    rings.end_ns -= rings.end_ns // 10
    rings.save(tmp_path / "r", [rings.end_ns // 3, rings.end_ns // 2], 64, 8)
    found, records = survey_of(tmp_path / "r"), (tmp_path / "r").read_bytes()
    body = index.encode_index(found.scan, found.recording)
    head = 4 + struct.unpack_from("<I", body)[0]
    tables = [getattr(found.scan, name) for name in index._TABLES]
    data = inflate(memoryview(body)[head:], sum(each.nbytes for each in tables))
    bounds = np.cumsum([0, *(each.nbytes for each in tables if len(each))]).tolist()
    for _ in range(LIES):
        lie, table = bytearray(data), rng.randrange(len(bounds) - 1)
        for _ in range(rng.randint(1, 3)):
            lie[rng.randrange(*bounds[table : table + 2])] = rng.choice([0, 1, 127, 128, 255])
        body = body[:head] + deflate(lie)
        (tmp_path / "r").write_bytes(records + as_chunk(b"INDX", body + bytes(-len(body) % 8)))
        summary(tmp_path / "r")
        trace = kerntrace.load(tmp_path / "r")
        trace.save(tmp_path / "x.pftrace", max_slices=rng.choice([100, 10**6]))
        trace.ranges.validate(full=True)


def follow(path, source, must_give_way=lambda: False, **options):
    """Copy a recording's records through a writer, and give a follower of that."""
    recording, copy = read_recording(source), writer.RecordingWriter(path, origin_ns=1, **options)
    follower = Follower(copy, must_give_way)
    copy.add_source(recording.sources[0])
    copy.add_module(recording.modules[0])
    for chunk in recording.records[0]:
        copy.now = lambda chunk=chunk: chunk.drained_ns
        copy.add_records(0, chunk.since_ns, *chunk.load(Buffers()))
        copy.flush()
        yield follower
    copy.close()
    follower.finish(quietly)


def same(first, second):
    return all(np.array_equal(value, getattr(second, name)) for name, value in vars(first).items())


def scanned(path):
    recording = read_recording(path)
    return scan.scan_recording(recording, Catalog(recording.modules))


@pytest.mark.parametrize("cap", [None, 110_000])
def test_following_a_run_gives_the_scan_of_its_file(indexed, tmp_path, cap):
    for number, follower in enumerate(follow(tmp_path / "copy", indexed, max_bytes=cap)):
        if number % 23 == 0:
            assert same(follower.scan(), scanned(tmp_path / "copy"))
    recording = read_recording(tmp_path / "copy")
    assert (recording.is_intact, bool(recording.cut.records)) == (True, bool(cap))
    assert same(index.read_index(recording, Catalog(recording.modules)), scanned(tmp_path / "copy"))


def test_a_follower_works_meanwhile_unless_it_must_give_way(indexed, tmp_path, loads, monkeypatch):
    monkeypatch.setattr("kerntrace.supervisor.follower._PAUSE_SECONDS", 0.001)
    asked, is_pressed = [], True
    run = follow(tmp_path / "copy", indexed, lambda: asked.append(1) or is_pressed)
    for _ in range(4 * LAUNCHES):
        next(run)
    loads.clear()
    asked.clear()
    wait_until(lambda: len(asked) > 5)
    assert loads == []
    is_pressed = False
    wait_until(lambda: len(loads) >= 4 * (LAUNCHES - 4))
    list(run)
    assert len(loads) == 4 * LAUNCHES


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def test_what_a_scan_found_in_the_file_outlasts_it(tmp_path):
    rings = random_rings(1)
    rings.save(tmp_path / "r", [rings.end_ns // 2])
    recording = read_recording(tmp_path / "r")
    copy = writer.RecordingWriter(tmp_path / "copy", origin_ns=1)
    follower = Follower(copy, lambda: False)
    copy.add_source(recording.sources[0])
    copy.add_module(recording.modules[0])
    copy.now = lambda: 101 * 10**9
    for _ in range(100):  # enough for an index
        copy.add_records(0, 0, *recording.records[0][0].load(Buffers()))
    follower.look_ahead()
    copy.close()
    last = follower.finish(quietly)
    assert read_recording(tmp_path / "copy").index
    for found in (last, survey_of(tmp_path / "copy")):
        assert "held up for 101 s" in found.recording.caveats[0]
