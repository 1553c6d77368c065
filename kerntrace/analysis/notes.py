"""What a recording lost, left out or could not trace, in words, with advice that fits the case."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from kerntrace.analysis.coverage import Coverage
from kerntrace.common.arrays import distinct
from kerntrace.common.units import counted, format_time, shortened
from kerntrace.decode.catalog import Action
from kerntrace.decode.survey import Survey
from kerntrace.recording.sites import CLOSED_PREFIX
from kerntrace.ring_layout import LANES, MAX_RING_BYTES, RECORD_BYTES, SIDE_RING_DIVISOR, Geometry

_MOST_NAMED = 8
_MANY_NODES = 10_000


def notes_of(coverage: Coverage) -> list[str]:
    survey, recording = coverage.survey, coverage.survey.recording
    return [
        *recording.notes,
        *recording.caveats,
        *_on_records(survey),
        *_on_left_out(coverage),
        *_on_launches(survey, coverage),
    ]


def _on_records(survey: Survey) -> Iterator[str]:
    if count := sum(survey.scan.overflows["records"].tolist()):
        yield (
            f"{counted(count, 'record')} did not reach the recording, as a ring filled faster than "
            f"it was drained. {_advise_on_rings(survey)}"
        )
    if unusable := survey.scan.lost - count:
        yield (
            f"{counted(unusable, 'record')} could not be used: damaged, "
            "or cut off from their event or their warp"
        )
    if disordered := survey.scan.disordered_slots:
        yield (
            f"{counted(disordered, 'slot')} seem to have had two writers, as when "
            "a preempted warp moves. Events there may be missing, or under the wrong warp"
        )


def _advise_on_rings(survey: Survey) -> str:
    rings, sources = survey.scan.overflows, survey.recording.sources
    is_side = rings["ring"] % LANES != 0
    # A ring with room for all that it lost as well would have kept everything.
    main, side = (survey.of_source(rings, name) for name in ("main_bytes", "side_bytes"))
    needed = np.where(is_side, side, main) + rings["records"] * RECORD_BYTES
    needed = np.where(is_side, needed * SIDE_RING_DIVISOR, needed)
    size, source = 1 << (int(needed.max()) - 1).bit_length(), sources[int(rings["source"][0])]

    ways = ["--blocks or --kernel"]
    actions = survey.catalog.action[survey.catalog.sites_of(distinct(survey.launches["kernel"]))]
    if (actions == Action.WAIT).any():
        ways.append("--auto=warps")
    if (actions > Action.WAIT).any():
        ways.append(
            "markers that lane 0 reaches" if is_side.all() else "fewer markers in inner loops"
        )
    less = f"record less, with {', or '.join(ways)}"
    if size > MAX_RING_BYTES:
        return f"No ring size holds so many: {less}"
    sms = survey.recording.config.sms_with_rings(source.sms)
    mib = -(-Geometry.with_main_ring(sms, source.slots_per_sm, size).ring_bytes >> 20)
    return f"A ring size of {mib}M would have held them; or {less}"


def _on_left_out(coverage: Coverage) -> Iterator[str]:
    survey, left_out = coverage.survey, coverage.left_out
    onset, rule = left_out.log.onset, left_out.log.rule
    if count := left_out.excluded.total():
        yield f"{counted(count, 'launch')} ran without probes, as {rule} asks"
    if onset and (count := left_out.passed_over.total()):
        yield (
            f"kerntrace sampled from {format_time(onset.host_ns)} on, as {onset.cause}. It left "
            f"out {counted(count, 'launch')}, and chose {len(left_out.log.picks):,} to stand for "
            "them. `kerntrace run --all` probes every launch"
        )
    if count := int(np.count_nonzero(left_out.ran_at_a_stop & ~coverage.is_whole)):
        yield (
            f"recording stopped in the middle of {counted(count, 'launch')}, so that no ring "
            "would overflow. A larger --ring-size, or --sms 0-7, holds more"
        )
    unseen = set(left_out.of_build) - set(distinct(survey.launches["kernel"]).tolist())
    if names := left_out.by_name(Counter(unseen)):
        yield f"these kernels were only left out, or lost all their warps: {_some_kernels(names)}"
    if (onset or rule) and survey.recording.is_intact:
        # A process has no counts if it ended before sampling began, or is from another run.
        has_counts = np.isin(
            survey.of_source(survey.launches, "pid"), [each.pid for each in left_out.log.counts]
        )
        has_counts |= bool(rule) and len(survey.recording.files) == 1
        unasked = Counter(survey.launches["kernel"][has_counts].tolist())
        if names := left_out.by_name(unasked - left_out.probed):
            yield (
                f"{counted(names.total(), 'launch')} kept their probes, as do all in a plain "
                "capture or a conditional node, those of `kerntrace nvcc`, and some of CuPy's and "
                f"Numba's: {_some_kernels(names)}"
            )
    has_failed = survey.recording.exit_status or any(
        each.fault for each in survey.recording.checkpoints.values()
    )
    if has_failed and (untimed := coverage.untimed_kernels()):
        yield (
            "if a launch without probes hung or faulted, it was of a kernel whose launches were "
            f"not all seen to end: {_some_kernels(untimed)}. --all shows where it stopped"
        )


def _some_kernels(names: Iterable[str]) -> str:
    return _some(sorted(map(shortened, names)))


def _on_launches(survey: Survey, coverage: Coverage) -> Iterator[str]:
    launches, live = survey.launches, np.flatnonzero(survey.launches["is_live"])
    if len(live):
        yield f"{counted(len(live), 'launch')} had not finished"
    if unseen := coverage.unseen_kernels():
        which = [
            f"{each.launches:,} of {each.of_launches:,} of {shortened(each.name)} "
            f"({format_time(each.mean_ns)} each)"
            for each in unseen
        ]
        count = counted(sum(each.launches for each in unseen), "launch")
        why = _why_unseen(survey, has_stopped=bool(coverage.left_out.log.stops))
        yield f"CUPTI timed {count} of traced kernels that left no warps, {why}: {_some(which)}"
    yield from _on_untouched(coverage)
    if (nodes := np.count_nonzero(survey.work.graph)) >= _MANY_NODES:
        yield (
            f"timing {nodes:,} launches in graphs cost the host a microsecond or more for each, "
            "which can leave the GPU idle between replays. --no-cupti avoids that"
        )

    watched = set(coverage.watched_pids)
    if survey.lost and not (watched and survey.recording.has_all_activity):
        names = {each: kernel.name for each, kernel in survey.catalog.kernels.items()}
        named = {names[each] for each in distinct(launches["kernel"]).tolist()}
        named |= set(coverage.left_out.names)
        if silent := sorted(set(names.values()) - named - {each.name for each in unseen}):
            listed = _some(list(map(shortened, silent)))
            yield f"these traced kernels have no warps, and may have lost them all: {listed}"
    watched |= {pid for pid, each in survey.recording.processes.items() if each.has_lost_activity}
    # Of merged recordings, one's size cap does not account for what another lacks.
    let_go_ns = survey.recording.cut.activity_until_ns if len(survey.recording.files) == 1 else 0
    is_expected = ~launches["is_cut"] & (launches["start_ns"] >= let_go_ns)
    is_expected[live] = False
    unmatched = launches[(launches["activity"] < 0) & is_expected]
    if lacking := int(np.isin(survey.of_source(unmatched, "pid"), list(watched)).sum()):
        yield (
            f"the streams' tracks lack {counted(lacking, 'traced launch')}, and may lack other "
            "work from that time"
        )


def _on_untouched(coverage: Coverage) -> Iterator[str]:
    reasons, by_reason = coverage.survey.recording.untouched, defaultdict[str, list[str]](list)
    for name in dict.fromkeys([*coverage.untouched_kernels(), *reasons]):
        by_reason[reasons.get(name, "")].append(shortened(name))
    for reason, names in by_reason.items():
        count = counted(len(names), "kernel")
        if reason.startswith(CLOSED_PREFIX):
            library = reason.removeprefix(CLOSED_PREFIX)
            yield (
                f"{count} of {library} could only be timed, as NVIDIA's licence forbids more: "
                f"{_some(names)}"
            )
        elif reason:
            yield f"{count} ran untouched, as {reason}: {_some(names)}"
        else:
            yield (
                f"{count} came only as machine code, or could not be traced, and ran untouched: "
                f"{_some(names)}"
            )


def _why_unseen(survey: Survey, *, has_stopped: bool) -> str:
    if has_stopped:
        return "as happens while recording is stopped" + ", or if all are lost" * bool(survey.lost)
    if survey.may_have_lost:
        return "as happens when all their records are lost"
    if survey.recording.config.cuts_launches:
        return "as happens when none fits --blocks and --sms"
    return "so they ran without probes, or were launched in a way that kerntrace does not see"


def _some(items: Sequence[str]) -> str:
    more = f" and {len(items) - _MOST_NAMED:,} more" if len(items) > _MOST_NAMED else ""
    return ", ".join(items[:_MOST_NAMED]) + more
