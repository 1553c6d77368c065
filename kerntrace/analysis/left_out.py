"""The launches that a run left without probes on purpose, and the picks that stand for them."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

from kerntrace.common.arrays import Array
from kerntrace.decode.launches import NEVER
from kerntrace.decode.survey import Survey
from kerntrace.decode.work import warps_of
from kerntrace.recording.launch_log import LaunchLog, Pick, Stratum, size_of, size_of_blocks

_MOST_UNREPRESENTED = 0.01
_SLACK_NS = 1_000_000  # between the clocks; picks are many times further apart


@dataclass(frozen=True)
class Representatives:
    """One build's picks that were recorded without loss."""

    launches: Array  # rows of the survey's
    stratum: Array  # a number for each
    stands_for: Array  # so many launches that were passed over
    strides: Array  # it had so many warps for each that was recorded
    is_mixed: Array  # so that some SMs ran it without probes
    unrepresented: float  # the share of its blocks in strata that have no such pick

    @property
    def are_enough(self) -> bool:
        """Whether each size that sampling passed over has a pick, but for a trifle."""
        return self.unrepresented <= _MOST_UNREPRESENTED


def has_few_sms(survey: Survey, launches: Array) -> Array:
    """A thinned launch has half of them at the most, and a few more if they do not divide."""
    found: Array = 3 * launches["sms"] < 2 * survey.of_source(launches, "sms")
    return found


class LeftOut:
    def __init__(self, survey: Survey) -> None:
        self._survey, self.log = survey, LaunchLog.join(survey.recording.launch_logs)
        self.probed, self.excluded, self.passed_over = (Counter[int]() for _ in range(3))
        self._strata: dict[int, list[Stratum]] = defaultdict(list)
        for stratum, count in self.log.counts.items():
            if (kernel := stratum.kernel) in survey.catalog.kernels:
                self.probed[kernel] += count.probed
                self.excluded[kernel] += count.excluded
                self.passed_over[kernel] += count.passed_over
                self._strata[kernel].append(stratum)
        self.stopped = self._find_stopped()
        self.probed -= self.stopped
        self.passed_over += self.stopped
        self.of_build = self.excluded + self.passed_over
        self.total = self.of_build.total()
        self.names = self.by_name(self.of_build)
        self._picks: dict[Stratum, list[Pick]] = defaultdict(list)
        for pick in sorted(self.log.picks, key=lambda each: each.host_ns):
            self._picks[pick.stratum].append(pick)
        self._representatives: dict[int, Representatives] = {}

    def _find_stopped(self) -> Counter[int]:
        """Those that were given probes, and then found the recording stopped."""
        survey = self._survey
        if survey.may_have_lost or survey.recording.config.cuts_launches or not self.log.stops:
            return Counter()
        pids = [each.pid for each in self.log.counts]
        is_counted = np.isin(survey.of_source(survey.launches, "pid"), pids)
        return self.probed - Counter(survey.launches["kernel"][is_counted].tolist())

    @functools.cached_property
    def ran_at_a_stop(self) -> Array:
        """For each launch, whether it was the last to start before a stop, or ran beside that."""
        survey, found = self._survey, np.zeros(len(self._survey.launches), bool)
        for pid in {each.pid for each in self.log.stops}:
            own = np.flatnonzero(survey.of_source(survey.launches, "pid") == pid)
            start_ns, end_ns = (survey.launches[name][own] for name in ("start_ns", "end_ns"))
            host_ns = sorted(each.host_ns for each in self.log.stops if each.pid == pid)
            seen_ns = survey.from_host(np.array(host_ns))
            last_ns = np.append(0, start_ns)[np.searchsorted(start_ns, seen_ns, "right")]
            found[own] = np.append(last_ns, NEVER)[np.searchsorted(seen_ns, start_ns)] <= end_ns
        return found

    @functools.cached_property
    def may_be_cut(self) -> Array:
        found: Array = self.ran_at_a_stop | self._may_have_lost(self._survey.launches)
        return found

    def by_name(self, counts: Counter[int]) -> Counter[str]:
        named = Counter[str]()
        for kernel, count in counts.items():
            named[self._survey.catalog.kernels[kernel].name] += count
        return named

    def has_sizes(self, kernel: int, blocks: Array) -> bool:
        """Whether launches of so many blocks are of all the sizes that it has, but for a trifle."""
        sizes, own = set(size_of_blocks(blocks).tolist()), Counter[bool]()
        for stratum in self._strata[kernel]:
            count = self.log.counts[stratum]
            own[stratum.size in sizes] += count.probed + count.passed_over << stratum.size
        return own[False] <= _MOST_UNREPRESENTED * own.total()

    def representatives(self, kernel: int) -> Representatives:
        if kernel not in self._representatives:
            self._representatives[kernel] = self._weigh_picks(kernel)
        return self._representatives[kernel]

    def _weigh_picks(self, kernel: int) -> Representatives:
        """A launch that was passed over is stood for by the nearest pick of its stratum.

        So a part of the run counts for its launches, however densely it was sampled.
        """
        parts, blocks, unrepresented = [np.zeros((5, 0))], 0, 0
        for number, stratum in enumerate(self._strata[kernel]):
            count = self.log.counts[stratum]
            launches, places, *thinning = self._find(stratum)
            blocks += count.probed + count.passed_over << stratum.size
            if len(launches):
                borders = [0, *(places[1:] + places[:-1]) / 2, count.passed_over]
                weights = np.diff(np.minimum(np.maximum.accumulate(borders), count.passed_over))
                numbers = np.full(len(launches), number)
                parts.append(np.array([launches, numbers, weights, *thinning]))
            else:
                unrepresented += count.passed_over << stratum.size
        rows, strata, stands_for, strides, is_mixed = np.concatenate(parts, axis=1)
        return Representatives(
            rows.astype(int),
            strata.astype(int),
            stands_for,
            strides,
            is_mixed > 0,
            unrepresented / max(blocks, 1),
        )

    def _find(self, stratum: Stratum) -> tuple[Array, Array, Array, Array]:
        """Each pick is the first launch of its size to start after it, and before the next."""
        survey, picks = self._survey, self._picks[stratum]
        own = np.flatnonzero(survey.launches["kernel"] == stratum.kernel)
        own = own[survey.of_source(survey.launches[own], "pid") == stratum.pid]
        launches = survey.launches[own]
        size, is_timed = size_of_blocks(launches["blocks"]), launches["activity"] >= 0
        may_lack_blocks = survey.recording.config.cuts_launches or self.log.thins
        fits = size <= stratum.size if may_lack_blocks else size == stratum.size
        grids = survey.activity["grid"][launches["activity"][is_timed]]
        fits[is_timed] = size_of(grids) == stratum.size
        fits &= ~self.may_be_cut[own]
        queued_ns = survey.from_host(np.array([each.host_ns for each in picks], int)) - _SLACK_NS
        firsts = np.searchsorted(launches["start_ns"][fits], queued_ns)
        candidates = np.diff(firsts, append=np.count_nonzero(fits))
        # Where a graph's replay has recorded more than was picked, nothing says which one that was.
        grid = launches["source"].astype(np.int64) << 32 | launches["grid_id"]
        _, which, repeats = np.unique(grid, return_inverse=True, return_counts=True)
        is_replay = np.append(repeats[which][fits] > 1, False)[firsts]
        is_found = (candidates == 1) | ((candidates > 1) & ~is_replay)
        facts = np.reshape([(one.passed_over, one.stride, one.is_sifted) for one in picks], (-1, 3))
        found, (places, strides, is_sifted) = own[fits][firsts[is_found]], facts[is_found].T
        return found, places, self._true_strides(found, strides), (strides > 1) & (is_sifted == 0)

    def _true_strides(self, rows: Array, planned: Array) -> Array:
        """SMs do not divide evenly, and rings that a script drains itself are never sifted."""
        survey, launches = self._survey, self._survey.launches[rows]
        strides = np.where(has_few_sms(survey, launches), planned, 1.0)
        is_known = (planned > 1) & (launches["activity"] >= 0)
        launched = warps_of(survey.activity[launches["activity"][is_known]])
        strides[is_known] = np.maximum(launched / launches["warps"][is_known], 1)
        return strides

    def _may_have_lost(self, launches: Array) -> Array:
        has_lost: Array = launches["is_live"] | launches["is_cut"] | (launches["partial_warps"] > 0)
        periods = self._survey.loss_periods
        for source in set(launches["source"].tolist()):
            own = periods[periods["source"] == source]
            began = np.searchsorted(np.sort(own["start_ns"]), launches["end_ns"], "right")
            ended = np.searchsorted(np.sort(own["end_ns"]), launches["start_ns"])
            has_lost |= (launches["source"] == source) & (began > ended)
        return has_lost
