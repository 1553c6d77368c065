"""Recordings from real H100s and H200s (tests/data/record.py makes them), whole and damaged."""

import json
import random
import struct

import pyarrow.compute as pc
import pytest

import kerntrace
from kerntrace.analysis.details import Analysis
from kerntrace.common.files import PACKAGE_DIR
from kerntrace.decode.alignment import Alignment
from kerntrace.errors import RecordingError
from kerntrace.recording import format
from kerntrace.recording.reader import read_recording
from kerntrace.recording.sites import Kind, Site
from kerntrace.recording.writer import RecordingWriter
from kerntrace.reports.summary import as_json
from tests.support import expected, plain_decoder, scene_checks, waiting
from tests.support.commands import DATA
from tests.support.exported import check_export
from tests.support.reading import pieces_of, survey_of
from tests.support.rows import as_plain, count
from tests.support.synthetic import random_rings

REAL = [*sorted(DATA.glob("*.ktrace")), PACKAGE_DIR / "demo" / "attention.ktrace"]


def test_every_format_version_has_a_fixture():
    versions = {format.FILE_HEADER.unpack_from(path.read_bytes())[1] for path in REAL}
    assert versions == set(range(1, format.VERSION + 1))


@pytest.mark.parametrize("kernel", ["divergent", "payloads", "calls", "misuse"])
def test_markers(kernel):
    trace = kerntrace.load(DATA / "markers.v1.ktrace")
    getattr(expected, f"check_{kernel}")(trace)
    assert (trace.lost, trace.time_error_ns) == (0, 32)
    assert [note for note in trace.notes if "--no-cupti" not in note] == []


@pytest.mark.parametrize(
    "scene", ["half_a_minute", "relay", "streams", "variety", "workers", "paused", "steps"]
)
def test_scenes(scene):
    getattr(scene_checks, f"check_{scene}")(kerntrace.load(DATA / f"{scene}.v1.ktrace"))


def test_the_anchors_alone_put_warps_inside_cuptis_intervals(monkeypatch):
    monkeypatch.setattr(Alignment, "refine", lambda *_: None)
    outside, early = scene_checks.misalignment(kerntrace.load(DATA / "half_a_minute.v1.ktrace"))
    assert (outside <= 1000, early <= 2000) == (True, True)


def test_pipeline():
    scene_checks.check_pipeline(kerntrace.load(DATA / "pipeline.v1.ktrace"), blocks=16)


def test_packed_records():
    scene_checks.check_variety(kerntrace.load(DATA / "variety.v3.ktrace"))


def test_waits():
    trace = kerntrace.load(DATA / "waits.v2.ktrace")
    waiting.check_imbalance(trace)
    waiting.check_every_kind(trace)


def test_a_program_that_nvcc_built():
    scene_checks.check_smooth(kerntrace.load(DATA / "smooth.v2.ktrace"), auto=True)


def test_eager_pytorch_through_the_boundary():
    trace = kerntrace.load(DATA / "eager.v3.ktrace")
    assert sorted(count(trace.warps, "kernel").values()) == [128, 256, 512]
    assert (trace.lost, set(count(trace.warps, "status"))) == (0, {"complete"})
    assert set(count(trace.waits, "kind", "status")) == {
        ("load", "complete"),
        ("barrier", "complete"),
    }
    (note,) = trace.notes
    assert note.startswith("2 kernels of cuBLAS could only be timed")


def test_reduction():
    expected.check_reduction(kerntrace.load(DATA / "reduction.v1.ktrace"))


def test_in_the_demo_masked_warps_wait_for_the_others():
    ranges = kerntrace.load(REAL[-1]).ranges.filter(pc.field("name") == "wait")
    longest = ranges.group_by("warp").aggregate([("duration_ns", "sum")]).sort_by("warp")
    first, *_, last = longest["duration_ns_sum"].to_pylist()
    assert first > 2 * last


def test_flood():
    expected.check_flood(kerntrace.load(DATA / "flood.v1.ktrace"), warps=8, steps=20_000)


@pytest.mark.parametrize("path", REAL, ids=lambda path: path.name)
def test_against_the_plain_loop_and_the_trace_processor(path, tmp_path):
    recording = read_recording(path)
    if len(recording.sources) == 1:  # the plain loop does not move one source to another's clock
        origin = recording.sources[0].timer_origin_ns
        assert as_plain(kerntrace.load(path), origin) == plain_decoder.decode(recording)
    check_export(path, tmp_path)
    assert path.stat().st_size < 2_000_000


@pytest.fixture
def in_three_chunks(tmp_path):
    rings = random_rings(3, tidy=True)
    sizes = rings.save(tmp_path / "r", [rings.end_ns // 3, rings.end_ns // 2])
    return tmp_path / "r", sizes, rings.written


def test_a_truncated_recording_gives_its_whole_chunks(in_three_chunks):
    path, sizes, written = in_three_chunks
    path.write_bytes(path.read_bytes()[: sizes[1] + 21])
    trace = kerntrace.load(path)
    assert 0 < trace.kept < written
    assert trace.kept == sum(len(each.words) for each in pieces_of(read_recording(path)))
    assert "21 B of the recording is damaged" in trace.notes[0]
    assert "cut short" in trace.notes[1]


def test_the_records_of_a_damaged_chunk_are_counted_as_lost(in_three_chunks):
    path, sizes, _ = in_three_chunks
    whole, data = kerntrace.load(path), bytearray(path.read_bytes())
    data[sizes[1] - 3] ^= 1
    path.with_name("damaged").write_bytes(data)
    trace = kerntrace.load(path.with_name("damaged"))
    assert 0 < trace.lost <= whole.kept - trace.kept
    assert set(count(trace.marks, "name", "payload")) <= set(count(whole.marks, "name", "payload"))
    assert "damaged" in trace.notes[0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not a kerntrace recording"),
        (b"\n\x05hello, this is a Perfetto trace", "not a kerntrace recording"),
        (format.FILE_HEADER.pack(format.MAGIC, 99), "has format 99.*upgrade kerntrace"),
        (None, "cannot read .*No such file"),
    ],
)
def test_what_is_not_a_recording_is_refused(tmp_path, content, message):
    if content is not None:
        (tmp_path / "r").write_bytes(content)
    with pytest.raises(RecordingError, match=message):
        kerntrace.load(tmp_path / "r")


@pytest.mark.parametrize(
    "name", ["markers.v1", "variety.v1", "variety.v3", "ended_by_ctrl_c.v2", "ranks_kill.v2"]
)
@pytest.mark.parametrize("seed", range(4))
def test_lies_with_valid_checksums_never_crash(tmp_path, seed, name):
    rng, original, chunks = random.Random(seed), (DATA / f"{name}.ktrace").read_bytes(), []
    at = format.FILE_HEADER.size
    while at < len(original):
        _, kind, size, _ = format.CHUNK_HEADER.unpack_from(original, at)
        chunks.append((at, kind, size))
        at += format.CHUNK_HEADER.size + size
    for attempt in range(40):
        data = bytearray(original)
        at, kind, size = rng.choice(
            chunks + [c for c in chunks if c[1] in (b"RECS", b"RECZ", b"ACTS")] * 2
        )
        start = at + format.CHUNK_HEADER.size
        for _ in range(rng.randint(1, 6)):
            place = start + rng.randrange(rng.choice([size, min(size, 200)]))
            data[place] = rng.choice([0, 255, ord("9"), ord("-"), rng.randrange(256)])
        struct.pack_into("<I", data, at + 12, format.checksum(kind, data[start : start + size]))
        (tmp_path / f"{attempt}").write_bytes(data)
        trace = kerntrace.load(tmp_path / f"{attempt}")
        trace.save(tmp_path / "x.pftrace")
        assert min(trace.ranges["duration_ns"].to_pylist(), default=0) >= 0
        assert trace.lost >= 0
        json.dumps(as_json(Analysis(survey_of(tmp_path / f"{attempt}"))))
        for table in (trace.activity, trace.async_ranges, trace.flows, trace.counters):
            table.validate(full=True)


def test_a_site_keeps_its_offset_and_its_callers(tmp_path):
    sites = [
        Site(
            Kind.WAIT, "barrier", "wait.cuh", 7, offset=0, callers=(("tile.cuh", 30), ("k.cu", 4))
        ),
        Site(Kind.MARK, "plain", "k.cu", 5),
    ]
    writer = RecordingWriter(tmp_path / "r")
    writer.add_module(format.ModuleInfo(1, [format.KernelInfo("k", 8, 16, [])], sites))
    writer.close()
    assert read_recording(tmp_path / "r").modules[0].sites == sites


def test_a_recording_that_cannot_be_written_raises_nothing(tmp_path):
    writer = RecordingWriter(tmp_path / "missing" / "r")
    writer.start()
    writer.add_note("hello")
    writer.close()
    assert isinstance(writer.failure, FileNotFoundError)


def test_a_loaded_trace_survives_its_file_being_replaced(tmp_path):
    random_rings(1).save(tmp_path / "r")
    trace = kerntrace.load(tmp_path / "r")
    trace.save(tmp_path / "before.pftrace")
    random_rings(2).save(tmp_path / "r")
    trace.save(tmp_path / "after.pftrace")
    assert (tmp_path / "after.pftrace").read_bytes() == (tmp_path / "before.pftrace").read_bytes()
