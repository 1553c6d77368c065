"""What to fix. Each rule needs its evidence in the recording, and otherwise says nothing."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from kerntrace.analysis.blame import costly_barriers
from kerntrace.analysis.details import Analysis
from kerntrace.analysis.figures import KernelFigures
from kerntrace.analysis.gpu_time import Consumer
from kerntrace.analysis.occupancy import measure_occupancy
from kerntrace.analysis.pipelines import has_sides
from kerntrace.common.arrays import pick
from kerntrace.common.units import counted, format_time

MOST_FOR_A_KERNEL = 3
_LEAST_SHARE = 0.01  # of GPU time, for a kernel to be looked at
_LEAST_OF_A_LAUNCH = 0.005  # of its warps, which one SM has; a few first blocks are no guide
_MOST_BESIDE_OTHERS = 0.1  # of its time, as other work can use what it leaves idle

_LEAST_WAIT, _LEAST_BLAME = 0.1, 0.5
# Shorter waits are hits nearby, or the probes' own time. A miss takes up to 480 ns on an idle H100,
# so longer ones are in a queue: memory is the limit, and more loads in flight would not help.
_LEAST_LOAD_NS, _MOST_LOAD_NS = 100, 600
_LEAST_LOAD_SHARE, _LEAST_IN_A_ROW, _MOST_OCCUPIED = 0.4, 4, 1 / 3
_LEAST_IDLE, _LEAST_TAIL_NS = 0.1, 2_000
_EVEN = 1.5  # the slowest block's time over the median's
_MOST_SMS, _LEAST_LAUNCH_NS = 0.75, 10_000
# A longer gap is the program doing something else, and not the cost of a launch.
_LONGEST_GAP_NS, _LEAST_GAPS, _LEAST_GAP_SHARE = 1_000_000, 10, 0.25


@dataclass(frozen=True)
class Finding:
    kernel: str  # its label, or nothing for the whole program
    cause: str
    place: str
    evidence: str
    bound_ns: int  # the most that a fix could save, over the whole recording


def find(analysis: Analysis, most: int | None = None) -> list[Finding]:
    """Give the findings that could save the most, and look at no more kernels than that takes."""
    found = list(_gaps(analysis))
    for consumer in worth_a_look(analysis):
        if most and len(found) >= most and found[most - 1].bound_ns >= consumer.total_ns:
            break
        found = _ranked([*found, *_ranked(list(_in(analysis, consumer)))[:MOST_FOR_A_KERNEL]])
    return found[:most]


def worth_a_look(analysis: Analysis) -> list[Consumer]:
    return [each for each in analysis.gpu_time.ranked if (each.share or 0) >= _LEAST_SHARE]


def _ranked(findings: list[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda each: -each.bound_ns)


def _in(analysis: Analysis, consumer: Consumer) -> Iterator[Finding]:
    for kernel in map(analysis.figures.of, consumer.builds):
        if analysis.has_hung(kernel):
            continue
        if kernel.warps * kernel.launches < _LEAST_OF_A_LAUNCH * (kernel.warps_launched or 0):
            continue
        ns = consumer.total_ns if len(consumer.builds) == 1 else _time_of(kernel)
        yield from _uneven_warps(analysis, consumer.label, kernel, ns)
        yield from _starved_pipeline(analysis, consumer.label, kernel, ns)
        if analysis.gpu_time.share_beside_others(consumer) <= _MOST_BESIDE_OTHERS:
            yield from _exposed_loads(analysis, consumer.label, kernel, ns)
            yield from _idle_sms(analysis, consumer.label, kernel, ns)


def _time_of(kernel: KernelFigures) -> int:
    return round(kernel.mean_launch_ns * kernel.launches)


def _uneven_warps(
    analysis: Analysis, label: str, kernel: KernelFigures, ns: int
) -> Iterator[Finding]:
    teamwork = analysis.teamwork(kernel) if costly_barriers(kernel) else None
    for blame in teamwork.blame if teamwork else ():
        rows = (row for row in kernel.waits if (row.place, row.kind) == (blame.place, blame.kind))
        share = kernel.share_of(rows)
        if share >= _LEAST_WAIT and blame.share >= _LEAST_BLAME:
            evidence = f"That wait is {share:.0%} of warp time. {blame.evidence}"
            yield Finding(label, "uneven warps", blame.place, evidence, int(ns * blame.block_share))


def _starved_pipeline(
    analysis: Analysis, label: str, kernel: KernelFigures, ns: int
) -> Iterator[Finding]:
    teamwork = analysis.teamwork(kernel) if has_sides(analysis.survey.catalog, kernel) else None
    pipeline = teamwork.pipeline if teamwork else None
    if pipeline and pipeline.starves and (consumer := pipeline.consumer):
        bound_ns = int(ns * consumer.largest_share)
        yield Finding(label, "a starved pipeline", consumer.place, pipeline.evidence, bound_ns)


def _exposed_loads(
    analysis: Analysis, label: str, kernel: KernelFigures, ns: int
) -> Iterator[Finding]:
    """Too few warps to hide their loads are the cause, or else too few loads in flight."""
    loads = [row for row in kernel.waits if row.kind == "load"]
    # By the median, as the probes' stores hold up a few hits for long enough to lift the mean.
    slow = [row for row in loads if (row.p50_ns or 0) >= _LEAST_LOAD_NS]
    share, count = kernel.share_of(slow), sum(row.count for row in slow)
    if share < _LEAST_LOAD_SHARE or kernel.mean_launch_ns < _LEAST_LAUNCH_NS:
        return
    if (mean_ns := sum(row.total_ns or 0 for row in slow) / count) > _MOST_LOAD_NS:
        return
    waits = f"Loads hold warps up for {share:.0%} of their time, {format_time(mean_ns)} at a go"
    occupancy = measure_occupancy(analysis.figures.coverage, kernel.id)
    if occupancy and occupancy.warps <= _MOST_OCCUPIED * occupancy.slots:
        evidence = (
            f"An SM holds {occupancy.warps:.1f} of its {occupancy.slots} warps on average, as "
            f"{occupancy.cause}. {waits}"
        )
        bound_ns = int(ns * (1 - occupancy.least_share))
        yield Finding(label, "low occupancy", slow[0].place, evidence, bound_ns)
    elif (in_a_row := round(count / kernel.warps)) >= _LEAST_IN_A_ROW:
        evidence = f"{waits}. A warp waits for {in_a_row:,}, one after another"
        most = max(
            sum(row.share or 0 for row in loads if row.role == each) for each in kernel.roles
        )
        yield Finding(
            label, "exposed load latency", slow[0].place, evidence, int(ns * min(most, 1))
        )


def _idle_sms(analysis: Analysis, label: str, kernel: KernelFigures, ns: int) -> Iterator[Finding]:
    details = analysis.details(kernel)
    tail = details.tail
    # Under a filter, even a whole launch is one that happened to fit it.
    if tail.is_partial or analysis.survey.recording.config.cuts_launches:
        return
    left_out = analysis.figures.coverage.left_out  # those may have had other grids
    if left_out.excluded[kernel.id] or not left_out.representatives(kernel.id).are_enough:
        return
    if tail.idle_share >= _LEAST_IDLE and tail.mean_ns >= _LEAST_TAIL_NS:
        evidence = (
            f"SMs run out of blocks up to {format_time(tail.mean_ns)} before a launch ends, and "
            f"so are idle for {tail.idle_share:.0%} of their time"
        )
        if details.median_block_ns is not None and details.slowest_blocks:
            evidence += (
                f". The median block takes {format_time(details.median_block_ns)}, and the "
                f"slowest {format_time(details.slowest_blocks[0].duration_ns)}"
            )
            is_even = details.slowest_blocks[0].duration_ns <= _EVEN * details.median_block_ns
            if is_even and tail.blocks and tail.blocks > tail.sms and tail.blocks % tail.sms:
                evidence += (
                    f". Its last wave is part-filled: {tail.blocks:,} like blocks do not divide "
                    f"among {tail.sms} SMs"
                )
        yield Finding(label, "a tail", "", evidence, min(int(tail.mean_ns * kernel.launches), ns))
    if analysis.figures.coverage.has_thinned(kernel.id):
        return  # such a launch had blocks enough for every SM
    if tail.sms <= _MOST_SMS * tail.device_sms and kernel.mean_launch_ns >= _LEAST_LAUNCH_NS:
        sms = counted(tail.device_sms, "SM")
        evidence = f"No launch runs on more than {tail.sms} of {sms}"
        unused = 1 - tail.sms / tail.device_sms
        yield Finding(label, "too few SMs", "", evidence, int(ns * unused))


def _gaps(analysis: Analysis) -> Iterator[Finding]:
    gpu_time = analysis.gpu_time
    gaps = pick(gpu_time.gaps, gpu_time.gaps["ns"] < _LONGEST_GAP_NS)
    in_loop = gaps["ns"][gaps["is_in_loop"]]
    if len(in_loop) >= _LEAST_GAPS and in_loop.sum() >= _LEAST_GAP_SHARE * gpu_time.busy_ns:
        evidence = (
            f"The GPU works for {format_time(gpu_time.busy_ns)}, and waits for more in "
            f"{counted(len(gaps), 'gap')} of under {format_time(_LONGEST_GAP_NS)}. Of those, "
            f"{len(in_loop):,} are in a loop, and average {format_time(float(in_loop.mean()))}. "
            "Tracing makes them longer"
        )
        yield Finding("", "gaps between launches", "", evidence, int(gaps["ns"].sum()))
