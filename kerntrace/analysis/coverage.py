"""How much of each kernel's work the warps show, with CUPTI as a second witness.

Lost records and filters take whole warps and whole launches, which leaves no gap to see. CUPTI has
timed every launch and knows its shape, so it can say what is missing, and how long it really took.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from kerntrace.analysis.left_out import LeftOut, has_few_sms
from kerntrace.common.arrays import (
    Array,
    alike,
    changes,
    distinct,
    is_among,
    merge_spans,
    pick,
)
from kerntrace.common.symbols import matches
from kerntrace.config import Auto
from kerntrace.decode.survey import Survey
from kerntrace.decode.work import warps_of
from kerntrace.recording.format import ActivityKind, OwnWork

# CUPTI reports no fewer: the first for any kernel, and the second for some, such as with an assert.
_REGISTER_FLOORS = 16, 32


@dataclass(frozen=True)
class Unseen:
    """The launches of a traced kernel that CUPTI timed, and that left no warps unexpectedly."""

    name: str
    launches: int
    of_launches: int
    mean_ns: float


@dataclass(frozen=True)
class LaunchTimes:
    """Each launch of some builds, in order. Those that neither witness saw are missing."""

    pid: Array
    span_ns: Array  # from its first warp's start to its last warp's exit, or -1 if it left none
    timed_ns: Array  # by CUPTI, or -1
    is_whole: Array  # so that its span is its true length
    is_unprobed: Array
    warps_launched: int | None  # if every launch was timed or is whole

    @property
    def best_ns(self) -> Array:
        """One measure for all, as far as it goes: CUPTI's is a microsecond or so longer."""
        if self.is_whole.all():
            return self.span_ns
        return np.where(self.timed_ns >= 0, self.timed_ns, self.span_ns)

    @property
    def are_lower_bounds(self) -> bool:
        return not (self.is_whole | (self.timed_ns >= 0)).all()


class Coverage:
    """`is_trial` is for each piece of the survey's work."""

    def __init__(self, survey: Survey) -> None:
        self.survey, self.left_out = survey, LeftOut(survey)
        activity, launches, work = survey.activity, survey.launches, survey.work
        timed = launches[launches["activity"] >= 0]
        is_matched = np.zeros(len(work.rows), bool)
        is_matched[work.places_of(timed["activity"])] = True
        is_kernel = work.kind == ActivityKind.KERNEL.value
        self.is_trial = _is_during_tuning(survey) & ~is_matched
        pids = work.pid[is_kernel]
        self.watched_pids: list[int] = distinct(pids[changes(pids)]).tolist()
        self._names = survey.names_of(work.name_ids)
        self._left_no_warps = np.flatnonzero(is_kernel & ~self.is_trial & ~is_matched)
        self._timed_without_warps = self._sum_by_name(self._left_no_warps)
        self._timed = self._timed_without_warps + self._sum_by_name(np.flatnonzero(is_matched))
        # Among a graph's replays, a launch may have found no match though CUPTI has timed it.
        self._is_twice = launches["activity"] < 0
        if self._is_twice.any():
            grid_ids = activity["amount"][work.rows[self._left_no_warps]] & 0xFFFFFFFF
            self._is_twice &= is_among(
                launches["kernel"].astype(np.int64) << 32 | launches["grid_id"],
                self._build_of << 32 | grid_ids,
            )
        self.is_untimed: Array = (launches["activity"] < 0) & ~self._is_twice

        # By CUPTI's name for a traced kernel, which may differ, kerntrace's.
        built = {kernel.name for kernel in survey.catalog.kernels.values()}
        self.traced_names = {name: name for name in built | survey.recording.expected_kernels}
        for rows in alike(timed["kernel"]):
            (name,) = survey.names_of(activity["name"][timed["activity"][rows[:1]]])
            self.traced_names[name.text] = survey.catalog.kernels[
                int(timed["kernel"][rows[0]])
            ].name

        recording, log = survey.recording, self.left_out.log
        self.may_lack_warps = bool(
            survey.may_have_lost or recording.config.cuts_launches or log.stops or log.thins
        )
        has_all = np.full(len(launches), not self.may_lack_warps)
        has_all[launches["activity"] >= 0] = timed["warps"] >= warps_of(activity[timed["activity"]])
        self.is_whole: Array = has_all & (launches["partial_warps"] == 0)  # for each launch
        # Without CUPTI, some launches are neither known to be whole nor known to lack anything.
        is_suspect = (
            (launches["activity"] >= 0) | launches["is_cut"] | recording.config.cuts_launches
        )
        self.is_partial: Array = ~self.is_whole & (is_suspect | (launches["partial_warps"] > 0))

    @functools.cached_property
    def is_thinned(self) -> Array:
        """For each launch, whether it lacks only the SMs that sampling left out."""
        launches, log = self.survey.launches, self.left_out.log
        if not (log.thins and log.onset):
            return np.zeros(len(launches), bool)
        is_later = launches["start_ns"] >= self.survey.from_host(np.array([log.onset.host_ns]))
        has_few = has_few_sms(self.survey, launches)
        found: Array = self.is_partial & is_later & has_few & ~self.left_out.may_be_cut
        return found

    def has_thinned(self, kernel: int) -> bool:
        return bool((self.is_thinned & (self.survey.launches["kernel"] == kernel)).any())

    def whole_launches(self, kernel: int) -> Array:
        """Mark a build's, or none if sampling left only its lesser sizes whole."""
        launches = self.survey.launches
        found: Array = self.is_whole & (launches["kernel"] == kernel)
        if self.has_thinned(kernel):
            found &= self.left_out.has_sizes(kernel, launches["blocks"][found])
        return found

    def launches_of(self, builds: list[int]) -> LaunchTimes:
        survey, work = self.survey, self.survey.work
        own = np.flatnonzero(np.isin(survey.launches["kernel"], builds) & ~self._is_twice)
        extra = self._without_warps(builds)
        launches, is_whole = survey.launches[own], self.is_whole[own]
        is_timed = launches["activity"] >= 0
        timed = survey.activity[launches["activity"][is_timed]]
        timed_ns = np.full(len(launches), -1)
        timed_ns[is_timed] = _length(timed)
        launched = warps_of(timed).sum() + work.warps[extra].sum()
        launched += launches["warps"][~is_timed].sum()
        start_ns = work.start_ns[extra]
        order = np.argsort(np.append(launches["start_ns"], start_ns), kind="stable")
        return LaunchTimes(
            pid=np.append(survey.of_source(launches, "pid"), work.pid[extra])[order],
            span_ns=np.append(_length(launches), np.full(len(extra), -1))[order],
            timed_ns=np.append(timed_ns, work.end_ns[extra] - start_ns)[order],
            is_whole=np.append(is_whole, np.zeros(len(extra), bool))[order],
            is_unprobed=np.append(np.zeros(len(own), bool), self._can_be_unprobed(start_ns))[order],
            warps_launched=int(launched) if (is_timed | is_whole).all() else None,
        )

    def _without_warps(self, builds: list[int]) -> Array:
        """The places in the work of these builds' launches that left none, in order.

        It gives none if another build's, left out like theirs, would look the same.
        """
        if any(self._lookalikes.get(each, set()).difference(builds) for each in builds):
            return self._left_no_warps[:0]
        own = (self._unrecorded[each] for each in builds if each in self._unrecorded)
        return np.sort(np.concatenate([np.zeros(0, int), *own]), kind="stable")

    def unprobed(self, builds: list[int]) -> Array:
        """CUPTI's rows for these builds' launches without probes, in order."""
        work, places = self.survey.work, self._without_warps(builds)
        places = places[self._can_be_unprobed(work.start_ns[places])]
        return pick(self.survey.activity, work.rows[places])

    def is_unprobed(self, rows: Array) -> Array:
        """For some of CUPTI's rows, by their numbers. -1 stands for a launch that it lacks."""
        found: Array = (rows >= 0) & ~np.isin(rows, self.survey.launches["activity"])
        found[found] = self._can_be_unprobed(self.survey.start_ns[rows[found]])
        return found

    def _can_be_unprobed(self, start_ns: Array) -> Array:
        """Before sampling began, a launch with no warps may have lost them."""
        if not (self.survey.lost and (onset := self.left_out.log.onset)):
            return np.ones(len(start_ns), bool)
        is_later: Array = start_ns >= self.survey.from_host(np.array([onset.host_ns]))
        return is_later

    @functools.cached_property
    def _lookalikes(self) -> dict[int, set[int]]:
        """For each build with launches left out, all such of its name and its registers."""
        groups: dict[tuple[str, int], set[int]] = defaultdict(set)
        for kernel in self.left_out.of_build:
            info = self.survey.catalog.kernels[kernel]
            groups[info.name, max(info.untraced_registers, _REGISTER_FLOORS[0])].add(kernel)
        return {kernel: group for group in groups.values() for kernel in group}

    @functools.cached_property
    def _unrecorded(self) -> dict[int, Array]:
        builds = self._build_of
        return {int(builds[rows[0]]): self._left_no_warps[rows] for rows in alike(builds)}

    def untimed_kernels(self) -> list[str]:
        """Name those with launches that were left out, and that CUPTI never saw end."""
        left_out, timed = self.left_out, self._by_traced_name(self._timed)
        launched = left_out.by_name(left_out.of_build + left_out.probed)
        return [name for name in left_out.names if timed[name][0] < launched[name]]

    def unseen_kernels(self) -> list[Unseen]:
        """Find traced kernels with launches that left no warps, the most missing time first."""
        return self._unseen

    @functools.cached_property
    def _unseen(self) -> list[Unseen]:
        totals = self._by_traced_name(self._timed)
        left_out = self.left_out.names
        found = [
            Unseen(name, count - left_out[name], totals[name][0], ns / count)
            for name, (count, ns) in self._by_traced_name(self._timed_without_warps).items()
            if count > left_out[name]
        ]
        return sorted(found, key=lambda each: (-each.launches * each.mean_ns, each.name))

    def untouched_kernels(self) -> list[str]:
        """Name the kernels that `--auto` could not trace, the most GPU time first."""
        config = self.survey.recording.config
        if config.auto is Auto.OFF:
            return []
        counts, ns = self._timed
        order = np.argsort(-ns, kind="stable")
        ranked = dict.fromkeys(self._names[index].text for index in order if counts[index])
        return [
            name
            for name in ranked
            if name not in self.traced_names and matches(config.kernels, name)
        ]

    def _sum_by_name(self, places: Array) -> Array:
        """For each of CUPTI's names, the count of some work, and below that its total time."""
        work, size = self.survey.work, len(self._names)
        names = work.name[places].astype(np.intp)
        return np.array([np.bincount(names, each, size) for each in (None, work.length_ns(places))])

    def _by_traced_name(self, sums: Array) -> dict[str, list[int]]:
        """Each traced kernel's count and total time, from those for each of CUPTI's names."""
        totals: dict[str, list[int]] = defaultdict(lambda: [0, 0])
        for name, count, ns in zip(self._names, *sums, strict=True):
            if count and name.text in self.traced_names:
                total = totals[self.traced_names[name.text]]
                total[0], total[1] = total[0] + int(count), total[1] + int(ns)
        return totals

    @functools.cached_property
    def _build_of(self) -> Array:
        """Guess the build of each launch that left no warps from the last like it, or -1."""
        survey, work = self.survey, self.survey.work
        launches = survey.launches[survey.launches["activity"] >= 0]
        known, kernels = work.places_of(launches["activity"]), launches["kernel"]
        # On the PTX route, a launch that was left out has other registers.
        untraced = np.full(len(known), -1)
        for kernel in self.left_out.of_build:
            untraced[kernels == kernel] = survey.catalog.kernels[kernel].untraced_registers & 0xFFFF
        names, registers = work.name[self._left_no_warps], work.registers[self._left_no_warps]
        builds, known_names, traced = (
            np.full(len(names), -1),
            work.name[known],
            work.registers[known],
        )
        raised = [np.where(untraced < 0, -1, untraced.clip(each)) for each in _REGISTER_FLOORS]
        for like in alike(names, registers):
            is_named = known_names == names[like[0]]
            for theirs in (traced, untraced, *raised):
                if len(examples := np.flatnonzero(is_named & (theirs == registers[like[0]]))):
                    start_ns = work.start_ns[self._left_no_warps[like]]
                    at = np.searchsorted(work.start_ns[known[examples]], start_ns)
                    builds[like] = kernels[examples[np.maximum(at - 1, 0)]]
                    break
        return builds


def own_work(survey: Survey, work: OwnWork) -> Array:
    return pick(survey.ranges, survey.ranges["name"] == work.name_id)


def _is_during_tuning(survey: Survey) -> Array:
    """An autotuner's trials run untraced on purpose, and end before it goes on."""
    work, tuning = survey.work, own_work(survey, OwnWork.TUNING)
    is_during = np.zeros(len(work.rows), bool)
    for rows in alike(tuning["pid"]):
        _, starts, ends = merge_spans(
            *(tuning[name][rows] for name in ("pid", "start_ns", "end_ns"))
        )
        at = np.searchsorted(starts, work.start_ns, "right") - 1
        is_inside = (at >= 0) & (work.start_ns <= ends[at])
        is_during |= is_inside & (work.pid == tuning["pid"][rows[0]])
    return is_during


def _length(rows: Array) -> Array:
    ns: Array = rows["end_ns"] - rows["start_ns"]
    return ns
