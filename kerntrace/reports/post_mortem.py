"""The report on launches that did not finish."""

from __future__ import annotations

from collections.abc import Iterator

from kerntrace.analysis.unfinished import Awaited, Group, Level, Unfinished, unfinished_launches
from kerntrace.common.spans import as_spans, format_spans
from kerntrace.common.units import counted, format_time, with_role
from kerntrace.decode.places import label_of, place_of
from kerntrace.decode.survey import Survey
from kerntrace.recording.sites import Kind, Site
from kerntrace.ring_layout import LANES

_MOST_LAUNCHES, _MOST_GROUPS, _MOST_NAMED_BLOCKS = 8, 12, 3


def post_mortem(survey: Survey) -> Iterator[str]:
    """Report each unfinished launch: a heading, and a line for each group of its warps."""
    launches = unfinished_launches(survey)
    for launch in launches[:_MOST_LAUNCHES]:
        whose = survey.recording.name_process(launch.pid)
        ending = f"faulted with {launch.fault}" if launch.fault else "had not finished"
        yield (
            f"Launch {launch.launch} ({launch.kernel}{whose and f', {whose}'}) {ending}, with "
            f"{counted(launch.warps, 'warp')} left:"
        )
        yield from (f"  {_describe(group, launch)}" for group in launch.groups[:_MOST_GROUPS])
        if rest := launch.groups[_MOST_GROUPS:]:
            warps = sum(len(group.blocks) * len(group.warps) for group in rest)
            yield f"  and {counted(warps, 'warp')} in {counted(len(rest), 'more group')}"
        if launch.may_have_faulted:
            yield "  This may be a fault and not a hang: its process ended before it could say."
    if len(launches) > _MOST_LAUNCHES:
        yield f"{counted(len(launches) - _MOST_LAUNCHES, 'more launch')} had not finished."


def name_block(block: tuple[int, ...]) -> str:
    x, y, z = block
    return f"({x},{y},{z})" if y or z else str(x)


def _describe(group: Group, launch: Unfinished) -> str:
    state, blocks = group.state, counted(len(group.blocks), "block")
    if len(group.blocks) <= _MOST_NAMED_BLOCKS:
        *names, last = map(name_block, group.blocks)
        blocks = f"blocks {', '.join(names)} and {last}" if names else f"block {last}"
    warps = "warps" if len(group.warps) > 1 else "warp"
    who = with_role(f"{blocks}, {warps} {format_spans(as_spans(group.warps))}", state.role)
    if state.has_exited:
        return f"{who}: exited"
    where = [f"after {_name(state.after)}"] if state.after else []
    for level in state.inside:
        # The end of a wait is written a little after it happens.
        is_unsure = launch.fault and level.site.kind is Kind.WAIT
        where.append(
            f"{'in or just past' if is_unsure else 'in'} {_with_details(level, state.role)}"
        )
    where = where or ["before any marker or wait"]
    if group.payloads_vary:
        where.append("payloads vary")
    if not launch.fault:
        where.append(f"for {format_time(group.ns)}")
    phase = f"; {_describe_phase(state.awaited)}" if state.awaited else ""
    return f"{who}: {', '.join(where)}{phase}"


def _describe_phase(awaited: Awaited) -> str:
    text = f"awaits parity {awaited.parity} of the mbarrier at {awaited.address:#x}"
    if not (due := awaited.due):
        return text
    lacks = [f"{due.arrivals:,} of {counted(due.of_arrivals, 'arrival')}"] if due.arrivals else []
    if due.bytes > 0:
        lacks.append(counted(due.bytes, "byte"))
    parts = [f"lacks {' and '.join(lacks)}"] if lacks else []
    if due.bytes < 0:
        parts.append(f"has had {counted(-due.bytes, 'byte')} more than expected")
    return f"{text}, which {', and '.join(parts)}"


def _name(site: Site) -> str:
    return label_of(site) if site.kind is Kind.WAIT else f"`{site.name}` ({place_of(site)})"


def _with_details(level: Level, role: str) -> str:
    payload = [f"payload {level.payload}"] if level.payload is not None else []
    lanes = [counted(level.lanes, "lane")] if level.lanes < LANES else []
    side = f" for {level.site.side.awaits}" if level.site.side and not role else ""
    return ", ".join([_name(level.site) + side, *payload, *lanes])
