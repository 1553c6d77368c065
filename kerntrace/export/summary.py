"""The short table per kernel that follows a run. It covers all that was recorded."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from rich.console import Console
from rich.text import Text

from kerntrace.arrays import Array, alike
from kerntrace.export.post_mortem import post_mortem
from kerntrace.export.terminal import new_table, plain
from kerntrace.trace.catalog import Action, Catalog, place_of
from kerntrace.trace.format import ActivityKind
from kerntrace.trace.pairing import Status
from kerntrace.trace.parts import Part
from kerntrace.trace.survey import Survey
from kerntrace.units import counted, format_time

Durations = dict[tuple[int, ...], Array]  # by kernel, role, name and action

_MAX_KERNELS, _MAX_ROWS = 20, 20
_FIGURES = ["count", "mean", "p50", "p99", "warp time"]
_UNMEASURED = -1  # in place of a duration
_SUFFIXES: dict[int, str] = {
    Action.BEGIN: "",
    Action.ASYNC_BEGIN: " (async)",
    Action.MARK: " (mark)",
    Action.FLOW_OUT: " (flow out)",
    Action.FLOW_IN: " (flow in)",
    Action.COUNTER: " (counter)",
}
_NOUNS = {
    ActivityKind.KERNEL: "kernel",
    ActivityKind.COPY: "copy",
    ActivityKind.MEMSET: "memset",
    ActivityKind.HOST_RANGE: "host range",
}


def durations_of(part: Part, catalog: Catalog) -> Durations:
    """Those of the async markers mean nothing, since other parts may hold their partners."""
    markers, warps = part.markers, part.outline.warps
    duration = markers.end_ns - markers.start_ns
    duration[markers.status > Status.SPLIT] = _UNMEASURED
    action = catalog.action.take(markers.site)
    action[action == Action.END] = Action.BEGIN
    whose = (np.take(warps[name], markers.warp) for name in ("kernel", "role"))
    found = _grouped(duration, *whose, catalog.name_id.take(markers.site), action)
    unknown = Action.ASYNC_BEGIN, Action.ASYNC_END
    return {key: each for key, each in found.items() if key[-1] not in unknown}


def describe_clocks(survey: Survey) -> str:
    errors = []
    if survey.time_error_ns:
        errors.append(f"Warps' times are good to {survey.time_error_ns} ns.")
    sources = len(survey.recording.sources)
    if sources > 1 or (sources and len(survey.activity)):
        of_events = survey.activity["amount"][survey.activity["kind"] == ActivityKind.STREAM_RANGE]
        worst = format_time(survey.clock_error_ns + of_events.max(initial=0))
        rest = f", and ranges on streams to {worst}" * bool(len(of_events))
        errors.append(f"Host and GPU are aligned to {format_time(survey.clock_error_ns)}{rest}.")
    return " ".join(errors)


class Summary:
    def __init__(self, survey: Survey, parts: Sequence[Durations], left_out: list[str]) -> None:
        self._survey, self._catalog, self._left_out = survey, survey.catalog, left_out
        self._durations: dict[int, dict[tuple[int, ...], list[Array]]] = defaultdict(dict)
        for part in (*parts, self._async_durations()):
            for key, durations in part.items():
                self._durations[key[0]].setdefault(key[1:], []).append(durations)

    def show(self, console: Console, already_said: frozenset[str] = frozenset()) -> None:
        survey, warps = self._survey, self._survey.warps
        seen_ns = warps["end_ns"] - warps["start_ns"] - warps["unseen_ns"]
        warp_ns = np.bincount(warps["kernel"], seen_ns)
        kernels = sorted(np.unique(warps["kernel"]).tolist(), key=lambda kernel: -warp_ns[kernel])
        for kernel in kernels[:_MAX_KERNELS]:
            name = self._catalog.kernels[kernel].name
            builds = sorted(each for each in kernels if self._catalog.kernels[each].name == name)
            if len(builds) > 1:
                name += f" (build {builds.index(kernel) + 1} of {len(builds)})"
            own = warps["kernel"] == kernel
            self._show_kernel(console, kernel, plain(name), warps["role"][own], seen_ns[own])
        if len(kernels) > _MAX_KERNELS:
            console.print(f"\n{counted(len(kernels) - _MAX_KERNELS, 'more kernel')} in the trace")

        lines = [
            f"\nKept {counted(survey.events, 'event')} in {counted(survey.kept, 'record')}; "
            f"lost {counted(survey.lost, 'record')}."
        ]
        counts = np.bincount(survey.activity["kind"], minlength=max(ActivityKind) + 1)
        if timed := [counted(counts[kind], noun) for kind, noun in _NOUNS.items() if counts[kind]]:
            lines[0] += f" Timed {', '.join(timed)}."
        lines += filter(None, [describe_clocks(survey)])
        notes = [note for note in (*survey.notes, *self._left_out) if note not in already_said]
        lines += (f"Note: {note}." for note in notes)
        lines += (line if line[0] == " " else f"\n{line}" for line in post_mortem(survey))
        for line in lines:
            console.print(plain(line), soft_wrap=True)

    def _async_durations(self) -> Durations:
        pairs = self._survey.pairs
        begins = pairs.markers[pairs.async_rows]
        duration = pairs.async_end_ns - begins["ns"]
        duration[pairs.status[pairs.async_rows] != Status.COMPLETE] = _UNMEASURED
        whose = (self._survey.warps[name][begins["warp"]] for name in ("kernel", "role"))
        return _grouped(duration, *whose, begins["name"], np.full(len(begins), Action.ASYNC_BEGIN))

    def _show_kernel(
        self, console: Console, kernel: int, name: Text, roles: Array, seen_ns: Array
    ) -> None:
        survey, info = self._survey, self._catalog.kernels[kernel]
        launches, only = survey.launches[survey.launches["kernel"] == kernel], survey.recording.only
        mean_ns = float(np.mean(launches["end_ns"] - launches["start_ns"]))
        partial = int(launches["partial_warps"].sum())
        at_least = "at least " if partial or survey.lost or only.blocks or only.sms else ""
        name.stylize("bold")
        facts = (
            f": {counted(len(launches), 'launch')} of {at_least}{format_time(mean_ns)}, "
            f"{counted(len(roles), 'warp')}, "
            f"{info.traced_registers} registers ({info.untraced_registers} untraced)"
        )
        console.print(Text.assemble("\n", name, facts), soft_wrap=True)

        table = new_table(["range"], _FIGURES)
        waits: list[tuple[float, list[Text]]] = []
        remarks, indent = list(info.side_effects), "  " * bool(roles.any())
        for role in sorted(np.unique(roles).tolist(), key=lambda role: (not role, role)):
            if indent:
                count = counted(int((roles == role).sum()), "warp")
                table.add_row(
                    plain(f"{self._catalog.names[role] or 'no role'}: {count}"), style="bold"
                )
            rows = sorted(self._rows(kernel, role, seen_ns[roles == role].sum(), remarks))
            for _, label, cells in rows[:_MAX_ROWS]:
                table.add_row(plain(indent + label), *cells)
            if len(rows) > _MAX_ROWS:
                remarks.append(f"{counted(len(rows) - _MAX_ROWS, 'more name')} in the trace")
            waits += self._wait_rows(kernel, role, seen_ns[roles == role].sum(), remarks)
        remarks += self._unpaired_flows(kernel)
        if partial:
            remarks.append(f"the start or the exit of {counted(partial, 'warp')} was not recorded")
        if table.rows:
            console.print(table)
        if waits:
            table = new_table(["waits at", "for", *["role"] * bool(indent)], _FIGURES)
            for _, words in sorted(waits, key=lambda row: -row[0])[:_MAX_ROWS]:
                table.add_row(*words[: 2 + bool(indent)], *words[3:])
            console.print(table)
        if len(waits) > _MAX_ROWS:
            remarks.append(f"{counted(len(waits) - _MAX_ROWS, 'more line')} with waits")
        for remark in remarks:
            console.print(plain(f" Note: {remark}."), soft_wrap=True)

    def _rows(
        self, kernel: int, role: int, warp_ns: int, remarks: list[str]
    ) -> Iterator[tuple[float, str, list[str]]]:
        """Each with its rank, its label and its figures."""
        for (own_role, name, action), parts in self._durations[kernel].items():
            if own_role != role or action == Action.WAIT:
                continue
            text, every = self._catalog.names[name], np.concatenate(parts)
            measured = every[every >= 0]
            rank, cells = float(list(_SUFFIXES).index(action)), [f"{len(measured):,}"]
            if len(measured) and action in (Action.BEGIN, Action.ASYNC_BEGIN):
                times = (measured.mean(), *np.percentile(measured, [50, 99], method="inverted_cdf"))
                cells += map(format_time, times)
            if action == Action.BEGIN:
                rank = -measured.sum() / max(warp_ns, 1)
                cells.append(f"{abs(rank):.1%}")
            if len(measured):
                yield rank, text + _SUFFIXES[action], cells
            if unmeasured := len(every) - len(measured):
                remarks.append(
                    f'"{text}" has {counted(unmeasured, "range")} with no begin or no end, '
                    "labelled in the trace and left out here"
                )

    def _wait_rows(
        self, kernel: int, role: int, warp_ns: int, remarks: list[str]
    ) -> Iterator[tuple[float, list[Text]]]:
        """One for each source line, with its total time."""
        catalog = self._catalog
        lines: dict[str, dict[str, list[Array]]] = defaultdict(dict)
        for (own_role, name, action), parts in self._durations[kernel].items():
            if own_role == role and action == Action.WAIT:
                site = catalog.sites[int(np.argmax(catalog.name_id == name))]
                lines[place_of(site)][site.name] = parts
        for line, kinds in lines.items():
            every = np.concatenate([part for parts in kinds.values() for part in parts])
            measured = every[every >= 0]
            if len(measured):
                times = (measured.mean(), *np.percentile(measured, [50, 99], method="inverted_cdf"))
                words = [line, ", ".join(sorted(kinds)), catalog.names[role], f"{len(measured):,}"]
                words += [*map(format_time, times), f"{measured.sum() / max(warp_ns, 1):.1%}"]
                yield measured.sum(), list(map(plain, words))
            if unmeasured := len(every) - len(measured):
                remarks.append(f"{line} has {counted(unmeasured, 'wait')} with no end")

    def _unpaired_flows(self, kernel: int) -> Iterator[str]:
        pairs = self._survey.pairs
        alone = pairs.markers[pairs.unpaired_flows]
        names = alone["name"][self._survey.warps["kernel"][alone["warp"]] == kernel]
        for name, count in zip(*np.unique(names, return_counts=True), strict=True):
            yield (
                f'"{self._catalog.names[name]}" has {counted(count, "flow marker")} with no '
                "partner, labelled in the trace"
            )


def _grouped(values: Array, *keys: Array) -> Durations:
    return {tuple(int(key[rows[0]]) for key in keys): values[rows] for rows in alike(*keys)}
