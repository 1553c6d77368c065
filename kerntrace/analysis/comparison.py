"""What changed between two recordings, and whether that is more than noise."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kerntrace.analysis.coverage import Coverage
from kerntrace.analysis.gpu_time import IDLE, KERNEL, Consumer, GpuTime, labels_of
from kerntrace.common.arrays import Array, alike, distinct, pick
from kerntrace.common.units import with_role
from kerntrace.decode import tally
from kerntrace.decode.catalog import Action, Status
from kerntrace.decode.held_keys import Paired
from kerntrace.decode.replay import AS_THEY_END, Excerpt, Scope, replay, replay_pairs
from kerntrace.recording.sites import Kind

# Student's t for 95%, by degrees of freedom. Each holds up to the next.
_STUDENT = {1: 12.71, 2: 4.30, 3: 3.18, 4: 2.78, 5: 2.57, 7: 2.36, 10: 2.23, 20: 2.09, 60: 2.0}
_LEAST_JUDGED_SHARE = 0.01  # of warp time
LEAST_TO_SPARE_ONE = 3  # launches
LAUNCH, RANGE, WAIT = "launch", "range", "wait"


class Key(NamedTuple):
    kernel: str
    kind: str
    name: str


@dataclass(frozen=True)
class Sample:
    means: Array  # one for each launch or, with only one launch, for each SM
    is_per_launch: bool
    share: float
    is_partial: bool = False  # records are missing, so that it may be too low
    is_skewed: bool = False  # by which launches had probes
    weights: Array | None = None  # in a sampled kernel

    @property
    def mean(self) -> float:
        return float(np.average(self.means, weights=self.weights))

    @property
    def count(self) -> float:
        """How many equally weighted means these are worth."""
        weights = self.weights
        return len(self.means) if weights is None else weights.sum() ** 2 / (weights @ weights)

    @property
    def variance(self) -> float:
        """Of its mean."""
        squares = np.average((self.means - self.mean) ** 2, weights=self.weights)
        return float(squares / (self.count - 1))


@dataclass(frozen=True)
class Change:
    key: Key
    before: Sample | None
    after: Sample | None
    may_be_lost: bool = False  # on the side that has none

    @property
    def percent(self) -> float | None:
        if not self.before or not self.after or not self.before.mean:
            return None
        return 100 * (self.after.mean / self.before.mean - 1)

    @property
    def noise(self) -> float | None:
        """Half the width of Welch's 95% interval, in percent, by the fewer degrees of freedom."""
        if not self.before or not self.after or self.percent is None:
            return None
        if (freedom := min(self.before.count, self.after.count) - 1) < 1:
            return None
        spread = math.sqrt(self.before.variance + self.after.variance)
        return (
            100 * _STUDENT[max(at for at in _STUDENT if at <= freedom)] * spread / self.before.mean
        )

    @property
    def verdict(self) -> str:
        if not self.before or not self.after:
            if self.may_be_lost:
                return "may be lost"
            return "gone" if self.before else "new"
        if self.before.is_partial or self.after.is_partial:
            return "partial"
        if self.before.is_skewed or self.after.is_skewed:
            return "sampled unlike"
        if self.percent is None or self.noise is None:
            return "noise unknown"
        if abs(self.percent) <= self.noise:
            return "within noise"
        return "slower" if self.percent > 0 else "faster"

    @property
    def matters(self) -> bool:
        """Waits and minor ranges only follow the rest."""
        share = max(each.share if each else 0 for each in (self.before, self.after))
        return self.key.kind != WAIT and share >= _LEAST_JUDGED_SHARE

    def doubt(self, percent: float) -> str:
        """Why nobody can say whether it is that much slower, or nothing."""
        if not self.before or not self.after:
            return "one recording has none of it, and lacks warps" if self.may_be_lost else ""
        if self.before.is_partial or self.after.is_partial:
            return "some of its warps are missing; record less, so that nothing is lost"
        if self.before.is_skewed or self.after.is_skewed:
            return "its probed launches are not alike in the two; give both runs the same --budget"
        if self.noise is None or not (self.before.is_per_launch and self.after.is_per_launch):
            return "the noise is unknown; launch it more than once"
        if round(self.percent or 0, 1) > percent and not self.exceeds(percent):
            return "it is over the limit, but by less than the noise; launch it more"
        return ""

    def exceeds(self, percent: float) -> bool:
        """Whether it is that much slower, by more than the noise."""
        return (self.percent or 0) - (self.noise or 0) > percent


@dataclass(frozen=True)
class TimeChange:
    """A row of both tables of GPU time. Its `change` is that of the mean launch."""

    label: str
    before: Consumer | None
    after: Consumer | None
    change: Change

    @property
    def has_other_count(self) -> bool:
        return bool(self.before and self.after and self.before.launches != self.after.launches)


def compare_gpu_time(before: GpuTime, after: GpuTime) -> list[TimeChange]:
    """The largest change of a total comes first, and the idle time last."""
    old, new = ({(row.kind, row.name): row for row in each.ranked} for each in (before, after))
    rows = {**old, **new}
    found = []
    for key, label in zip(rows, labels_of(rows.values()), strict=True):
        pairs = (before, old.get(key)), (after, new.get(key))
        works = [table.work_of(row) for table, row in pairs if row and row.kind != IDLE]
        is_alike = len({timed for each in works for timed in distinct(each["is_timed"])}) < 2
        is_mixed = key[0] == KERNEL and any(
            key[1] in each.coverage.left_out.names for each, _ in pairs
        )
        first, second = (_mean_launches(table, row, is_alike, is_mixed) for table, row in pairs)
        may_be_lost = not (after if key in old else before).is_complete
        change = Change(Key(key[1], key[0], LAUNCH), first, second, may_be_lost)
        found.append(TimeChange(label, old.get(key), new.get(key), change))

    def rank(each: TimeChange) -> tuple[bool, int]:
        was, now = (row.total_ns if row else 0 for row in (each.before, each.after))
        return each.change.key.kind == IDLE, -abs(now - was)

    return sorted(found, key=rank)


def _mean_launches(
    table: GpuTime, row: Consumer | None, is_timed_alike: bool, is_mixed: bool
) -> Sample | None:
    if not row or row.kind == IDLE:
        return None
    work = table.work_of(row)
    is_unprobed = table.coverage.is_unprobed(work["activity"]) if is_mixed else None
    ns, is_skewed = _warm(work["end_ns"] - work["start_ns"], work["pid"], is_unprobed)
    return Sample(ns, True, row.share or 0, row.is_lower_bound or not is_timed_alike, is_skewed)


def _warm(ns: Array, pid: Array, is_unprobed: Array | None) -> tuple[Array, bool]:
    """Where either side left launches out, only those without probes can be compared.

    Give the times, and whether it has none of those.
    """
    is_skewed = is_unprobed is not None and not is_unprobed.any()
    if is_unprobed is not None and not is_skewed:
        ns, pid = ns[is_unprobed], pid[is_unprobed]
    return np.delete(ns, _cold(pid)).astype(float), is_skewed


def compare(before: Coverage, after: Coverage) -> list[Change]:
    """Compare the insides of kernels, unless the two have none in common that left warps."""
    sides = _Side(before), _Side(after)
    if sides[0].launches.keys().isdisjoint(sides[1].launches):
        return []
    old, new = (
        {**dict(side.launch_samples(other)), **dict(side.samples())}
        for side, other in (sides, sides[::-1])
    )
    changes = [
        Change(key, old.get(key), new.get(key), sides[key in old].may_have_lost(key.kernel))
        for key in {**old, **new}
    ]
    kinds = [LAUNCH, RANGE, WAIT]

    def rank(change: Change) -> tuple[str, int, float]:
        sample = change.before or change.after
        return change.key.kernel, kinds.index(change.key.kind), -(sample.share if sample else 0)

    return sorted(changes, key=rank)


def _cold(whose: Array) -> Array:
    """A kernel's first launch in each process finds the caches cold, and would swamp the noise."""
    _, first, counts = np.unique(whose, return_index=True, return_counts=True)
    found: Array = first[counts >= LEAST_TO_SPARE_ONE]
    return found


class _Side:
    """One of the two recordings. Builds of one name count as one kernel."""

    def __init__(self, coverage: Coverage) -> None:
        self._coverage, survey, builds = coverage, coverage.survey, defaultdict(list)
        for kernel in distinct(survey.launches["kernel"]).tolist():
            builds[survey.catalog.kernels[kernel].name].append(kernel)
        self.launches = {name: self._coverage.launches_of(ids) for name, ids in builds.items()}
        self._unseen = {each.name for each in self._coverage.unseen_kernels()}
        self._unseen |= set(coverage.left_out.names)
        # Unlike a filter's, what survives a loss is no fair sample: long ranges lose their ends.
        cells = survey.scan.cells
        damaged = cells["kernel"][(cells["site"] == tally.WARPS) & (cells["value"] != tally.WHOLE)]
        self._lossy = {survey.catalog.kernels[each].name for each in damaged.tolist()}

    def may_have_lost(self, kernel: str) -> bool:
        if kernel in self.launches:
            return kernel in self._lossy
        return kernel in self._unseen or self._coverage.may_lack_warps

    def launch_samples(self, other: _Side) -> Iterator[tuple[Key, Sample]]:
        """Time both sides' launches alike: by their warps if all are there, or else by CUPTI."""
        for kernel, times in self.launches.items():
            both = times, other.launches.get(kernel, times)
            are_whole = all(each.is_whole.all() for each in both)
            are_timed = all((each.timed_ns >= 0).all() for each in both)
            ns = times.timed_ns if are_timed and not are_whole else times.best_ns
            is_mixed = any(kernel in each._coverage.left_out.names for each in (self, other))
            warm, is_skewed = _warm(ns, times.pid, times.is_unprobed if is_mixed else None)
            sample = Sample(warm, True, 1, not (are_whole or are_timed), is_skewed)
            yield Key(kernel, LAUNCH, "launch"), sample

    def _weigh(self) -> tuple[Array, set[str]]:
        """Give each launch's weight, and the kernels for which weights are not enough."""
        survey, left_out = self._coverage.survey, self._coverage.left_out
        weights, skewed = np.ones(len(survey.launches)), set()
        for kernel in +left_out.passed_over:
            picks = left_out.representatives(kernel)
            weights[picks.launches] += picks.stands_for
            if not picks.are_enough:
                skewed.add(survey.catalog.kernels[kernel].name)
        return weights, skewed

    def samples(self) -> Iterator[tuple[Key, Sample]]:
        """Waits go by their kind, since their lines move when the source is edited."""
        survey = self._coverage.survey
        catalog, launches, kernels = survey.catalog, survey.launches, list(self.launches)
        ids, which = np.unique(launches["kernel"], return_inverse=True)
        numbers = {name: number for number, name in enumerate(kernels)}
        kernel = np.array([numbers[catalog.kernels[each].name] for each in ids.tolist()], int)[
            which
        ]
        warm = np.delete(np.arange(len(launches)), _cold(launches[["source", "kernel"]]))
        warp_ns = np.bincount(kernel[warm], launches["warp_ns"][warm], len(kernels))
        is_repeated, (weights, skewed) = np.bincount(kernel) > 1, self._weigh()

        keys = [
            (WAIT, f"{site.name} wait") if site.kind is Kind.WAIT else (RANGE, site.name)
            for site in catalog.sites
        ]
        firsts = {key: site for site, key in reversed(list(enumerate(keys)))}
        like_site = np.array([firsts[key] for key in keys])

        def add_up(warps: Array, launch: Array, rows: Array, ns: Array) -> Array:
            """Make a cell for each sample, which stands in place of its value."""
            sample, warp = np.where(is_repeated[kernel[launch]], launch, warps["sm"]), rows["warp"]
            columns = (
                kernel[launch][warp],
                warps["role"][warp],
                like_site[rows["site"]],
                sample[warp],
            )
            return tally.merge_cells(*columns, np.ones(len(ns), int), ns, np.zeros(len(ns), int))

        def of_ranges(each: Excerpt) -> Array:
            is_measured = (each.markers["action"] < Action.MARK) & (
                each.markers["status"] <= Status.SPLIT
            )
            rows = pick(each.markers, is_measured)
            return add_up(each.warps, each.launch, rows, rows["end_ns"] - rows["start_ns"])

        def of_async_ranges(each: Paired) -> Array:
            is_measured = each.pairs.status[each.pairs.async_rows] == Status.COMPLETE
            rows = pick(each.pairs.markers, each.pairs.async_rows[is_measured])
            return add_up(
                each.warps, each.launch, rows, each.pairs.async_end_ns[is_measured] - rows["ns"]
            )

        for parts in (
            replay(survey, Scope(warm), AS_THEY_END, of_ranges),
            map(of_async_ranges, replay_pairs(survey, Scope(warm))),
        ):
            totals = tally.Tally()
            for part in parts:
                totals.add(part)
            cells = totals.cells()
            for some in alike(cells["kernel"], cells["role"], cells["site"]):
                own, (number, role, site, *_) = pick(cells, some), cells[some[0]].item()
                key = Key(
                    kernels[number], keys[site][0], with_role(keys[site][1], catalog.names[role])
                )
                share = float(own["total_ns"].sum() / max(warp_ns[number], 1))
                means = own["total_ns"] / own["count"]
                is_per_launch, flaws = bool(is_repeated[number]), (self._lossy, skewed)
                is_partial, is_skewed = (key.kernel in each for each in flaws)
                own_weights = weights[own["value"]] if is_per_launch else None
                yield key, Sample(means, is_per_launch, share, is_partial, is_skewed, own_weights)
