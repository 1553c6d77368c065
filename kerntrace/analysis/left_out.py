"""The launches that a run left without probes on purpose, and the picks that stand for them."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

from kerntrace.common.arrays import Array
from kerntrace.decode.survey import Survey
from kerntrace.recording.launch_log import LaunchLog, Pick, Stratum

_MOST_UNREPRESENTED = 0.01
_SLACK_NS = 1_000_000  # between the clocks; picks are many times further apart


@dataclass(frozen=True)
class Representatives:
    """One build's picks that were recorded without loss."""

    launches: Array  # rows of the survey's
    stratum: Array  # a number for each
    stands_for: Array  # so many launches that were passed over
    unrepresented: float  # the share of its blocks in strata that have no such pick

    @property
    def are_enough(self) -> bool:
        """Whether each size that sampling passed over has a pick, but for a trifle."""
        return self.unrepresented <= _MOST_UNREPRESENTED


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
        self.of_build = self.excluded + self.passed_over
        self.total = self.of_build.total()
        self.names = self.by_name(self.of_build)
        self._picks: dict[Stratum, list[Pick]] = defaultdict(list)
        for pick in sorted(self.log.picks, key=lambda each: each.host_ns):
            self._picks[pick.stratum].append(pick)
        self._representatives: dict[int, Representatives] = {}

    def by_name(self, counts: Counter[int]) -> Counter[str]:
        named = Counter[str]()
        for kernel, count in counts.items():
            named[self._survey.catalog.kernels[kernel].name] += count
        return named

    def representatives(self, kernel: int) -> Representatives:
        if kernel not in self._representatives:
            self._representatives[kernel] = self._weigh_picks(kernel)
        return self._representatives[kernel]

    def _weigh_picks(self, kernel: int) -> Representatives:
        """A launch that was passed over is stood for by the nearest pick of its stratum.

        So a part of the run counts for its launches, however densely it was sampled.
        """
        parts, blocks, unrepresented = [np.zeros((3, 0))], 0, 0
        for number, stratum in enumerate(self._strata[kernel]):
            count = self.log.counts[stratum]
            launches, places = self._find(stratum)
            blocks += count.probed + count.passed_over << stratum.size
            if len(launches):
                borders = [0, *(places[1:] + places[:-1]) / 2, count.passed_over]
                weights = np.diff(np.minimum(np.maximum.accumulate(borders), count.passed_over))
                parts.append(np.array([launches, np.full(len(launches), number), weights]))
            else:
                unrepresented += count.passed_over << stratum.size
        rows, strata, stands_for = np.concatenate(parts, axis=1)
        return Representatives(
            rows.astype(int), strata.astype(int), stands_for, unrepresented / max(blocks, 1)
        )

    def _find(self, stratum: Stratum) -> tuple[Array, Array]:
        """Each pick is the first launch of its size to start after it, and before the next."""
        survey, picks = self._survey, self._picks[stratum]
        own = np.flatnonzero(survey.launches["kernel"] == stratum.kernel)
        own = own[survey.of_source(survey.launches[own], "pid") == stratum.pid]
        launches = survey.launches[own]
        # A graph's replays share a grid id, and are never picks.
        grid = launches["source"].astype(np.int64) << 32 | launches["grid_id"]
        _, which, repeats = np.unique(grid, return_inverse=True, return_counts=True)
        fits = (repeats[which] == 1) & ~self._may_have_lost(launches)
        if not survey.recording.config.cuts_launches:
            fits &= np.frexp(launches["blocks"])[1] == stratum.size
        queued_ns = survey.from_host(np.array([each.host_ns for each in picks], int)) - _SLACK_NS
        firsts = np.searchsorted(launches["start_ns"][fits], queued_ns)
        is_found = firsts < np.append(firsts[1:], np.count_nonzero(fits))[: len(firsts)]
        places = np.array([each.passed_over for each in picks], float)
        return own[fits][firsts[is_found]], places[is_found]

    def _may_have_lost(self, launches: Array) -> Array:
        has_lost: Array = launches["is_live"] | launches["is_cut"] | (launches["partial_warps"] > 0)
        periods = self._survey.loss_periods
        for source in set(launches["source"].tolist()):
            own = periods[periods["source"] == source]
            began = np.searchsorted(np.sort(own["start_ns"]), launches["end_ns"], "right")
            ended = np.searchsorted(np.sort(own["end_ns"]), launches["start_ns"])
            has_lost |= (launches["source"] == source) & (began > ended)
        return has_lost
