"""A sampled kernel's shares of warp time over the whole run, each with its margin of error."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from kerntrace.analysis.left_out import Representatives
from kerntrace.analysis.statistics import weighted_ratio
from kerntrace.common.arrays import Array, pick
from kerntrace.decode import tally
from kerntrace.decode.survey import Survey

_FEWEST_PICKS = 5  # with fewer, all may well be of one kind where a kernel has two
# A pick follows unprobed launches, so its code and its rings are cold. That can move this much of
# the launch into or out of any row, and more picks do not average it away.
_COLD_NS = 500


@dataclass(frozen=True)
class Share:
    of_total: float
    of_self: float
    error: float | None  # of the first


class Estimator:
    """What was recorded counts once, and each pick again for every launch that it stands for."""

    def __init__(self, survey: Survey, kernel: int, picks: Representatives) -> None:
        self._picks, cells = picks, survey.scan.launch_cells
        cells = pick(cells, cells["kernel"] == kernel)
        launches = survey.on_own_clocks[["source", "grid_id", "start_ns", "end_ns"]][picks.launches]
        number = {
            (source, epoch << 32 | grid_id): at
            for at, (source, grid_id, start_ns, end_ns) in enumerate(launches.tolist())
            for epoch in range(start_ns >> tally.EPOCH_SHIFT, (end_ns >> tally.EPOCH_SHIFT) + 1)
        }
        keys = cells[["source", "grid_id"]].tolist()
        whose = np.array([number.get(each, -1) for each in keys], int)
        self._cells, self._whose = pick(cells, whose >= 0), whose[whose >= 0]
        # A pick on some of the SMs stands for the others too.
        self._weights = (picks.stands_for + 1) * picks.strides - 1
        self._cold = _COLD_NS / np.maximum(launches["end_ns"] - launches["start_ns"], _COLD_NS)
        self._of_roles: dict[int, Array] = {}

    @property
    def why_no_errors(self) -> str:
        count, unrepresented = len(self._picks.launches), self._picks.unrepresented
        if count < _FEWEST_PICKS:
            return f"that takes {_FEWEST_PICKS} sampled launches, and it has {count or 'none'}"
        if not self._picks.are_enough:
            return f"{unrepresented:.0%} of its blocks are in launches of sizes that no sample has"
        return ""

    def warp_ns(self, role: int, recorded_ns: int) -> float:
        return recorded_ns + float(self._weights @ self._warp_times(role))

    def share(self, role: int, recorded: Array, warp_ns: int) -> Share:
        """`recorded` has all the cells of one row, and `warp_ns` is as recorded for its role."""
        total, inner = self._by_pick(role, recorded["site"])
        picks, wholes = self._picks, self._warp_times(role)
        known_ns, known_inner_ns = (int(recorded[name].sum()) for name in ("total_ns", "inner_ns"))
        ratio, error = weighted_ratio(
            (known_ns, warp_ns), total, wholes, self._weights, picks.stratum
        )
        inner_ns = known_inner_ns + float(self._weights @ inner)
        of_self = ratio - inner_ns / max(self.warp_ns(role, warp_ns), 1)
        return Share(ratio, of_self, self._margin(role, warp_ns, ratio, error))

    def rest(self, role: int, recorded: Array, warp_ns: int) -> Share:
        """Like `share`, for the time that is in none of these cells."""
        total, inner = self._by_pick(role, recorded["site"])
        picks, wholes = self._picks, self._warp_times(role)
        known_ns = warp_ns - int((recorded["total_ns"] - recorded["inner_ns"]).sum())
        ratio, error = weighted_ratio(
            (known_ns, warp_ns), wholes - total + inner, wholes, self._weights, picks.stratum
        )
        return Share(ratio, ratio, self._margin(role, warp_ns, ratio, error))

    def _margin(self, role: int, warp_ns: int, share: float, by_chance: float) -> float | None:
        if self.why_no_errors:
            return None
        cold_ns = float(self._weights @ (self._cold * self._warp_times(role)))
        cold = min(cold_ns / max(self.warp_ns(role, warp_ns), 1), share, abs(1 - share))
        return min(by_chance + max(cold, 0), 1.0)

    def _warp_times(self, role: int) -> Array:
        if role not in self._of_roles:
            lifetime, unseen = self._by_pick(role, np.array([tally.WARPS]))
            self._of_roles[role] = lifetime - unseen
        return self._of_roles[role]

    def _by_pick(self, role: int, sites: Array) -> list[Array]:
        own = (self._cells["role"] == role) & np.isin(self._cells["site"], sites)
        return [
            np.bincount(self._whose[own], self._cells[name][own], len(self._picks.launches))
            for name in ("total_ns", "inner_ns")
        ]
