"""The sampler's policy, by simulation. No GPU takes part."""

import itertools
from collections import Counter

import numpy as np
import pytest

from kerntrace.config import LaunchChoice, ProbeConfig, RunSettings
from kerntrace.device.drain import Pulse
from kerntrace.sampling.policy import stride_of
from kerntrace.sampling.sampler import Sampler
from tests.support.simulated_run import (
    MIB,
    MS,
    SECOND,
    US,
    Disk,
    Launch,
    SimulatedRun,
    training_step,
)

MINUTE, HOUR = 60 * SECOND, 3600 * SECOND


def shares_of(step):
    ns = Counter()
    for each in step:
        ns[each.kernel] += each.ns
    return {kernel: own / ns.total() for kernel, own in ns.items()}


def kernels_of(run, since_ns=0):
    return Counter(each.launch.kernel for each in run.probed if each.start_ns >= since_ns)


@pytest.mark.parametrize("seed", range(3))
def test_a_minute_of_training_covers_every_kernel_that_matters(seed):
    run = SimulatedRun(step := training_step(), seed=seed).run_until(MINUTE)
    wanted = {kernel for kernel, share in shares_of(step).items() if share >= 0.005}
    assert len(wanted) > 20
    assert wanted <= set(kernels_of(run))
    assert run.disk.record_bytes < 80 * MIB


def test_a_day_fits_the_cap_and_is_sampled_to_its_end():
    run = SimulatedRun(training_step()).run_until(10 * MINUTE).run_until(24 * HOUR, 3 * SECOND)
    assert 150 * MIB < run.disk.record_bytes < 768 * MIB
    edges = [0, *(MINUTE << doublings for doublings in range(11)), 24 * HOUR]
    picks, _ = np.histogram([each.start_ns for each in run.probed], edges)
    assert picks.min() >= 5
    assert len(run.disk.logs) < 2 * len(run.probed)


def test_tiny_launches_do_not_make_the_log_grow_with_the_run():
    run = SimulatedRun([Launch(1, 3 * US, 100)] * 300).run_until(MINUTE)
    first = len(run.probed)
    assert first > 100
    assert len(run.run_until(32 * MINUTE, SECOND).probed) < 16 * first


def test_one_stall_of_the_supervisor_does_not_slow_sampling_for_good():
    run = SimulatedRun([Launch(1, MS, 999)] * 10).run_until(SECOND)
    run.disk.ns += 20 * SECOND
    assert kernels_of(run.run_until(31 * SECOND), 21 * SECOND)[1] > 10


def test_picks_follow_gpu_time():
    step = [Launch(1, 600 * US, 999), *[Launch(2, 30 * US, 999)] * 10, Launch(3, 100 * US, 999)]
    picks = kernels_of(SimulatedRun(step).run_until(2 * MINUTE))
    assert picks.total() > 100
    assert {kernel: count / picks.total() for kernel, count in picks.items()} == pytest.approx(
        shares_of(step), abs=0.02
    )


def test_each_size_of_a_kernel_is_covered():
    step = [Launch(1, 10 * US << size, 999, size) for size in range(6)]
    run = SimulatedRun(step).run_until(10 * SECOND)
    assert {each.launch.size for each in run.probed} == set(range(6))


@pytest.mark.parametrize("step_ms", [10, 250, 500, 2000])
def test_it_does_not_lock_onto_a_steps_period(step_ms):
    """Two of these periods are multiples of the sampler's own."""
    run = SimulatedRun([Launch(1, step_ms * MS // 1000, 999)] * 1000)
    while len(run.probed) < 200:
        run.run_until(run.disk.ns + MINUTE)
    quarters = np.bincount([each.place // 250 for each in run.probed], minlength=4)
    assert quarters / quarters.sum() == pytest.approx([0.25] * 4, abs=0.1)


@pytest.mark.parametrize("ranks", [1, 4])
def test_a_pick_starts_only_when_its_process_has_none_left_to_drain(ranks):
    run = SimulatedRun(training_step(), ranks=ranks).run_until(MINUTE)
    for pid in range(ranks):
        own = [each for each in run.probed if each.pid == pid]
        assert len(own) > 5
        assert all(a.written_ns <= b.start_ns for a, b in itertools.pairwise(own))
    assert run.disk.record_bytes < 150 * MIB


@pytest.mark.parametrize(("budget", "ranks"), [(2, 1), (0.2, 1), (20, 1), (2, 4)])
@pytest.mark.parametrize("is_sparse", [False, True])
def test_probed_launches_take_no_more_than_the_budget(budget, ranks, is_sparse):
    run = SimulatedRun([Launch(1, 100 * MS, 999, is_sparse=is_sparse)], budget=budget, ranks=ranks)
    run.run_until(5 * MINUTE, 250 * MS)
    steady = run.probed[ranks:]
    assert 0.3 * budget < 100 * sum(each.launch.ns for each in steady) / run.disk.ns <= budget


def test_a_slow_disk_or_a_busy_host_means_fewer_picks():
    step = [Launch(1, MS, MIB // 4)] * 10
    usual = len(SimulatedRun(step).run_until(MINUTE).probed)
    slow = len(SimulatedRun(step, disk=Disk(100e3)).run_until(MINUTE).probed)
    busy = len(SimulatedRun(step).run_until(MINUTE, 2 * SECOND).probed)
    assert 0 < slow < usual / 3
    assert 0 < busy < usual / 3


def test_it_moves_on_when_the_program_does():
    run = SimulatedRun(training_step()).run_until(3 * SECOND)
    run.programs[0].change_to([Launch(kernel, MS, 999) for kernel in (50, 51, 52)])
    run.run_until(8 * SECOND)
    assert set(kernels_of(run, 4 * SECOND)) == {50, 51, 52}


def test_new_kernels_may_come_at_any_moment():
    run = SimulatedRun(step := [Launch(1, 100 * US, 999)])
    for kernel in range(2, 200):
        run.programs[0].change_to(step := [*step, Launch(kernel, 100 * US, 999)])
        run.run_until(kernel * 50 * MS)
    assert len(kernels_of(run)) > 15


def test_a_launch_that_overflows_empty_rings_is_given_up():
    run = SimulatedRun([Launch(1, 5 * MS, 999, overflows=True), Launch(2, MS, 999)])
    picks = kernels_of(run.run_until(MINUTE))
    assert [stride_of(each.turn) for each in run.probed if each.launch.kernel == 1] == [16, 16]
    assert picks[2] > 20


def test_picks_have_every_sm_if_there_is_room_and_otherwise_rotate_over_them():
    step = [Launch(1, 50 * US, 2 * MIB), Launch(2, 2 * MS, 40 * MIB)] * 20
    run = SimulatedRun(step).run_until(20 * MINUTE)
    strides = [stride_of(each.turn) for each in run.probed]
    assert {(each.launch.kernel, stride_of(each.turn)) for each in run.probed} == {(1, 1), (2, 16)}
    assert [each.stride for each in run.log.picks] == strides
    late = Counter(each.turn for each in run.probed if stride_of(each.turn) == 16)
    assert len(late) == 16
    assert max(late.values()) < 2 * min(late.values())


def test_every_sm_runs_the_probes_of_a_thinned_pick_if_the_rings_can_take_that():
    fits, has_side_rings = (Launch(kernel, 500 * US, 24 * MIB) for kernel in (1, 2))
    too_large, overflows = Launch(3, 2 * MS, 40 * MIB), fits._replace(kernel=4, overflows=True)
    run = SimulatedRun([fits, has_side_rings, too_large, overflows] * 20, siftable={1, 3, 4})
    sifted = {kernel: [] for kernel in range(1, 5)}
    for pick in run.run_until(2 * MINUTE).log.picks:
        assert pick.stride > 1
        sifted[pick.stratum.kernel].append(pick.is_sifted)
    assert [set(sifted[kernel]) for kernel in (1, 2, 3)] == [{1}, {0}, {0}]
    assert sifted[4] == [1, 0, 0]


@pytest.mark.parametrize(
    ("room", "large", "small"), [(1 << 22, 0, 0), (1 << 26, 0, 1), (1 << 28, 1, 1)]
)
def test_larger_rings_take_a_larger_launch_on_every_sm(room, large, small):
    step = [Launch(1, 2 * MS, 40 * MIB), Launch(2, 500 * US, 24 * MIB)]
    run = SimulatedRun(step, siftable={1, 2})
    run.programs[0].pulse = Pulse(room=room)
    picks = [each for each in run.run_until(2 * MINUTE).log.picks if each.stride > 1]
    assert {(each.stratum.kernel, each.is_sifted) for each in picks} == {(1, large), (2, small)}


def test_a_choice_of_sms_or_blocks_is_not_thinned_further():
    run = SimulatedRun(training_step(), config=ProbeConfig(sms=((0, 3),))).run_until(10 * SECOND)
    assert ({each.turn for each in run.probed}, run.log.thins) == ({0}, False)


def test_a_stop_is_logged():
    sampler, _ = sampler_with_a_launch(disk := Disk(ns=77))
    sampler.note_crowding(1, True)
    sampler.step()
    assert [stop for each in disk.logs for stop in each.stops] == [(1, 77)]


def test_the_log_has_every_pick_and_true_counts():
    run = SimulatedRun([Launch(1, MS, 999), Launch(2, MS, 999), Launch(2, MS, 999)])
    log = run.run_until(10 * SECOND).log
    assert [each.stratum.kernel for each in log.picks] == [
        each.launch.kernel for each in run.probed
    ]
    steps = run.programs[0].next_step_ns // (3 * MS)
    assert {each.kernel: sum(count) for each, count in log.counts.items()} == {
        1: steps,
        2: 2 * steps,
    }


def sampler_with_a_launch(disk, choice=LaunchChoice()):  # noqa: B008
    sampler = Sampler(disk, RunSettings(launches=choice), lambda _: Pulse(), np.ones_like)
    if gate := sampler.open_gate(1):
        gate.table["kernel"][0], gate.head["used"] = 1, 1
    return sampler, gate


@pytest.mark.parametrize(("mib", "ns"), [(127, SECOND), (511, 5 * MINUTE)])
def test_a_run_that_fits_is_left_whole_and_logs_nothing(mib, ns):
    sampler, gate = sampler_with_a_launch(disk := Disk(ns=ns, record_bytes=mib * MIB))
    sampler.step()
    sampler.close_gate(gate)
    assert (gate.head["is_sampling"][0], disk.logs) == (0, [])


@pytest.mark.parametrize(
    ("disk", "cause"),
    [
        (Disk(ns=HOUR, record_bytes=512 * MIB), "to reach its size cap"),
        (Disk(ns=MINUTE, record_bytes=128 * MIB), "to reach its size cap"),
        (Disk(is_behind=True), "faster than they could be written"),
        (Disk(), "faster than they were drained"),
    ],
)
def test_sampling_begins_when_a_run_no_longer_fits(disk, cause):
    sampler, gate = sampler_with_a_launch(disk)
    sampler.step()
    sampler.note_crowding(1, False)
    sampler.step()
    assert gate.head["is_sampling"][0] == sampler.open_gate(2).head["is_sampling"][0] == 1
    log = disk.logs[0]
    assert cause in log.onset.cause
    assert log.onset.budget_percent == 2


def test_it_never_begins_if_it_may_not_or_could_leave_nothing_out():
    sampler, gate = sampler_with_a_launch(Disk(), LaunchChoice(may_sample=False))
    assert gate is None
    counting, gate = sampler_with_a_launch(Disk(), LaunchChoice(count=3, may_sample=False))
    without_gates = Sampler(Disk(), RunSettings(), None, None)
    for each in (sampler, counting, without_gates):
        each.note_crowding(1, False)
        assert not each.is_sampling


def test_new_kernels_need_a_ticket_too_once_the_room_is_taken():
    sampler, gate = sampler_with_a_launch(disk := Disk(record_bytes=700 * MIB))
    sampler.step()
    assert gate.head["takes_new"][0]
    disk.record_bytes = 800 * MIB
    sampler.step()
    assert not gate.head["takes_new"][0]
