"""A long sampled run of training, made from one step of a real timeline and from made-up warps."""

import itertools
from collections import Counter
from pathlib import Path

import numpy as np

from kerntrace.common.arrays import pick
from kerntrace.recording.format import ACTIVITY, ActivityKind, Anchor, KernelInfo, ModuleInfo
from kerntrace.recording.launch_log import LaunchCount, LaunchLog, Onset, Pick, Stratum
from kerntrace.recording.reader import read_recording
from kerntrace.recording.sites import Kind, Site
from kerntrace.ring_layout import LANES
from tests.support.bulk import BATCH_ROWS, SLOTS_PER_SM, WARPS_PER_BLOCK, _add_launch, _source

REAL = Path(__file__).parents[1] / "data" / "training.v3.ktrace"
PID, SMS, PROBED_KERNELS, EVENTS_OF_A_WARP = 1, 132, 64, 4
BLOCKS_OF_A_WAVE = SMS * SLOTS_PER_SM // WARPS_PER_BLOCK
WAVES = 13, 4, 2, 1  # of one kernel's blocks, and of the next's
SITES = [Site(Kind.WAIT, "load", "k.cu", 1), Site(Kind.RESUME, "", "k.cu", 2)]


def last_step(real):
    """Its rows as they were written, from a time of 1 ms on. A step ends by waiting for the GPU."""
    rows = real.activity[list(ACTIVITY.names)].astype(ACTIVITY)
    (wait,) = (each.id for each in real.names.values() if each.text == "cudaDeviceSynchronize")
    *_, since_ns, until_ns = np.sort(rows["end_ns"][rows["name"] == wait])
    rows = rows[(rows["start_ns"] > since_ns) & (rows["start_ns"] < until_ns)]
    for name in ("start_ns", "end_ns"):
        rows[name] -= since_ns - 1_000_000
    return rows


def add_training(writer, steps, recorded, picks):
    """Of the `recorded` launches, the `picks` are spread over the run, and the rest come first."""
    real, rng = read_recording(REAL), np.random.default_rng(0)
    step = last_step(real)
    is_kernel, period_ns = step["kind"] == ActivityKind.KERNEL, int(step["end_ns"].max())
    lengths = np.where(is_kernel, step["end_ns"] - step["start_ns"], 0)
    longest = {int(step["name"][row]): row for row in np.argsort(lengths) if is_kernel[row]}
    names = sorted(longest, key=lambda name: -lengths[longest[name]])[:PROBED_KERNELS]
    chosen = [longest[name] for name in names]
    waves = dict(zip(names, itertools.cycle(WAVES)))
    blocks = {name: count * BLOCKS_OF_A_WAVE for name, count in waves.items()}
    for name, row in zip(names, chosen, strict=True):
        alike = (step["name"] == name) & (step["grid"] == step["grid"][row]).all(1)
        step["grid"][alike] = blocks[name], 1, 1
        step["block"][alike] = LANES * WARPS_PER_BLOCK, 1, 1
    step["registers"][np.isin(step["name"], names)] = 10
    in_a_step = Counter(step["name"][is_kernel].tolist())

    writer.add_source(_source(SMS))
    writer.add_names(list(real.names.values()))
    for ns in (0, steps * period_ns):
        writer.add_anchor(Anchor(0, ns, ns, 1000))
    strata, probed = {}, Counter()
    for kernel, name in enumerate(names, 1):
        info = KernelInfo(real.names[name].text, 10, 10, [])
        writer.add_module(ModuleInfo(kernel, [info], SITES))
        strata[name] = Stratum(PID, kernel, blocks[name].bit_length())

    def counts(after_steps, some):
        return {
            strata[name]: LaunchCount(probed[name], 0, after_steps * in_a_step[name] - probed[name])
            for name in some
        }

    def record(rows, row):
        name = int(rows["name"][row])
        shape = SMS * SLOTS_PER_SM, waves[name] * EVENTS_OF_A_WARP
        gap_ns = max((lengths[row] - 1000) // shape[1], 2)
        ns = rows["start_ns"][row] + 500 + rng.integers(gap_ns // 2, gap_ns, shape).cumsum(1)
        earlier = sum(count * waves[each] for each, count in probed.items())
        identity = int(rows["amount"][row]), strata[name].kernel
        _add_launch(writer, ns.reshape(-1, EVENTS_OF_A_WARP), earlier, *identity, waves[name])
        probed[name] += 1

    unsampled = recorded - picks
    onset = -(-unsampled // len(chosen))
    picked = np.linspace(onset, steps - 1, picks).astype(int).tolist()
    for number in range(steps):
        rows, late_ns = step.copy(), number * period_ns + rng.integers(0, 200, len(step))
        rows["start_ns"] += late_ns
        rows["end_ns"] += late_ns
        rows["correlation"] += number << 14
        rows["amount"][is_kernel] += number * len(step)
        for row in sorted(chosen[: max(unsampled - probed.total(), 0)]):
            record(rows, row)
        if number == onset:
            log = LaunchLog(Onset(number * period_ns, "--budget was given", 2.0))
            writer.add_launch_log(log)
        if number in picked:
            turn = picked.index(number) % len(chosen)
            name, row = names[turn], chosen[turn]
            passed_over = number * in_a_step[name] - probed[name]
            choice = Pick(strata[name], int(rows["start_ns"][row]), passed_over)
            writer.add_launch_log(LaunchLog(counts=counts(number, [name]), picks=[choice]))
            record(rows, row)
        writer.now = lambda rows=rows: int(rows["end_ns"].max())
        for batch in np.array_split(np.arange(len(rows)), 2 * len(rows) // BATCH_ROWS):
            writer.add_activity(PID, pick(rows, batch))
    writer.add_launch_log(LaunchLog(counts=counts(steps, names)))
