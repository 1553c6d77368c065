"""Several processes, and several recordings, in one trace."""

import pytest

import kerntrace
from kerntrace.decode.stream_ranges import ActivityGaps
from kerntrace.recording import merge, writer
from kerntrace.recording.format import ActivityKind, Cut, KernelInfo, Machine, ModuleInfo
from kerntrace.recording.merge import read_recordings
from kerntrace.recording.reader import read_recording
from tests.support import scene_checks
from tests.support.commands import DATA, cli_in_process
from tests.support.rows import count, rows
from tests.support.synthetic import SITES, Rings
from tests.support.trace_processor import open_trace

GROUPS = "select name from track where parent_id is null and name glob '?PU*' order by 1"


def test_a_killed_ranks_events_survive_in_a_group_of_its_own(tmp_path):
    scene_checks.check_ranks(kerntrace.load(DATA / "ranks_kill.v2.ktrace"))
    cli_in_process("export", DATA / "ranks_kill.v2.ktrace", "-o", "t.pftrace", cwd=tmp_path)
    with open_trace(tmp_path / "t.pftrace") as processor:
        gpus = [name.partition("), ")[2] for (name,) in processor.rows(GROUPS) if name[0] == "G"]
    assert gpus == ["rank 0", "rank 1"]


def test_real_recordings_keep_all_they_hold(tmp_path):
    paths = [DATA / name for name in ("steps.v1.ktrace", "deadlock.v2.ktrace", "variety.v1.ktrace")]
    merged, each = kerntrace.Trace(read_recordings(paths)), list(map(kerntrace.load, paths))
    for table, columns in (("ranges", ("kernel", "name", "status")), ("activity", ("name", "pid"))):
        counts = [count(getattr(one, table), *columns) for one in each]
        assert count(getattr(merged, table), *columns) == sum(counts[1:], counts[0])
    starts = [at + one.unix_ns for one in each for (at,) in rows(one.launches, "start_ns")]
    found = [at + merged.unix_ns for (at,) in rows(merged.launches, "start_ns")]
    assert max(abs(a - b) for a, b in zip(found, sorted(starts), strict=True)) < 200_000
    assert merged.launches["activity_id"].null_count == 1  # the deadlock's


def record(monkeypatch, path, machine, unix_ns, kernels):
    """A launch of each kernel, at 1 ms. Every such recording has the same pid."""
    modules = [
        ModuleInfo(id, [KernelInfo(name, 1, 1, [])], SITES) for id, name in enumerate(kernels, 1)
    ]
    rings = Rings(modules=modules)
    for number in range(len(kernels)):
        rings.warp(10**6, slot=number, kernel=number + 1).mark("a", 10**6 + 64).exit(10**6 + 128)
    monkeypatch.setattr(writer, "this_machine", lambda _: machine)
    monkeypatch.setattr(writer, "time", type("Clock", (), {"time_ns": lambda: unix_ns}))
    monkeypatch.setattr(writer, "host_clock_ns", lambda: 1)
    rings.save(path)
    return path


@pytest.mark.parametrize(
    ("second", "shift", "note"),
    [
        (Machine("b", "boot b", 77, 2_000_000), 5_000_000, "up to 3 ms apart"),
        (Machine("b", "boot b", 77, None), 5_000_000, "unknown error: the clock of b"),
        (Machine("a", "boot a", 4_000_500, 1_000_000), 4_000_000, "adds no error"),
    ],
)
def test_recordings_are_aligned_and_the_error_is_stated(tmp_path, monkeypatch, second, shift, note):
    first, epoch = Machine("a", "boot a", 500, 1_000_000), 1_800_000_000 * 10**9
    paths = [
        record(monkeypatch, tmp_path / "b.ktrace", second, epoch + 5_000_000, ["y", "z"]),
        record(monkeypatch, tmp_path / "a.ktrace", first, epoch, ["x", "y"]),
    ]
    merged = kerntrace.Trace(read_recordings(paths))
    launches = rows(merged.launches, "kernel", "host", "pid", "start_ns")
    assert sorted((*row[:3], round(row[3], -3)) for row in launches) == sorted(
        [("x", "a", 1, 10**6), ("y", "a", 1, 10**6)]
        + [(name, second.name, 1, 10**6 + shift) for name in "yz"]
    )
    assert (merged.clock_error_ns >= 3_000_000) == ("3 ms" in note)

    errors = cli_in_process("export", *paths, "-o", "all.pftrace", cwd=tmp_path).stderr
    assert note in errors
    assert "y: 2 launches" in errors
    with open_trace(tmp_path / "all.pftrace") as processor:
        assert len(processor.rows(GROUPS)) == 2
        tracks = processor.rows("select count(distinct track_id) from slice where name = 'a'")
    assert tracks == [(4,)]


def test_what_one_recordings_cap_let_go_is_not_forgotten_and_excuses_no_other(
    tmp_path, monkeypatch
):
    parts = {}
    for name, later_ns, row_ns, grid_id in ("whole", 0, 1000, 9), ("capped", 5000, 10**9, 1):
        rings = Rings()
        rings.warp(1000).exit(9000)
        rings.act(ActivityKind.KERNEL, "k", row_ns, row_ns + 8000, amount=grid_id)
        rings.save(path := tmp_path / name)
        parts[path] = part = read_recording(path)
        part.machine, part.unix_ns = Machine(name), later_ns
    part.cut, part.lacks_activity = Cut(activities=3, activity_until_ns=10**6), True
    monkeypatch.setattr(merge, "read_recording", parts.get)

    merged = read_recordings(list(parts))
    assert (merged.cut.activities, ActivityGaps.of(merged).until_ns) == (3, 10**6 + 5000)
    trace = kerntrace.Trace(merged)
    assert trace.launches["activity_id"].null_count == 2  # the later replay does not stand in
    assert any("the streams' tracks lack 2 traced launches" in note for note in trace.notes)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [(["-o", "x.pftrace"], 1, "given twice"), ([], 2, "name the merged trace with -o")],
)
def test_bad_merges(tmp_path, arguments, status, message):
    twice = [DATA / "steps.v1.ktrace"] * 2
    assert (
        message in cli_in_process("export", *twice, *arguments, cwd=tmp_path, status=status).stderr
    )
