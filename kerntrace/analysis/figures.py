"""The summary's figures. They cover all that was recorded, whatever a trace leaves out."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from kerntrace.analysis import nesting
from kerntrace.analysis.coverage import Coverage
from kerntrace.common.arrays import Array, alike
from kerntrace.common.units import counted
from kerntrace.decode.catalog import Action, Catalog, place_of
from kerntrace.decode.pairing import Status
from kerntrace.decode.parts import Part
from kerntrace.decode.survey import Survey

Key = tuple[int, ...]  # kernel, role, name and action

_UNMEASURED, _UNFINISHED = -1, -2  # in place of a duration
KINDS: dict[int, str] = {
    Action.BEGIN: "range",
    Action.ASYNC_BEGIN: "async",
    Action.MARK: "mark",
    Action.FLOW_OUT: "flow out",
    Action.FLOW_IN: "flow in",
    Action.COUNTER: "counter",
}


@dataclass(frozen=True)
class Row:
    """Times and shares are None for what has no length. `count` leaves out the unmeasured."""

    name: str
    kind: str
    role: str
    count: int
    total_ns: int | None = None
    self_ns: int | None = None
    mean_ns: float | None = None
    p50_ns: int | None = None
    p99_ns: int | None = None
    share: float | None = None  # of the time of the kernel's warps with that role


@dataclass
class KernelFigures:
    id: int
    name: str
    label: str  # which tells apart builds of one name
    launches: int
    launches_is_exact: bool  # or else there may have been more
    mean_launch_ns: float  # by the warps if every launch is whole, and otherwise by CUPTI
    is_partial: bool  # so that the launches may have been longer
    warps: int
    warps_launched: int | None  # if that is known
    whole_warps: int  # with their start, their exit and all between
    warp_ns: int
    registers: int
    untraced_registers: int
    roles: dict[str, int]  # with each one's warps
    rows: list[Row] = field(default_factory=list)
    waits: list[Row] = field(default_factory=list)  # named by their lines, the longest first
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Durations:
    """One part's. Async markers are left out, since other parts may hold their partners."""

    each: dict[Key, Array]
    self_ns: dict[Key, int]


def durations_of(part: Part, catalog: Catalog, *, with_self: bool = False) -> Durations:
    markers, warps = part.markers, part.outline.warps
    duration = markers.end_ns - markers.start_ns
    own = nesting.self_times(markers.first, markers.last, duration) if with_self else None
    duration[markers.status > Status.SPLIT] = _UNMEASURED
    duration[markers.is_unfinished] = _UNFINISHED
    action = catalog.action.take(markers.site)
    action[action == Action.END] = Action.BEGIN
    whose = (np.take(warps[name], markers.warp) for name in ("kernel", "role"))
    found = Durations({}, {})
    for key, rows in _groups(*whose, catalog.name_id.take(markers.site), action):
        if key[-1] not in (Action.ASYNC_BEGIN, Action.ASYNC_END):
            found.each[key] = duration[rows]
            if own is not None:
                found.self_ns[key] = int(own[rows][found.each[key] >= 0].sum())
    return found


def _groups(*keys: Array) -> Iterator[tuple[Key, Array]]:
    return ((tuple(int(key[rows[0]]) for key in keys), rows) for rows in alike(*keys))


def _async_durations(survey: Survey) -> Durations:
    pairs = survey.pairs
    begins = pairs.markers[pairs.async_rows]
    duration = pairs.async_end_ns - begins["ns"]
    duration[pairs.status[pairs.async_rows] != Status.COMPLETE] = _UNMEASURED
    whose = (survey.warps[name][begins["warp"]] for name in ("kernel", "role"))
    groups = _groups(*whose, begins["name"], np.full(len(begins), Action.ASYNC_BEGIN))
    return Durations({key: duration[rows] for key, rows in groups}, {})


class Figures:
    def __init__(self, survey: Survey, parts: Sequence[Durations]) -> None:
        self.survey, self._catalog = survey, survey.catalog
        self._each: dict[int, dict[Key, list[Array]]] = defaultdict(lambda: defaultdict(list))
        self._self_ns: dict[Key, int] = {}
        self.coverage = Coverage(survey)
        for part in (*parts, _async_durations(survey)):
            for key, durations in part.each.items():
                self._each[key[0]][key].append(durations)
            for key, ns in part.self_ns.items():
                self._self_ns[key] = self._self_ns.get(key, 0) + ns
        warps = survey.warps
        self._seen_ns = warps["end_ns"] - warps["start_ns"] - warps["unseen_ns"]
        warp_ns = np.bincount(warps["kernel"], self._seen_ns)
        # The kernels' ids, by their warps' time.
        self.ranked = sorted(np.unique(warps["kernel"]).tolist(), key=lambda each: -warp_ns[each])

    def of(self, kernel: int) -> KernelFigures:
        survey, names, info = self.survey, self._catalog.names, self._catalog.kernels[kernel]
        times, launches = self.coverage.launches_of([kernel]), survey.launches
        own = survey.warps["kernel"] == kernel
        roles, seen_ns = survey.warps["role"][own], self._seen_ns[own]
        builds = sorted(
            each for each in self.ranked if self._catalog.kernels[each].name == info.name
        )
        partial = int(launches["partial_warps"][launches["kernel"] == kernel].sum())
        is_complete = survey.warps["has_start"] & survey.warps["has_exit"]
        is_counted = not self.coverage.may_lack_warps or (
            survey.recording.has_all_activity and bool((times.timed_ns >= 0).all())
        )
        order = sorted(np.unique(roles).tolist(), key=lambda role: (not role, role))
        build = f"build {builds.index(kernel) + 1} of {len(builds)}"
        figures = KernelFigures(
            id=kernel,
            name=info.name,
            label=f"{info.name} ({build})" if len(builds) > 1 else info.name,
            launches=len(times.pid),
            launches_is_exact=is_counted,
            mean_launch_ns=float(times.best_ns.mean()),
            is_partial=times.are_lower_bounds,
            warps=len(roles),
            warps_launched=times.warps_launched if is_counted else None,
            whole_warps=int(np.count_nonzero(is_complete & (survey.warps["lost"] == 0) & own)),
            warp_ns=int(seen_ns.sum()),
            registers=info.traced_registers,
            untraced_registers=info.untraced_registers,
            roles={names[role]: int((roles == role).sum()) for role in order},
            notes=list(info.side_effects),
        )
        for role in order:
            self._add_role(figures, role, int(seen_ns[roles == role].sum()))
        figures.waits.sort(key=lambda row: -(row.total_ns or 0))
        figures.notes += self._unpaired_flows(kernel)
        if partial := partial - int(survey.warps["is_live"][own].sum()):
            figures.notes.append(
                f"the start or the exit of {counted(partial, 'warp')} was not recorded"
            )
        if self.coverage.may_lack_warps or len(times.pid) > np.count_nonzero(
            launches["kernel"] == kernel
        ):
            figures.notes += _what_they_rest_on(figures)
        return figures

    def _add_role(self, figures: KernelFigures, role: int, warp_ns: int) -> None:
        catalog, rows = self._catalog, []
        lines: dict[str, dict[str, list[Array]]] = defaultdict(dict)
        for key, parts in self._each[figures.id].items():
            _, own_role, name, action = key
            if own_role == role and action == Action.WAIT:
                site = catalog.sites[int(np.argmax(catalog.name_id == name))]
                lines[place_of(site)][site.name] = parts
            elif own_role == role:
                blank = Row(catalog.names[name], KINDS[action], catalog.names[role], 0)
                row = _measure(blank, parts, warp_ns, figures.notes)
                self_ns = self._self_ns.get(key) if action == Action.BEGIN else None
                rows.append(dataclasses.replace(row, self_ns=self_ns))
        rows.sort(
            key=lambda row: (list(KINDS.values()).index(row.kind), -(row.share or 0), row.name)
        )
        figures.rows += (row for row in rows if row.count)
        for line, kinds in lines.items():
            blank = Row(line, ", ".join(sorted(kinds)), catalog.names[role], 0)
            row = _measure(
                blank, [part for parts in kinds.values() for part in parts], warp_ns, figures.notes
            )
            if row.count:
                figures.waits.append(row)

    def _unpaired_flows(self, kernel: int) -> Iterator[str]:
        pairs = self.survey.pairs
        alone = pairs.markers[pairs.unpaired_flows]
        names = alone["name"][self.survey.warps["kernel"][alone["warp"]] == kernel]
        for name, count in zip(*np.unique(names, return_counts=True), strict=True):
            yield (
                f'"{self._catalog.names[name]}" has {counted(count, "flow marker")} with no '
                "partner, labelled in the trace"
            )


def _share(part: int, whole: int) -> str:
    """Rounded down, so that 100% means all."""
    return f"{1000 * part // whole / 1000:.1%}"


def _what_they_rest_on(figures: KernelFigures) -> Iterator[str]:
    seen, whole, launched = figures.warps, figures.whole_warps, figures.warps_launched
    if launched is None:
        yield (
            f"these figures rest on an unknown share of its warps, and {_share(whole, seen)} of "
            "those are whole"
        )
    elif whole < launched:
        yield (
            f"these figures rest on {_share(seen, launched)} of its {counted(launched, 'warp')}, "
            f"and {_share(whole, launched)} are whole"
        )


def _measure(row: Row, parts: list[Array], warp_ns: int, notes: list[str]) -> Row:
    every = np.concatenate(parts)
    measured, is_wait = every[every >= 0], row.kind not in KINDS.values()
    if unmeasured := int(np.count_nonzero(every == _UNMEASURED)):
        notes.append(
            f'"{row.name}" has {counted(unmeasured, "wait" if is_wait else "range")} with no begin '
            "or no end, labelled in the trace and left out here"
        )
    if not len(measured) or not (is_wait or row.kind in ("range", "async")):
        return dataclasses.replace(row, count=len(measured))
    total = int(measured.sum())
    p50, p99 = map(int, np.percentile(measured, [50, 99], method="inverted_cdf"))
    share = None if row.kind == "async" else total / max(warp_ns, 1)
    return Row(
        row.name,
        row.kind,
        row.role,
        len(measured),
        total,
        None,
        total / len(measured),
        p50,
        p99,
        share,
    )
