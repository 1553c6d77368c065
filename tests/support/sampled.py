"""Made-up recordings of runs that left launches out, with the truth beside them."""

from dataclasses import replace
from typing import NamedTuple

from kerntrace.recording.format import ActivityKind
from kerntrace.recording.launch_log import LaunchCount, LaunchLog, Onset, Pick, Stop, Stratum
from tests.support.synthetic import Rings

PERIOD_NS = 4_000_000
WHOLE, PICKED, PASSED_OVER, EXCLUDED = "whole", "picked", "passed over", "excluded"
CUT, STOPPED = "cut", "stopped"  # it stopped the recording after one block; it found it stopped


class Made(NamedTuple):
    """A launch of one warp in each block, which waits once."""

    fate: str
    wait_ns: int = 32_000
    blocks: int = 1
    ns: int = 128_000
    stride: int = 1  # of a pick, which then has only its first blocks
    is_sifted: bool = False


def sampled_rings(
    launches,
    *,
    slowdown=0.0,
    cupti=True,
    rule="",
    start_ns=PERIOD_NS,
    kernel=1,
    into=None,
    is_graph=False,
):
    """Unprobed launches have the kernel's untraced registers, as on the PTX route.

    With `into`, they are of another build of the same name there.
    """
    rings, counts, picks, stops, onset = into or Rings(auto=True), {}, [], [], None
    if into:
        rings.modules.append(replace(rings.modules[0], first_kernel_id=kernel))
    for number, (fate, wait_ns, blocks, ns, stride, is_sifted) in enumerate(launches):
        at, stratum = start_ns + number * PERIOD_NS, Stratum(1, kernel, blocks.bit_length())
        grid_id = (kernel - 1) * 10_000 + (0 if is_graph else number) + 1
        count = counts.get(stratum, LaunchCount(0, 0, 0))
        if fate in (PICKED, PASSED_OVER):
            onset = onset or Onset(at - 1000, "a test asked for it", 2.0)
        if fate == PICKED:
            picks.append(Pick(stratum, at - 20_000, count.passed_over, stride, int(is_sifted)))
        if fate == CUT:
            stops.append(Stop(1, at + 2 * PERIOD_NS))
        field = {PASSED_OVER: "passed_over", EXCLUDED: "excluded"}.get(fate, "probed")
        counts[stratum] = count._replace(**{field: getattr(count, field) + 1})
        for block in range({WHOLE: blocks, PICKED: blocks // stride, CUT: 1}.get(fate, 0)):
            warp = rings.warp(at, slot=block, block=(block, 0, 0), grid=grid_id, kernel=kernel)
            warp.wait("barrier", at + 320, at + 320 + wait_ns).exit(at + ns)
        for runs in rings.runs.values() if into else ():
            runs.sort(key=lambda run: run[0])
        if cupti:
            timed_ns = ns + 2000 if field == "probed" else round((ns + 2000) / (1 + slowdown))
            shape = {"grid": (blocks, 1, 1), "block": (32, 1, 1)}
            registers = 20 if field == "probed" else 10
            span = at - 1000, at - 1000 + timed_ns
            rings.act(ActivityKind.KERNEL, "k", *span, amount=grid_id, registers=registers, **shape)
    thins = any(each.stride > 1 for each in picks)
    rings.launch_logs = [*rings.launch_logs, LaunchLog(onset, counts, picks, rule, stops, thins)]
    return rings


def true_share(launches):
    waited = sum(each.wait_ns * each.blocks for each in launches)
    return waited / sum(each.ns * each.blocks for each in launches)
