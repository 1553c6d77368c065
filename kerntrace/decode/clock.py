"""Places each event within its step of the GPU's timer.

The timer is true, and the same on every SM, but coarse. The cycle counter is fine, but its rate
moves by a tenth within microseconds under load. So the timer bounds each time, and the counter
only says where it falls within those bounds.
"""

from __future__ import annotations

import numpy as np

from kerntrace.common.arrays import Array, changes, number_runs, run_lengths, running_max
from kerntrace.recording.format import SourceInfo
from kerntrace.ring_layout import CYCLE_BITS, TICK_SHIFT

_WRAP = 1 << CYCLE_BITS
_SLOWEST, _FASTEST = 0.5, 1.15  # an SM's clock, as shares of its nominal rate
_WINDOW_STEPS = 64
# Over this many steps, a window's own rate is as trustworthy as its slot's.
_EVEN_WEIGHT_STEPS = 8


def time_error_ns(source: SourceInfo) -> int:
    return max(source.timer_step_ns, 1 << TICK_SHIFT)


def refine(ns: Array, cycle: Array, new_slot: Array, source: SourceInfo) -> Array:
    """Return finer times for events that are in order within their slots.

    The plain loop would link each event to the one before, if they are close enough for the
    counter's few bits to tell how many cycles passed. It would cut linked events into short
    windows, draw a line from cycles to time through each, and keep every time within its step.
    """
    if not len(ns):
        return ns
    step, nominal = time_error_ns(source), source.clock_khz / 1e6
    elapsed = np.clip(np.diff(ns, prepend=ns[0]), 0, 1 << 24).astype(np.float32)
    fewest = (np.maximum(elapsed - step, 0) * (_SLOWEST * nominal)).astype(np.int32)
    most = (elapsed + step) * (_FASTEST * nominal)
    cycles = fewest + ((np.diff(cycle, prepend=cycle[0]) - fewest) & (_WRAP - 1))
    linked = (most - fewest < _WRAP) & (cycles <= most) & ~new_slot
    cycles *= linked
    elapsed *= linked

    slot_starts = np.flatnonzero(new_slot)
    prior = _EVEN_WEIGHT_STEPS * step
    slot_ns_per_cycle = (np.add.reduceat(elapsed, slot_starts, dtype=np.float64) + prior) / (
        np.add.reduceat(cycles, slot_starts, dtype=np.int64) + prior * nominal
    )

    is_start = changes(ns >> (_WINDOW_STEPS * step - 1).bit_length()) | ~linked
    starts = np.flatnonzero(is_start)
    lengths = run_lengths(starts, len(ns))
    window = np.repeat(np.arange(len(starts)), lengths)
    total = np.cumsum(cycles, dtype=np.int64)
    cycles_in = (total - total[starts][window]).astype(np.float32)
    ns_in = (ns - ns[starts][window]).astype(np.float32)
    usual = slot_ns_per_cycle[number_runs(new_slot[starts])]
    weight = np.square(cycles_in[starts + lengths - 1] * usual)
    weight /= weight + prior**2
    ns_per_cycle = usual + weight * (_slopes(cycles_in, ns_in, window, lengths) - usual)

    # How far the line runs ahead of the timer. The best offset centres that within one step.
    ahead = cycles_in * ns_per_cycle.astype(np.float32)[window] - ns_in
    most_ahead, least_ahead = np.zeros((2, len(starts)), np.float32)
    np.maximum.at(most_ahead, window, ahead)
    np.minimum.at(least_ahead, window, ahead)
    ahead += ((step - most_ahead - least_ahead) / 2)[window]
    times: Array = ns + np.clip(ahead, 0, step - 1).astype(np.int32)
    if ((times[1:] < times[:-1]) & ~new_slot[1:]).any():
        return running_max(times, new_slot)
    return times


def refine_some(
    ns: Array, cycle: Array, new_slot: Array, lacks_cycle: Array, source: SourceInfo
) -> Array:
    """An event with no cycle count goes to the middle of its step, as far as the order allows."""
    if not lacks_cycle.any():
        return refine(ns, cycle, new_slot, source)
    timed, slot = np.flatnonzero(~lacks_cycle), number_runs(new_slot)
    times = ns + time_error_ns(source) // 2
    times[timed] = refine(ns[timed], cycle[timed], changes(slot[timed]), source)
    step = changes(slot, ns)
    ceiling = np.where(lacks_cycle, time_error_ns(source), times - ns)
    ceiling = -running_max(-ceiling[::-1], np.roll(step, -1)[::-1])[::-1]
    ordered: Array = ns + running_max(np.minimum(times - ns, ceiling), step)
    return ordered


def _slopes(x: Array, y: Array, window: Array, lengths: Array) -> Array:
    """The least-squares slope within each window."""
    x = x - (np.bincount(window, x) / lengths)[window]
    slopes: Array = np.bincount(window, x * y) / np.maximum(np.bincount(window, x * x), 1)
    return slopes
