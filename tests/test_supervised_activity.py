"""What the supervisor makes of activity as it comes: a switch's filter, and kernels' times."""

import numpy as np
import pytest

from kerntrace.recording.format import ACTIVITY, ActivityKind, RangeFlag
from kerntrace.recording.module_table import ModuleTable
from kerntrace.sampling.gate import GATE_ROW
from kerntrace.sampling.kernel_times import KernelTimes
from kerntrace.supervisor import standby


def table(dtype, **columns):
    rows = np.zeros(max(np.size(each, 0) for each in columns.values() if np.ndim(each)), dtype)
    for name, values in columns.items():
        rows[name] = values
    return rows


@pytest.fixture
def switch(monkeypatch):
    """It is on from 100 to 200, and again from 300."""
    monkeypatch.setattr(standby, "host_clock_ns", iter([100, 200, 300]).__next__)
    own = standby.OutsideSwitch(writer=None)
    assert [own.toggle() for _ in range(3)] == [True, False, True]
    return own


def test_only_what_began_while_recording_was_on_is_kept(switch):
    starts = np.array([50, 99, 100, 199, 200, 299, 300, 1000])
    rows = table(ACTIVITY, kind=ActivityKind.KERNEL, start_ns=starts, end_ns=starts + 5, amount=7)
    kept = switch.keep(1, rows)
    assert kept[["start_ns", "amount"]].tolist() == [(100, 7), (199, 7), (300, 7), (1000, 7)]


def test_a_range_that_spans_a_switch_gets_no_slices_on_streams(switch):
    ranges = {"kind": ActivityKind.HOST_RANGE, "amount": RangeFlag.DERIVED}
    rows = table(ACTIVITY, start_ns=110, end_ns=[190, 250, 350], **ranges)
    assert switch.keep(1, rows)["amount"].tolist() == [RangeFlag.DERIVED, 0, 0]


def test_a_stratums_time_is_the_mean_of_its_name_and_size_or_else_grows_with_its_size():
    kernel = {"untraced_registers": 1, "traced_registers": 1, "side_effects": []}
    kernels = [{"name": name, **kernel} for name in ("first", "second")]
    (modules := ModuleTable()).add({"digest": "", "kernels": kernels, "sites": []}, None)
    times, first, second = KernelTimes(modules), 2**64 - 1, 5
    times.names = {first: "first", second: "second"}
    for name, kind, blocks, ns in [
        (first, ActivityKind.KERNEL, [4, 7, 8], [1000, 2000, 50_000]),
        (first, ActivityKind.KERNEL, [5], [6000]),
        (second, ActivityKind.KERNEL, [4], [700]),
        (second, ActivityKind.CALL, [4], [9000]),
    ]:
        grids = [(each, 1, 1) for each in blocks]
        times.add(table(ACTIVITY, name=name, kind=kind, grid=grids, end_ns=ns))
    strata = table(GATE_ROW, kernel=[1, 1, 2, 2, 2], size=[3, 4, 3, 4, 20])
    *timed, small, large = times.mean_ns(strata).tolist()
    assert timed == [3000, 50_000, 700]
    assert 0 < 1000 * small < large
