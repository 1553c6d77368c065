"""What an export draws, and what a recording keeps at its size cap. The recordings are made up."""

import re
from collections import Counter

import numpy as np
import pytest

import kerntrace
from kerntrace.analysis import residency
from kerntrace.common.arrays import alike
from kerntrace.common.spans import parse_spans
from kerntrace.common.symbols import matches
from kerntrace.config import Selection
from kerntrace.decode import scan
from kerntrace.errors import KerntraceError
from kerntrace.perfetto import occupancy, quotas, writer
from kerntrace.recording.format import ActivityKind, KernelInfo, ModuleInfo
from kerntrace.recording.reader import Window, read_recording
from kerntrace.recording.sites import Kind
from tests.support.commands import cli_in_process
from tests.support.exported import COUNTERS, SLICES
from tests.support.reading import coverage_of, in_small_steps
from tests.support.rows import count, rows
from tests.support.synthetic import SITES, Rings
from tests.support.trace_processor import open_trace

PERIOD = 1 << 20


def launches(kernels, slots=range(16), marks=3):
    """Kernels 1 and 2 are two builds of `tuned`. A warp has 1 + `marks` slices."""
    names = [KernelInfo(name, 1, 1, []) for name in ("tuned", "tuned", "ns::other<1>")]
    rings = Rings(modules=[ModuleInfo(1, names, SITES)])
    for number, kernel in enumerate(kernels):
        for slot in slots:
            at = number * PERIOD + 32 * slot
            warp = rings.warp(at, slot=slot, block=(slot, 0, 0), grid=number, kernel=kernel)
            for step in range(marks):
                warp.mark("u32", at + 32 * (1 + step), bits=step)
            warp.exit(at + 32 * (1 + marks))
    return rings


def draw(rings, tmp_path, drains=(), **wanted):
    """Return the slices, how many warps each launch has on each SM, and the notes."""
    rings.save(tmp_path / "r", drains)
    writer.write_perfetto(coverage_of(tmp_path / "r"), tmp_path / "t", Selection(**wanted))
    with open_trace(tmp_path / "t") as processor:
        slices = processor.rows(SLICES)
        assert processor.rows("select count(*) from slice")[0][0] <= Selection(**wanted).max_slices
        notes = processor.rows(
            "select s.name from slice s join track t on track_id = t.id where t.name = 'Notes'"
        )
    warps = Counter((ts // PERIOD, sm) for sm, _, name, ts, _ in slices if name.startswith("block"))
    return slices, warps, " ".join(note for (note,) in notes)


def test_a_long_run_shows_the_latest_whole_launches_of_each_kernel(tmp_path):
    rings = launches([3, 3, *[1] * 16, *[2] * 982])
    slices, warps, notes = draw(rings, tmp_path, max_slices=2000)
    detailed = [0, 1, *range(987, 1000)]
    assert warps == {(launch, f"SM {sm}"): 4 for launch in detailed for sm in range(4)}
    assert Counter(name for _, track, name, *_ in slices if track == "Launches") == {
        "ns::other<1>": 2,
        "tuned": 13,
        "tuned (warps left out)": 985,
    }
    assert "only the warps of launches 0-1,987-999, of 1,000. For the other 63,040 slices" in notes
    assert "kerntrace export" in notes


@pytest.mark.parametrize("most_undrawn", [0, 1000])
def test_a_launch_that_is_too_big_shows_whole_sms(tmp_path, monkeypatch, most_undrawn):
    monkeypatch.setattr(quotas, "_MOST_UNDRAWN", most_undrawn)
    _, warps, notes = draw(launches([1, 1], marks=49), tmp_path, max_slices=450)
    assert warps == {(1, "SM 0"): 4, (1, "SM 1"): 4}
    assert "only some warps of launch 1, of 2" in notes


@pytest.mark.parametrize("are_decoded_apart", [False, True])
def test_each_kernel_gets_a_whole_sm_if_the_room_allows(tmp_path, monkeypatch, are_decoded_apart):
    """Equal shares would give the later kernel only part of one, and the earlier three."""
    if are_decoded_apart:
        monkeypatch.setattr(quotas, "_by_magnitude", alike)
        monkeypatch.setattr(quotas, "_MOST_UNDRAWN", 0)
    rings = launches([3], marks=19)
    for slot in range(16):
        warp = rings.warp(PERIOD, slot=slot, block=(slot, 0, 0), grid=1, kernel=1)
        for step in range(99):
            warp.mark("u32", PERIOD + 32 * (1 + step), bits=step)
        warp.exit(PERIOD + 3200)
    slices, warps, _ = draw(rings, tmp_path, max_slices=580)
    assert warps == {(0, "SM 0"): 4, (0, "SM 1"): 4, (1, "SM 0"): 4}
    assert not [name for _, _, name, *_ in slices if "earlier slices left out" in name]


def test_an_sm_that_is_too_big_shows_its_newest_slices(tmp_path, monkeypatch):
    in_small_steps(monkeypatch)
    slices, warps, _ = draw(
        launches([1], marks=500), tmp_path, range(0, 16_000, 700), max_slices=105
    )
    assert warps == {(0, "SM 0"): 4}
    own = [(name, ts // 32) for _, track, name, ts, _ in slices if track == "slot 0"]
    assert own == [
        ("block 0 warp 0 (earlier slices left out)", 0),
        *(("u32", step) for step in range(477, 501)),
    ]


def test_async_ranges_of_warps_left_out_are_left_out(tmp_path):
    rings = Rings()
    warp = rings.warp(0)
    for step in range(500):
        warp.event(Kind.ASYNC_BEGIN, "a", 128 * step, bits=step)
        warp.event(Kind.ASYNC_END, "a", 128 * step + 64, bits=step)
    warp.exit(64_000)
    slices, _, _ = draw(rings, tmp_path, max_slices=106)
    assert [ts // 128 for _, track, _, ts, _ in slices if track == "in flight"] == [
        *range(450, 500)
    ]


def test_an_overview_that_is_too_big_stays_near_the_warps(tmp_path):
    rings = launches([1] * 10, slots=[0])
    for step in range(1000):
        rings.act(ActivityKind.MEMSET, "memset", step * PERIOD // 100, step * PERIOD // 100 + 5)
    slices, _, notes = draw(rings, tmp_path, launches=((4, 4),), max_slices=109)
    times = [ts / PERIOD for _, _, name, ts, _ in slices if name == "memset"]
    assert (len(times), round(min(times), 1), round(max(times), 1)) == (100, 3.5, 4.5)
    assert "leaves out 909 launch, stream, host or loss slices" in notes


def test_export_options_choose_warps_but_not_the_summary(tmp_path):
    launches([3, 1, 3, 3, 2]).save(tmp_path / "r.ktrace")
    done = cli_in_process(
        "export", "r.ktrace", "--kernel=other", "--launches=1-2,3-", "--sms=2", cwd=tmp_path
    )
    with open_trace(tmp_path / "r.pftrace") as processor:
        found = [row for row in processor.rows(SLICES) if row[2].startswith("block")]
    assert Counter((ts // PERIOD, sm) for sm, _, _, ts, _ in found) == {
        (2, "SM 2"): 4,
        (3, "SM 2"): 4,
    }
    assert "Kept 240 events" in done.stderr
    assert "only the warps that fit --kernel 'other' --launches 1-2,3- --sms 2" in done.stderr

    before = (tmp_path / "r.pftrace").read_bytes()
    errors = cli_in_process("export", "r.ktrace", "--launches=9", cwd=tmp_path, status=1).stderr
    assert "the recording has launches 0-4, on SMs 0-3, of ns::other<1>, tuned" in errors
    assert (tmp_path / "r.pftrace").read_bytes() == before


@pytest.mark.parametrize("text", ["", "3-1", "a", "1,,2", "-4", "99999999999", "1," * 64 + "1"])
def test_bad_lists(text):
    with pytest.raises(KerntraceError, match="; "):
        parse_spans(text)


@pytest.mark.parametrize(
    ("pattern", "fits"),
    [("gemm", True), ("ns::gemm", True), ("*<float>", True), ("_ZN2ns*", True), ("gem", False)],
)
def test_kernel_patterns(pattern, fits):
    assert matches([pattern], "_ZN2ns4gemmIfEEvPT_") == fits


@pytest.mark.parametrize(("samples", "drawn"), [(None, "0-"), (40, "0-"), (40, "1"), (4, "1")])
def test_occupancy_against_the_plain_loop(tmp_path, monkeypatch, samples, drawn):
    if samples:
        in_small_steps(monkeypatch)
        monkeypatch.setattr(scan, "FEW_WARPS", 10)
        monkeypatch.setattr(residency, "MAX_SAMPLES", samples)
    launches([1, 3, 1], marks=5).save(tmp_path / "r", [100, 300, PERIOD + 200, PERIOD + 400])
    trace = kerntrace.load(tmp_path / "r")
    cli_in_process("export", "r", f"--launches={drawn}", cwd=tmp_path)
    is_open = np.zeros((16, 3 * PERIOD), bool)
    for sm, slot, start, length in rows(trace.warps, "sm", "slot", "start_ns", "duration_ns"):
        is_open[4 * sm + slot, start : start + length] = True
    truth = {"Resident": is_open.sum(0), "SMs": is_open.reshape(4, 4, -1).any(1).sum(0)}
    with open_trace(tmp_path / "r.pftrace") as processor:
        found = processor.rows(f"{COUNTERS} order by ts")
    for word, counts in truth.items():
        names, times, values = zip(*(row[1:] for row in found if word in row[1]), strict=True)
        assert {name.endswith(", mean") for name in names} == {bool(samples)}
        means = np.add.reduceat(counts, times) / np.diff([*times, len(counts)])
        assert values == pytest.approx(means)
        assert max(values) > 1 or samples == 4


@pytest.mark.parametrize(("enough_warps", "detailed"), [(16, [0]), (17, [0, 1])])
def test_of_launches_drawn_in_part_only_so_many_get_their_occupancy_in_detail(
    tmp_path, monkeypatch, enough_warps, detailed
):
    monkeypatch.setattr(scan, "FEW_WARPS", 10)
    monkeypatch.setattr(occupancy, "_ENOUGH_WARPS", enough_warps)
    draw(launches([1, 3], marks=49), tmp_path, max_slices=450)
    with open_trace(tmp_path / "t") as processor:
        found = processor.rows(COUNTERS)
    samples = Counter(ts // PERIOD for _, name, ts, _ in found if "Resident" in name)
    assert sorted(launch for launch in samples if samples[launch] > 2) == detailed


def test_at_the_size_cap_the_newest_data_stays_and_the_rest_is_counted(tmp_path):
    rings, cap = launches([1] * 200, marks=10), 200_000
    drains = [(number + 0.5) * PERIOD for number in range(200)]
    sizes = rings.save(tmp_path / "r", drains, max_bytes=cap, packs=False)
    assert cap // 2 < (tmp_path / "r").stat().st_size <= cap
    assert [path.name for path in tmp_path.iterdir()] == ["r"]
    trace = kerntrace.load(tmp_path / "r")
    assert trace.kept + trace.lost == rings.written
    grids = trace.launches["grid_id"].to_pylist()
    assert grids == list(range(200 - len(grids), 200))
    assert set(list(count(trace.marks, "launch").values())[1:]) == {160}
    note, silent = trace.notes
    assert "may have lost them all" in silent
    assert re.search(f"size cap, and let go of {trace.lost:,} records.*--max-size", note)

    # A capture under `kerntrace run` still finds its own part.
    window = kerntrace.Trace(read_recording(tmp_path / "r", Window(sizes[189], sizes[194], 1)))
    assert (window.launches["grid_id"].to_pylist(), window.lost) == ([*range(190, 195)], 0)
