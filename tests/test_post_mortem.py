"""The report on unfinished launches, from real recordings and made-up ones."""

import re

import pytest

import kerntrace
from kerntrace.analysis.unfinished import running_launches
from kerntrace.recording.format import Checkpoint
from tests.support import endings
from tests.support.commands import DATA, cli_in_process
from tests.support.manual import samples
from tests.support.reading import survey_of
from tests.support.rows import count, rows
from tests.support.synthetic import ALL, Rings
from tests.support.trace_processor import open_trace


def report(rings, tmp_path, seen_ns=None, **options):
    rings.checkpoints = [Checkpoint(0, seen_ns)] if seen_ns else []
    rings.anchors = [(0, 0, 1)]
    rings.save(tmp_path / "r.ktrace", **options)
    text = cli_in_process("export", "r.ktrace", cwd=tmp_path).stderr
    return re.findall(r"^(?:Launch \d|  \d+ blocks|  blocks? |  and ).*", text, re.MULTILINE)


@pytest.mark.parametrize("how", endings.STATUSES)
def test_each_ending_loads_in_the_trace_processor_with_its_last_events(tmp_path, how):
    recording = DATA / f"ended_by_{how}.v2.ktrace"
    endings.check_trace(kerntrace.load(recording))
    endings.check_report(
        cli_in_process("export", recording, "-o", "t.pftrace", cwd=tmp_path).stderr, how
    )
    with open_trace(tmp_path / "t.pftrace") as processor:
        found = processor.rows(
            """select name, count(*), min(dur) from slice
            where name glob '*(unfinished)' and name not glob 'block*' group by 1 order by 1"""
        )
    assert [(name.split()[0], slices) for name, slices, _ in found] == [
        ("barrier", 8),
        ("doomed", 1),
        ("meet", 8),
        ("stuck", 4),
    ]
    assert (min(ns for *_, ns in found) > 5e8) == (how not in endings.FAULTS)


def test_the_manual_shows_the_deadlock_examples_real_report(tmp_path):
    text = cli_in_process("summary", DATA / "deadlock.v2.ktrace", cwd=tmp_path).stdout
    for page, index in (("README.md", -1), ("docs/hangs.md", 0)):
        assert text.endswith(samples(page, "text")[index])


def test_a_real_report_says_that_the_producer_lacks_one_arrival(tmp_path):
    recording = DATA / "stuck.v3.ktrace"
    unwrapped = cli_in_process("export", recording, "-o", "t.pftrace", cwd=tmp_path).stderr
    endings.check_mbarriers(unwrapped, "pipeline")
    text = cli_in_process("summary", recording, cwd=tmp_path).stdout
    assert text.endswith(samples("docs/hangs.md", "text")[1])


def test_the_odd_one_comes_first_and_finished_blocks_are_left_out(tmp_path):
    rings = Rings(auto=True)
    for block in range(6):
        warp = rings.warp(0, slot=2 * block, block=(block, 1, 0)).begin("p", 100, bits=17)
        rings.warp(0, slot=2 * block + 1, block=(block, 1, 0), warp=1).exit(500)
        if block == 5:
            warp.end("p", 200).exit(300)
        else:
            warp.wait("barrier" if block == 3 else "mbarrier", 1000)
    inside = "in `p` (k.cu:20), payload 17, for 2 s"
    assert report(rings, tmp_path, 2 * 10**9) == [
        "Launch 0 (k) had not finished, with 5 warps left:",
        f"  block (3,1,0), warp 0: in barrier wait (k.cu:60), {inside}",
        f"  4 blocks, warp 0: in mbarrier wait (k.cu:61), {inside}",
        "  5 blocks, warp 1: exited",
    ]


def test_warps_that_are_in_nothing_or_only_in_part(tmp_path):
    rings = Rings(auto=True)
    rings.warp(0)
    rings.warp(0, slot=1, warp=1).begin("a", 100).wait("barrier", 200, 10**9)
    rings.warp(0, slot=2, warp=2).begin("a", 100).end("a", 200, ALL - 1).exit(300, ALL - 1)
    rings.warp(0, slot=3, warp=3).exit(100, 1).wait("mbarrier", 200, mask=ALL - 1)
    assert report(rings, tmp_path, 3 * 10**9)[1:] == [
        "  block 0, warp 0: before any marker or wait, for 3 s",
        "  block 0, warp 1: after barrier wait (k.cu:60), in `a` (k.cu:1), for 2 s",
        "  block 0, warp 2: in `a` (k.cu:1), for 3 s",
        "  block 0, warp 3: in mbarrier wait (k.cu:61), 31 lanes, for 3 s",
    ]


def test_payloads_that_all_differ_do_not_split_a_group(tmp_path):
    rings = Rings()
    for block in range(9):
        rings.warp(0, slot=block, block=(block, 0, 0)).begin("p", 100, bits=block)
    assert report(rings, tmp_path, 10**9)[1:] == [
        "  9 blocks, warp 0: in `p` (k.cu:20), payloads vary, for 1 s"
    ]


def test_a_warp_whose_exit_was_lost_is_not_called_unfinished(tmp_path):
    rings = Rings()
    rings.warp(0).mark("a", 100).exit(200)
    assert report(rings, tmp_path, 10**9, spoil=lambda _, at, word: 0 if at == 2 else word) == []
    assert count(kerntrace.load(tmp_path / "r.ktrace").warps, "unfinished") == {False: 1}


def test_a_hang_does_not_swamp_the_summarys_shares(tmp_path):
    rings = Rings()
    rings.warp(0).begin("a", 0).end("a", 32_000).begin("b", 64_000)
    report(rings, tmp_path, 10**9)
    assert re.search(r" a +1 .* 50\.0%", cli_in_process("summary", "r.ktrace", cwd=tmp_path).stdout)
    assert rows(kerntrace.load(tmp_path / "r.ktrace").ranges, "status") == [
        ("complete",),
        ("no_end",),
    ]


def test_running_launches_are_told_from_finished_ones(tmp_path):
    rings = Rings()
    rings.warp(0, grid=1).exit(100)
    rings.warp(200, grid=2).mark("a", 300)
    rings.warp(0, slot=1, grid=3, mask=0xFF).exit(5000, 0xFF)
    rings.warp(0, slot=2, grid=4).exit(100, 1).mark("a", 4000, 2)
    rings.save(tmp_path / "r", [1000])
    assert running_launches(survey_of(tmp_path / "r").scan) == {(0, 2, 1): 1000, (0, 4, 1): 5000}
