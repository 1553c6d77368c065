"""A recording that is read in many segments gives what it gives in one. They are made up."""

import itertools
import json
import pickle
import random
import subprocess
import sys
from collections import Counter

import numpy as np
import pyarrow.parquet
import pytest

import kerntrace
from kerntrace.analysis.selection import count_slices
from kerntrace.decode import launches, scan, tally
from kerntrace.decode.replay import Scope
from kerntrace.decode.survey import survey_recording
from kerntrace.recording.format import Checkpoint
from kerntrace.recording.merge import read_recordings
from kerntrace.recording.sites import Kind
from tests.support.bulk import write_bulk
from tests.support.commands import DATA, ROOT, cli_in_process, python
from tests.support.exported import check_export
from tests.support.reading import in_small_steps, survey_of
from tests.support.rows import count, rows
from tests.support.synthetic import Rings, random_rings

TICK = 32


def summary(path, *options):
    return json.loads(cli_in_process("summary", path, "--json", *options, cwd=path.parent).stdout)


@pytest.fixture
def small(monkeypatch):
    in_small_steps(monkeypatch)
    monkeypatch.setattr(scan, "FEW_WARPS", 0)
    monkeypatch.setattr(scan, "FEW_LOSSES", 0)


def every(rings, parts):
    return [rings.end_ns * part // parts for part in range(1, parts)]


@pytest.mark.parametrize("seed", range(40))
def test_the_figures_are_those_of_the_tables(tmp_path, small, seed):
    rings = random_rings(seed, auto=seed % 2)
    rings.save(tmp_path / "r", every(rings, 12), *([64, 8] if seed % 3 == 0 else []))
    trace, (kernel,) = kerntrace.load(tmp_path / "r"), summary(tmp_path / "r")["kernels"]
    assert kernel["warps"] == len(trace.warps) == sum(trace.launches["warps"].to_pylist())
    assert trace.warps["warp_id"].to_pylist() == list(range(len(trace.warps)))
    assert sum(trace.losses["records"].to_pylist()) == trace.lost
    expected = {}
    for name, status, ns in rows(trace.ranges, "name", "status", "duration_ns"):
        if status in ("complete", "split"):
            expected.setdefault(name, []).append(ns)
    found = {row["name"]: row for row in kernel["rows"] if row["kind"] == "range"}
    assert found.keys() == expected.keys()
    for name, durations in expected.items():
        assert (found[name]["count"], found[name]["total_ns"]) == (len(durations), sum(durations))
        for percent in (50, 99):
            exact = np.percentile(durations, percent, method="inverted_cdf")
            assert found[name][f"p{percent}_ns"] == pytest.approx(exact, rel=tally.QUANTILE_ERROR)


@pytest.mark.parametrize("seed", range(20))
def test_self_times_last_from_one_segment_to_the_next(tmp_path, monkeypatch, seed):
    rng, rings, opened = random.Random(seed), Rings(), []
    warp, now = rings.warp(0), 0
    for _ in range(60):
        now += 100_000  # too far apart for the cycle count to move any time
        if opened and (len(opened) == 3 or rng.random() < 0.5):
            warp.end(opened.pop(rng.choice([-1, -1, 0])), now)
        else:
            opened.append(rng.choice([name for name in "abc" if name not in opened]))
            warp.begin(opened[-1], now)
    for name in opened[::-1]:
        warp.end(name, now := now + 100_000)
    warp.exit(now + 100_000)
    rings.save(tmp_path / "r", every(rings, 25))
    whole = summary(tmp_path / "r")["kernels"][0]["rows"]
    in_small_steps(monkeypatch)
    in_parts = summary(tmp_path / "r")["kernels"][0]["rows"]
    assert [row["self_ns"] for row in in_parts] == [row["self_ns"] for row in whole]
    assert any(row["self_ns"] < row["total_ns"] for row in whole)


def replays(count=5, blocks=12, pause_ns=300_000):
    """A graph of one kernel beside a launch that pauses, on other slots each time."""
    rings, rng = Rings(), random.Random(0)
    for replay in range(count):
        for block in range(blocks):
            at, sm = replay * 2_000_000 + block // 3 * 100_000, (block + replay) % 3
            for index in range(2):
                warp = rings.warp(
                    at + 96 * index, slot=4 * sm + index, block=(block, 0, 0), warp=index, grid=9
                )
                warp.begin("a", at + 20_000).end("a", at + 40_000)
                warp.exit(at + 60_000 + TICK * rng.randrange(1000))
        at = replay * pause_ns
        rings.warp(at, slot=12, block=(replay, 1, 0), grid=10).exit(at + 50_000)
    return rings


@pytest.mark.parametrize("long_launch", [1, 1000])
@pytest.mark.parametrize("parts", [7, 50, 400])
def test_launches_and_blocks_do_not_depend_on_the_segments(
    tmp_path, monkeypatch, parts, long_launch
):
    rings = replays()
    rings.save(tmp_path / "r", every(rings, parts))
    whole, figures = kerntrace.load(tmp_path / "r"), summary(tmp_path / "r")["kernels"][0]
    assert rows(whole.launches, "grid_id", "blocks") == [(9, 12), (10, 5), *[(9, 12)] * 4]
    tables = whole.launches.to_pylist(), whole.warps.to_pylist()
    in_small_steps(monkeypatch)
    monkeypatch.setattr(launches, "LONG_LAUNCH_PARTS", long_launch)
    trace, found = kerntrace.load(tmp_path / "r"), summary(tmp_path / "r")["kernels"][0]
    assert (trace.launches.to_pylist(), trace.warps.to_pylist()) == tables
    for name in ("slowest_blocks", "tail", "launches", "warps", "warp_ns"):
        assert found[name] == figures[name]
    assert found["median_block_ns"] == pytest.approx(
        figures["median_block_ns"], rel=tally.QUANTILE_ERROR
    )


def check_sm_counts(*paths):
    """Return the launches that the scan has counted by SM, if decoding them gives the same."""
    survey = survey_recording(read_recordings(paths))
    known = np.sort(survey.known_sm_counts(), order=["launch", "sm"])
    decoded = count_slices(survey, Scope(np.unique(known["launch"])))
    exact = ["kernel", "launch", "sm", "slices", "first_id"]
    assert known[exact].tolist() == decoded[exact].tolist()
    for name in ("start_ns", "end_ns"):
        assert known[name] == pytest.approx(decoded[name], abs=TICK)
    return set(known["launch"].tolist())


@pytest.mark.parametrize("long_launch", [1, 1000])
@pytest.mark.parametrize("most_waiting", [0, 1000])
@pytest.mark.parametrize("parts", [1, 7, 400])
def test_the_scan_counts_the_newest_launch_by_sm(
    tmp_path, monkeypatch, small, parts, most_waiting, long_launch
):
    monkeypatch.setattr(launches, "_FEWEST_COUNTED", 1)
    monkeypatch.setattr(launches, "LONG_LAUNCH_PARTS", long_launch)
    monkeypatch.setattr(launches, "MOST_WAITING_PARTS", most_waiting)
    rings = replays()
    rings.save(tmp_path / "r", every(rings, parts))
    assert check_sm_counts(tmp_path / "r") == {5}


@pytest.mark.parametrize(
    "names", ["training.v3", "flood.v1", "deadlock.v2", "ranks_kill.v2", "steps.v1 variety.v3"]
)
def test_real_launches_are_counted_by_sm(monkeypatch, names):
    monkeypatch.setattr(launches, "_FEWEST_COUNTED", 1)
    counted = check_sm_counts(*(DATA / f"{name}.ktrace" for name in names.split()))
    assert bool(counted) == (names != "deadlock.v2")  # whose only launch never ended


def test_a_launch_that_was_counted_only_in_part_is_not_taken_as_known(tmp_path, monkeypatch, small):
    """Its first share is too small to be counted, and its last is not."""
    monkeypatch.setattr(launches, "_FEWEST_COUNTED", 10)
    monkeypatch.setattr(launches, "LONG_LAUNCH_PARTS", 1)
    rings = Rings()
    for block in range(12):
        at = block * 100_000
        warp = rings.warp(at, slot=4 * (block % 2), block=(block, 0, 0))
        for step in range(20 if block == 11 else 0):
            warp.mark("u32", at + TICK * (1 + step), bits=step)
        warp.exit(at + 50_000)
    rings.save(tmp_path / "r", every(rings, 24))
    assert len(survey_of(tmp_path / "r").scan.sm_counts)
    assert check_sm_counts(tmp_path / "r") == set()


def pipeline():
    """Three launches, in each of which one warp loads for another."""
    rings = Rings()
    for launch in range(3):
        at = launch * 3_000_000
        producer, consumer = (
            rings.warp(at, slot=index, warp=index, grid=launch) for index in range(2)
        )
        producer.begin("c", at + 20_000).end("c", at + 40_000)
        producer.event(Kind.ROLE, "producer", at + 60_000)
        for key in range(8):
            at += 200_000
            producer.event(Kind.ASYNC_BEGIN, "a", at, bits=key).event(
                Kind.FLOW_OUT, "b", at + 20_000, bits=key
            )
            consumer.begin("b", at + 40_000).event(Kind.ASYNC_END, "a", at + 80_000, bits=key)
            consumer.event(Kind.FLOW_IN, "b", at + 100_000, bits=key + key // 7).end(
                "b", at + 120_000
            )
        producer.exit(at + 140_000)
        consumer.exit(at + 160_000)
    return rings


def test_pairs_roles_and_overlaps_do_not_depend_on_the_segments(tmp_path, monkeypatch):
    rings = pipeline()
    rings.save(tmp_path / "r.ktrace", every(rings, 200))

    def read():
        trace = kerntrace.load(tmp_path / "r.ktrace")
        (kernel,) = summary(tmp_path / "r.ktrace", "--overlap", "a", "b")["kernels"]
        diff = cli_in_process("diff", "r.ktrace", "r.ktrace", cwd=tmp_path).stdout
        totals = [
            (row["name"], row["role"], row["count"], row["total_ns"]) for row in kernel["rows"]
        ]
        return totals, kernel["overlaps"], kernel["notes"], trace.async_ranges, trace.flows, diff

    whole = read()
    assert whole[1][0]["both_ns"] == pytest.approx(24 * 40_000, abs=24 * TICK)
    assert ("c", "producer", 3) in [row[:3] for row in whole[0]]
    in_small_steps(monkeypatch)
    assert read() == whole
    check_export(tmp_path / "r.ktrace", tmp_path)


def test_a_hang_is_reported_alike(tmp_path, monkeypatch):
    rings = Rings(auto=True)
    for replay in range(3):
        at = replay * 1_000_000
        early, late = (rings.warp(at, slot=index, warp=index) for index in range(2))
        early.event(Kind.ROLE, "producer", at + 20_000).exit(at + 40_000)
        late.begin("p", at + 60_000, bits=replay).mark("a", at + 80_000)
        if replay < 2:
            late.end("p", at + 100_000).exit(at + 120_000)
    for at in range(3_000_000, 9_000_000, 100_000):
        rings.warp(at, slot=5, grid=at).exit(at + 50_000)
    rings.checkpoints = [Checkpoint(0, 10**9)]
    rings.save(tmp_path / "r", every(rings, 300))
    report = summary(tmp_path / "r")["unfinished"]
    assert "warp 0 (producer): exited" in report[1]
    assert "after `a` (k.cu:1), in `p` (k.cu:20), payload 2" in report[2]
    in_small_steps(monkeypatch)
    assert summary(tmp_path / "r")["unfinished"] == report


def test_a_side_ring_that_floods_while_lane_0_waits_loses_nothing(tmp_path, small):
    rings = Rings()
    warp = rings.warp(0)
    for at in range(1, 5000):
        warp.mark("a", 100 * at, 0xFFFF0000)
    warp.exit(500_000)
    rings.save(tmp_path / "r", every(rings, 40), late_sides=True)
    trace = kerntrace.load(tmp_path / "r")
    assert (len(trace.marks), trace.lost, trace.notes) == (4999, 0, [])


def test_a_ring_whose_times_go_back_is_reported_and_counted_once(tmp_path):
    rings = Rings()
    warp = rings.warp(0)
    for at in (1000, 3000, 2000, 4000):
        warp.mark("a", at, 2)
    warp.exit(5000)
    rings.save(tmp_path / "r")
    trace = kerntrace.load(tmp_path / "r")
    assert (trace.kept, trace.lost) == (rings.written, 0)
    assert "two writers" in trace.notes[0]


@pytest.mark.parametrize("options", [[], ["--launches=2-3", "--sms=1"]])
def test_a_table_is_written_a_part_at_a_time(tmp_path, monkeypatch, options):
    rings = replays()
    rings.save(tmp_path / "r", every(rings, 50))

    def export():
        cli_in_process("export", "r", "-o", "r.parquet", *options, cwd=tmp_path)
        file = pyarrow.parquet.ParquetFile(tmp_path / "r.parquet")
        return file.num_row_groups, Counter(tuple(row.items()) for row in file.read().to_pylist())

    _, whole = export()
    in_small_steps(monkeypatch)
    groups, in_parts = export()
    assert (in_parts, groups > 1, whole.total()) == (whole, True, 16 if options else 120)


def test_a_trace_decodes_a_table_only_when_it_is_used(tmp_path, monkeypatch):
    replays().save(tmp_path / "r")
    trace = kerntrace.load(tmp_path / "r")
    with monkeypatch.context() as patch:
        patch.setattr("kerntrace.decode.replay.feed", None)
        assert repr(trace) == "<kerntrace.Trace: 120 ranges, 0 marks, 0 records lost>"
        assert (len(trace.launches), trace.notes) == (6, [])
    (tmp_path / "r").write_bytes(b"")
    assert count(trace.ranges, "name") == {"a": 120}
    assert trace.ranges is trace.ranges


def test_a_large_file_that_changes_under_a_trace_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("kerntrace.recording.open_file._MOST_COPIED_BYTES", 0)
    replays().save(tmp_path / "r")
    trace = kerntrace.load(tmp_path / "r")
    (tmp_path / "r").write_bytes(b"")
    with pytest.raises(kerntrace.KerntraceError, match="has changed since it was opened"):
        len(trace.ranges)


PEAK = """
import re, sys
from kerntrace.cli import main
from kerntrace.decode import feeding, segments
segments.SEGMENT_WORDS, feeding._MOST_THREADS = 1 << 16, 2
main(sys.argv[1:], standalone_mode=False)
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


@pytest.mark.unsanitized
def test_memory_does_not_grow_with_the_recording(tmp_path):
    def peak_mib(launches):
        path = write_bulk(tmp_path / "r", launches, 1, sms=32)
        done = subprocess.check_output([sys.executable, "-c", PEAK, "summary", path], cwd=ROOT)
        assert f"{launches * 2048:,} warps".encode() in done
        return int(done.split()[-1]) / 1024

    assert peak_mib(500) - peak_mib(50) < 10  # a million more warps, in 88 MB more of file


def test_a_trace_can_be_pickled_and_read_at_exit(tmp_path, monkeypatch):
    monkeypatch.setattr("kerntrace.recording.open_file._MOST_COPIED_BYTES", 0)
    path = write_bulk(tmp_path / "r", 2, 3)
    code = "import atexit, kerntrace; t = kerntrace.load('r')\n"
    code += "atexit.register(lambda: print(len(t.ranges)))"
    assert python("-c", code, cwd=tmp_path).stdout == "50688\n"
    copy = pickle.dumps(kerntrace.load(path))
    path.unlink()
    assert len(pickle.loads(copy).ranges) == 50688


@pytest.mark.parametrize("parts", [3, 11, 60])
def test_folding_blocks_changes_no_figure(tmp_path, monkeypatch, parts):
    rings, rng = Rings(), random.Random(parts)
    for replay, block in itertools.product(range(3), range(48)):
        at, slot = replay * 3_000_000 + block // 4 * 100_000, block % 2 * 4 + block // 2 % 2 * 2
        at += slot % 4 * 25_000  # so that an SM has no pause
        for index in range(2):
            warp = rings.warp(at, slot=slot + index, block=(block % 8, block // 8, 0), warp=index)
            warp.exit(at + 60_000 + TICK * rng.randrange(1000))
    rings.save(tmp_path / "r", every(rings, parts))
    in_small_steps(monkeypatch)
    whole, figures = survey_of(tmp_path / "r"), summary(tmp_path / "r")
    monkeypatch.setattr(launches, "MOST_WAITING_PARTS", -1)
    sizes, fold = [], launches.fold
    monkeypatch.setattr(
        launches, "fold", lambda rows: sizes.append(len(fold(rows)[1])) or fold(rows)
    )
    assert survey_of(tmp_path / "r").launches.tolist() == whole.launches.tolist()
    assert (summary(tmp_path / "r"), whole.launches["blocks"].tolist()) == (figures, [48] * 3)
    assert sum(sizes) > 0


@pytest.mark.parametrize("long_launch", [1, 1000])
def test_a_block_whose_warps_are_drained_apart_is_folded_as_one(tmp_path, monkeypatch, long_launch):
    rings = Rings()
    for block, index in itertools.product(range(60), range(2)):
        at = block // 2 * 100_000 + block % 2 * 50_000
        rings.warp(at, slot=block % 2 * 2 + index, block=(block, 0, 0), warp=index).exit(
            at + 90_000
        )
    for slot in (0, 3):  # the drain reads these a round behind the others
        rings.runs[32 * slot] = [(ns + 700_000, *rest) for ns, *rest in rings.runs[32 * slot]]
    rings.end_ns += 700_000
    rings.save(tmp_path / "r", range(700_000, rings.end_ns, 700_000))
    in_small_steps(monkeypatch)
    monkeypatch.setattr(launches, "MOST_WAITING_PARTS", -1)
    monkeypatch.setattr(launches, "LONG_LAUNCH_PARTS", long_launch)
    assert rows(kerntrace.load(tmp_path / "r").launches, "blocks", "warps") == [(60, 120)]
