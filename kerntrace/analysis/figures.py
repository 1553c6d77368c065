"""The summary's figures. They cover all that was recorded, whatever a trace leaves out."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from kerntrace.analysis.coverage import Coverage
from kerntrace.analysis.estimates import Estimator, Share
from kerntrace.analysis.slowdown import Slowdown, measure_slowdown
from kerntrace.common.arrays import Array, alike, distinct, join, pick
from kerntrace.common.units import counted
from kerntrace.decode import tally
from kerntrace.decode.catalog import Action
from kerntrace.decode.places import callers_of, place_of, with_caller
from kerntrace.decode.rows import CELL
from kerntrace.decode.survey import Survey

KINDS: dict[int, str] = {
    Action.BEGIN: "range",
    Action.ASYNC_BEGIN: "async",
    Action.MARK: "mark",
    Action.FLOW_OUT: "flow out",
    Action.FLOW_IN: "flow in",
    Action.COUNTER: "counter",
}
REST = "rest"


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
    self_share: float | None = None  # the same, less what nests in it
    caller: str = ""  # of a wait, where its line has several
    share_error: float | None = None  # in a sampled kernel, whose shares are estimates

    @property
    def place(self) -> str:
        return with_caller(self.name, self.caller)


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
    recorded_launches: int
    left_out_launches: int
    is_estimated: bool  # its shares are for the whole run, and all else for what was recorded
    slowdown: Slowdown | None
    role_shares: dict[str, float] = field(default_factory=dict)  # of its warps' time
    rows: list[Row] = field(default_factory=list)
    waits: list[Row] = field(default_factory=list)  # named by their lines, the longest first
    rest: list[Row] = field(default_factory=list)  # each role's time in no range and no wait
    notes: list[str] = field(default_factory=list)

    def share_of(self, rows: Iterable[Row]) -> float:
        """Of the time of all its warps, whatever their role."""
        if self.is_estimated:
            return sum((row.share or 0) * self.role_shares[row.role] for row in rows)
        return sum(row.total_ns or 0 for row in rows) / max(self.warp_ns, 1)


class Figures:
    def __init__(self, survey: Survey) -> None:
        self.survey, self._catalog, self.coverage = survey, survey.catalog, Coverage(survey)
        cells = survey.scan.cells
        self._cells = {
            int(cells["kernel"][rows[0]]): pick(cells, rows) for rows in alike(cells["kernel"])
        }
        warp_ns = {kernel: _seen_ns(own) for kernel, own in self._cells.items()}
        # The kernels' ids, by their warps' time.
        self.ranked = sorted(
            distinct(survey.launches["kernel"]).tolist(), key=lambda each: -warp_ns[each]
        )
        self._builds: dict[str, list[int]] = defaultdict(list)
        for kernel in sorted(self.ranked):
            self._builds[self._catalog.kernels[kernel].name].append(kernel)
        self._made: dict[int, KernelFigures] = {}

    def of(self, kernel: int) -> KernelFigures:
        if kernel not in self._made:
            self._made[kernel] = self._make(kernel)
        return self._made[kernel]

    def _make(self, kernel: int) -> KernelFigures:
        survey, names, info = self.survey, self._catalog.names, self._catalog.kernels[kernel]
        times, launches = self.coverage.launches_of([kernel]), survey.launches
        cells, builds = self._cells[kernel], self._builds[info.name]
        warps, markers = (
            pick(cells, cells["site"] == tally.WARPS),
            pick(cells, cells["site"] > tally.BLOCKS),
        )
        roles = distinct(warps["role"], markers["role"])
        is_counted = not self.coverage.may_lack_warps or (
            survey.recording.has_all_activity and bool((times.timed_ns >= 0).all())
        )
        order = sorted(roles.tolist(), key=lambda role: (not role, role))
        build = f"build {builds.index(kernel) + 1} of {len(builds)}"
        left_out, estimator = self.coverage.left_out, None
        recorded = int(np.count_nonzero(launches["kernel"] == kernel))
        if left_out.passed_over[kernel]:
            estimator = Estimator(survey, kernel, left_out.representatives(kernel))
        count = max(len(times.pid), recorded + left_out.of_build[kernel] if left_out.total else 0)
        figures = KernelFigures(
            id=kernel,
            name=info.name,
            label=f"{info.name} ({build})" if len(builds) > 1 else info.name,
            launches=count,
            launches_is_exact=is_counted,
            mean_launch_ns=float(times.best_ns.mean()),
            is_partial=times.are_lower_bounds,
            warps=int(warps["count"].sum()),
            warps_launched=times.warps_launched if is_counted and count == len(times.pid) else None,
            whole_warps=_count(warps, tally.WHOLE),
            warp_ns=_seen_ns(warps),
            registers=info.traced_registers,
            untraced_registers=info.untraced_registers,
            roles={names[role]: int(warps["count"][warps["role"] == role].sum()) for role in order},
            recorded_launches=recorded,
            left_out_launches=left_out.of_build[kernel],
            is_estimated=estimator is not None,
            slowdown=measure_slowdown(self.coverage, kernel),
            notes=list(info.side_effects),
        )
        role_ns: dict[str, float] = {}
        for role in order:
            warp_ns = _seen_ns(pick(warps, warps["role"] == role))
            self._add_role(
                figures, role, pick(markers, markers["role"] == role), warp_ns, estimator
            )
            role_ns[names[role]] = estimator.warp_ns(role, warp_ns) if estimator else warp_ns
        figures.role_shares = {
            role: ns / max(sum(role_ns.values()), 1) for role, ns in role_ns.items()
        }
        figures.waits.sort(key=lambda row: -figures.share_of([row]))
        figures.notes += self._unpaired_flows(markers)
        if partial := _count(warps, tally.PARTIAL):
            figures.notes.append(
                f"the start or the exit of {counted(partial, 'warp')} was not recorded"
            )
        if figures.left_out_launches:
            figures.notes += self._on_leaving_out(figures, estimator)
        elif self.coverage.may_lack_warps or len(times.pid) > recorded:
            figures.notes += _what_they_rest_on(figures)
        return figures

    def _on_leaving_out(self, figures: KernelFigures, estimator: Estimator | None) -> Iterator[str]:
        survey = self.survey
        is_own = survey.launches["kernel"] == figures.id
        launches = pick(survey.launches, is_own)
        basis = f"{figures.recorded_launches:,} of {counted(figures.launches, 'launch')}"
        if survey.recording.config.sms:
            sms = counted(int(survey.of_source(launches, "sms").max()), "SM")
            basis += f", {int(launches['sms'].max()):,} of {sms}"
        is_thinned = self.coverage.is_thinned
        if len(thinned := pick(survey.launches, is_own & is_thinned)):
            sms = counted(int(survey.of_source(thinned, "sms").max()), "SM")
            fewest, most = int(thinned["sms"].min()), int(thinned["sms"].max())
            which = f"{fewest} to {most}" if most > fewest else most
            basis += f", {len(thinned):,} of them on {which} of {sms}"
        if partial := int(np.count_nonzero(self.coverage.is_partial & is_own & ~is_thinned)):
            basis += f"; {partial:,} of those launches lack{'s' * (partial == 1)} warps"
        if not estimator:
            yield f"these figures rest on {basis}"
        elif why := estimator.why_no_errors:
            yield f"these figures rest on {basis}. How far its shares are off is unknown: {why}"
        else:
            yield f"these figures rest on {basis}. Its shares are estimates for the whole run"
        if mixed := int(self.coverage.left_out.representatives(figures.id).is_mixed.sum()):
            yield (
                f"{counted(mixed, 'sampled launch')} had probes on only some SMs, which can skew "
                "shares by more than their margins. A larger --max-size gives them more"
            )

    def _add_role(
        self,
        figures: KernelFigures,
        role: int,
        cells: Array,
        warp_ns: int,
        estimator: Estimator | None,
    ) -> None:
        def measure(blank: Row, own: Array) -> Row:
            row = _measure(blank, own, whole_ns, figures.notes)
            if not estimator or row.share is None:
                return row
            return _with_share(row, estimator.share(role, pick(own, own["value"] >= 0), warp_ns))

        catalog, rows = self._catalog, []
        waits: dict[Row, list[Array]] = defaultdict(list)
        name, action = catalog.name_id[cells["site"]], catalog.action[cells["site"]]
        action[(action == Action.END) | (action == Action.ASYNC_END)] -= 1
        # A long warp's markers count for the role that it had at the time, and it for its last.
        whole_ns = warp_ns if figures.roles[catalog.names[role]] else None
        for some in alike(action == Action.ASYNC_BEGIN, name, action):
            own, site = pick(cells, some), catalog.sites[cells["site"][some[0]]]
            if action[some[0]] == Action.WAIT:
                who, caller = catalog.names[role], callers_of(site)
                waits[Row(place_of(site), site.name, who, 0, caller=caller)].append(own)
            elif kind := KINDS.get(action[some[0]]):
                blank = Row(site.name, kind, catalog.names[role], 0)
                rows.append(measure(blank, own))
        rows.sort(
            key=lambda row: (list(KINDS.values()).index(row.kind), -(row.share or 0), row.name)
        )
        figures.rows += (row for row in rows if row.count)
        for blank, parts in waits.items():
            row = measure(blank, join(CELL, parts))
            if row.count:
                figures.waits.append(row)
        slices = pick(cells, action < Action.MARK)
        if whole_ns and (rest := _rest(figures, catalog.names[role], slices, whole_ns)):
            share = estimator and estimator.rest(role, slices, whole_ns)
            figures.rest.append(_with_share(rest, share) if share else rest)

    def _unpaired_flows(self, cells: Array) -> Iterator[str]:
        alone = pick(cells, cells["value"] == tally.UNPAIRED)
        names = self._catalog.name_id[alone["site"]]
        for some in alike(names):
            name, count = names[some[0]], int(alone["count"][some].sum())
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


def _count(cells: Array, value: int) -> int:
    return int(cells["count"][cells["value"] == value].sum())


def _seen_ns(cells: Array) -> int:
    return int((cells["total_ns"] - cells["inner_ns"])[cells["site"] == tally.WARPS].sum())


def _with_share(row: Row, share: Share) -> Row:
    return dataclasses.replace(
        row, share=share.of_total, self_share=share.of_self, share_error=share.error
    )


def _rest(figures: KernelFigures, role: str, slices: Array, warp_ns: int) -> Row | None:
    """It is known only if every range and wait was measured, and none was counted twice."""
    if unnested := _count(slices, tally.UNNESTED):
        figures.notes.append(
            f"the rows do not add up, as others partly overlap {counted(unnested, 'slice')}"
        )
    ns = warp_ns - int((slices["total_ns"] - slices["inner_ns"]).sum())
    if len(slices) and ns >= 0 and (slices["value"] >= 0).all():
        share, warps = ns / warp_ns, figures.roles[role]
        return Row("the rest", REST, role, warps, ns, ns, share=share, self_share=share)
    return None


def _measure(row: Row, cells: Array, warp_ns: int | None, notes: list[str]) -> Row:
    measured, is_wait = pick(cells, cells["value"] >= 0), row.kind not in KINDS.values()
    if unmeasured := _count(cells, tally.UNMEASURED):
        notes.append(
            f'"{row.name}" has {counted(unmeasured, "wait" if is_wait else "range")} with no begin '
            "or no end, labelled in the trace and left out here"
        )
    count, total = int(measured["count"].sum()), int(measured["total_ns"].sum())
    if count <= 0 or not (is_wait or row.kind in ("range", "async")):
        return dataclasses.replace(row, count=count)
    self_ns = total - int(measured["inner_ns"].sum())
    p50, p99 = tally.quantiles(measured, 50, 99)
    whole_ns = None if row.kind == "async" or warp_ns is None else max(warp_ns, 1)
    return dataclasses.replace(
        row,
        count=count,
        total_ns=total,
        self_ns=self_ns if row.kind == "range" else None,
        mean_ns=total / count,
        p50_ns=p50,
        p99_ns=p99,
        share=whole_ns and total / whole_ns,
        self_share=whole_ns and self_ns / whole_ns,
    )
