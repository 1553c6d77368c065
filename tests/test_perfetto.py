"""The export, row for row, in Perfetto's real trace processor."""

import itertools
import random
from collections import Counter

import numpy as np
import pytest
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import DebugAnnotation

import kerntrace
from kerntrace.perfetto import nesting, wire
from kerntrace.perfetto.view import read_view
from kerntrace.recording.format import KernelInfo, ModuleInfo
from kerntrace.recording.sites import Kind, Site
from tests.support.exported import check_export
from tests.support.reading import in_small_steps
from tests.support.rows import rows
from tests.support.synthetic import Rings, random_rings
from tests.support.trace_processor import open_trace


def export(rings, tmp_path, **options):
    rings.save(tmp_path / "r.ktrace", **options)
    trace = kerntrace.load(tmp_path / "r.ktrace")
    trace.save(tmp_path / "r.pftrace")
    return trace, open_trace(tmp_path / "r.pftrace")


@pytest.mark.parametrize("seed", range(18))
def test_slices_in_are_slices_out(tmp_path, monkeypatch, seed):
    in_small_steps(monkeypatch)
    rings = random_rings(seed, auto=seed > 9)
    rings.save(
        tmp_path / "r.ktrace",
        [rings.end_ns * n // 5 for n in range(1, 5)],
        *([32, 4] if seed % 2 else []),
    )
    check_export(tmp_path / "r.ktrace", tmp_path)


def test_tracks_form_a_tree(tmp_path):
    rings = Rings()
    warp = rings.warp(0, slot=6, block=(12, 0, 0), warp=3)
    warp.begin("a", 100).begin("b", 200).end("a", 300).end("b", 400).exit(500)
    _, opened = export(rings, tmp_path)
    with opened as processor:
        assert processor.rows(
            """select s.name, s.depth, t.name as track, p.name as parent, g.name as grandparent
            from slice s join track t on s.track_id = t.id join track p on t.parent_id = p.id
            left join track g on p.parent_id = g.id where t.name != 'Notes' order by s.name"""
        ) == [
            ("a", 0, "slot 2, overlapping", "SM 1", "GPU 0 (made up)"),
            ("b", 1, "slot 2", "SM 1", "GPU 0 (made up)"),
            ("block 12 warp 3", 0, "slot 2", "SM 1", "GPU 0 (made up)"),
            ("k", 0, "Launches", "GPU 0 (made up)", None),
        ]


def test_equal_times_keep_program_order(tmp_path):
    rings = Rings()
    warp = rings.warp(64).begin("a", 64).begin("b", 64).mark("c", 64).end("b", 64).end("a", 64)
    warp.begin("c", 64).end("c", 64).exit(64)
    _, opened = export(rings, tmp_path)
    with opened as processor:
        found = processor.rows(
            """select s.name, s.dur, s.depth from slice s join track t on s.track_id = t.id
            where t.name = 'slot 0' order by s.id"""
        )
    assert found == [("block 0 warp 0", 0, 0), ("a", 0, 1), ("b", 0, 2), ("c", 0, 3), ("c", 0, 1)]


def test_payloads_and_source_lines_are_arguments(tmp_path):
    rings = Rings()
    warp = rings.warp(0)
    bits = {
        "bool": 1,
        "s32": 2**32 - 7,
        "u32": 2**32 - 7,
        "s64": 2**63,
        "u64": 2**62 + 1,
        "f32": 0x3FC00000,
        "f64": 0xC004000000000000,
    }
    for at, (name, value) in enumerate(bits.items(), 1):
        warp.mark(name, 100 * at, bits=value)
    warp.exit(1000)
    _, opened = export(rings, tmp_path)
    with opened as processor:
        found = processor.rows(
            """select name, extract_arg(arg_set_id, 'debug.payload') as payload,
            extract_arg(arg_set_id, 'source.file_name') as file,
            extract_arg(arg_set_id, 'source.line_number') as line from slice where depth = 1"""
        )
    values = [1, -7, 2**32 - 7, -(2**63), 2**62 + 1, 1.5, -2.5]
    assert found == [(name, value, "k.cu", 10) for name, value in zip(bits, values, strict=True)]


def test_a_loss_shows_where_it_happened(tmp_path):
    rings = Rings()
    warp = rings.warp(0, slot=5).begin("a", 1024)
    for at in range(2048, 102_400, 1024):
        warp.mark("b", at)
    warp.end("a", 102_400).exit(103_000)
    trace, opened = export(rings, tmp_path, drains=[3000], capacity=16)
    with opened as processor:
        found = processor.rows(
            """select t.name, ts, dur, extract_arg(s.arg_set_id, 'debug.records') as records
            from slice s join track t on s.track_id = t.id where s.name = 'lost records'"""
        )
        names = {name for (name,) in processor.rows("select name from slice")}
    gap = (2048, 89 * 1024 - 2048, 86)
    assert sorted(found) == [("Lost records", *gap), ("slot 1, lost", *gap)]
    assert {"a (end lost)", "a (begin lost)", *trace.notes} <= names


def test_deep_recursion_loses_no_slice(tmp_path):
    rings = Rings()
    warp = rings.warp(0)
    for level in range(700):
        warp.begin("a", 100 + level * 10)
    for level in range(700):
        warp.end("a", 10_000 + level * 10)
    warp.exit(20_000)
    rings.save(tmp_path / "r.ktrace")
    check_export(tmp_path / "r.ktrace", tmp_path)


def test_awkward_names_survive(tmp_path):
    name = '100% "q" {a|b} \\ é 日本 <b>' + "x" * 220
    sites = [Site(Kind.MARK, name, "dé jà/k.cu", 3)]
    rings = Rings(modules=[ModuleInfo(1, [KernelInfo("k<float>", 1, 2, [])], sites)])
    rings.warp(0).mark(name, 100).exit(200)
    trace, opened = export(rings, tmp_path)
    with opened as processor:
        assert processor.rows("select name from slice where depth = 1") == [(name,)]
    assert rows(trace.marks, "name", "file", "kernel") == [(name, "dé jà/k.cu", "k<float>")]


def test_an_empty_recording_gives_a_valid_trace(tmp_path):
    trace, opened = export(Rings(), tmp_path)
    assert [len(table) for table in (trace.ranges, trace.marks, trace.warps, trace.launches)] == [
        0
    ] * 4
    with opened as processor:
        assert processor.rows("select name from slice") == []


@pytest.mark.parametrize("bits", [1, 7, 8, 14, 15, 28, 29, 56, 57, 63, 64])
def test_varints_parse_as_protobuf(bits):
    rng = random.Random(bits)
    unsigned = np.array([0, 2**bits - 1, *(rng.getrandbits(bits) for _ in range(50))], np.uint64)
    for field, values in (("uint_value", unsigned), ("int_value", -unsigned.view(np.int64))):
        columns = wire.number(DebugAnnotation, field, values)
        data, ends = wire.interleave([(np.arange(len(values)), columns)])
        messages = [
            DebugAnnotation.FromString(part.tobytes()) for part in np.split(data, ends[:-1])
        ]
        assert [getattr(message, field) for message in messages] == values.tolist()


@pytest.mark.parametrize("seed", range(30))
def test_nesting_against_the_plain_loop(seed):
    rng = np.random.default_rng(seed)
    first = rng.integers(0, 40, 25)
    last = first + rng.integers(0, 12, 25)
    spans = list(zip(first.tolist(), last.tolist(), strict=True))
    expected = [i for i, (a, b) in enumerate(spans) if not any(a < c <= b < d for c, d in spans)]
    assert sorted(nesting.nest(first, last)[0].tolist()) == expected


@pytest.mark.parametrize("seed", range(30))
def test_spreading_uses_the_fewest_rows_without_overlap(seed):
    rng = np.random.default_rng(seed)
    group, start = rng.integers(0, 3, 40), rng.integers(0, 60, 40)
    end = start + rng.integers(1, 15, 40)
    slices = list(zip(group, nesting.spread(group, start, end), start, end, strict=True))
    for (group_a, row_a, a, b), (group_b, row_b, c, d) in itertools.combinations(slices, 2):
        assert (group_a, row_a) != (group_b, row_b) or b <= c or d <= a
    for each in range(3):
        own = [(row, a, b) for g, row, a, b in slices if g == each]
        busiest = max(Counter(t for _, a, b in own for t in range(a, b)).values())
        assert len({row for row, _, _ in own}) == busiest


@pytest.mark.parametrize(("steps", "shown"), [(10, 10), (1000, 30 + 1)])  # with a margin
def test_the_first_view_has_no_more_slices_than_can_be_read(tmp_path, steps, shown):
    rings = Rings()
    warp = rings.warp(0)
    for at in range(0, 1024 * steps, 1024):
        warp.begin("a", at).end("a", at + 1024)
    warp.exit(1024 * steps)
    rings.save(tmp_path / "r")
    kerntrace.load(tmp_path / "r").save(tmp_path / "t.pftrace")
    view = read_view(tmp_path / "t.pftrace")
    assert (view.end_ns - view.start_ns) / 1024 == pytest.approx(shown, rel=0.01)
