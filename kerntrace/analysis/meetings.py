"""Which waits at a block's barriers belong together, and which warp came last.

A barrier leaves no record of who took part. So each warp's k-th wait at it is taken to be the same
meeting, and believed only if those waits overlap and end soon after the last of them began.
"""

from __future__ import annotations

import re
from collections import defaultdict

import numpy as np

from kerntrace.analysis.coverage import Coverage
from kerntrace.common.arrays import Array, changes, join, number_runs, order_by, pick
from kerntrace.decode.catalog import Action, Catalog, Status
from kerntrace.decode.replay import AS_THEY_END, Excerpt, Scope, replay
from kerntrace.decode.survey import Survey
from kerntrace.decode.work import warps_in_block

BARRIER = re.compile(r"barrier|named barrier \d+")  # one whose number is known
_MOST_SLICES = 200_000

_SLICE = np.dtype(
    [(name, "i8") for name in ("warp_id", "marker", "site", "start_ns", "end_ns", "self_ns")]
    + [("is_measured", "?")]
)
_MEMBER = np.dtype(
    [(name, "i8") for name in ("id", "launch", "block", "warp", "role", "start_ns", "end_ns")]
    + [("is_sound", "?"), ("has_exit", "?")]
)
_MEETING = np.dtype(
    [(name, "i8") for name in ("block", "first", "last", "late_ns")] + [("has_latecomer", "?")]
)


class Meetings:
    """`rows` has one for each, whose `first` and `last` are rows of `slices`.

    Those are in order of warp and time. `whose` and `barrier` go with them, `block` with `warps`.
    """

    def __init__(self, survey: Survey, warps: Array, slices: Array) -> None:
        # A warp that is still running is given again and again.
        self.warps = warps = warps[::-1][np.unique(warps["id"][::-1], return_index=True)[1]]
        order = order_by(warps["launch"], warps["block"])
        self.block = np.empty(len(warps), np.int64)
        self.block[order] = number_runs(changes(warps["launch"][order], warps["block"][order]))

        whose = np.searchsorted(warps["id"], slices["warp_id"])
        order = order_by(whose, slices["start_ns"])
        self.slices, self.whose = pick(slices, order), whose[order]
        self.barrier = _number_barriers(survey.catalog, self.slices["site"])

        # After a gap, a warp's k-th wait is no longer the others'. And a missing one may be last.
        sound = np.bincount(self.block, warps["is_sound"])[self.block]
        is_whole = sound >= _warps_in_block(survey, warps["launch"])
        self.rows = self._meet(is_whole, survey.time_error_ns)

    def _meet(self, is_whole: Array, error_ns: int) -> Array:
        waits = np.flatnonzero((self.barrier >= 0) & is_whole[self.whose])
        if not len(waits):
            return np.zeros(0, _MEETING)
        waits = waits[order_by(self.whose[waits], self.barrier[waits])]
        whose, barrier = self.whose[waits], self.barrier[waits]
        is_new, block = changes(whose, barrier), self.block[whose]
        turn = np.arange(len(waits)) - np.flatnonzero(is_new)[number_runs(is_new)]
        order = order_by(block, barrier, turn, self.slices["start_ns"][waits])
        waits, block = waits[order], block[order]
        first = np.flatnonzero(changes(block, barrier[order], turn[order]))
        last, own = np.append(first[1:], len(waits)) - 1, pick(self.slices, waits)

        arrival, meetings = own["start_ns"], np.zeros(len(first), _MEETING)
        late_ns = arrival[last] - arrival[first]
        release_ns = np.minimum.reduceat(own["end_ns"], first) - arrival[last]
        meetings["block"], meetings["late_ns"] = block[first], late_ns
        meetings["first"], meetings["last"] = waits[first], waits[last]
        meetings["has_latecomer"] = (
            (arrival[last] - arrival[last - 1] > error_ns)
            & (release_ns >= -error_ns)
            & (release_ns < late_ns)
        )
        return pick(meetings, (last > first) & np.logical_and.reduceat(own["is_measured"], first))


def read_last_launch(coverage: Coverage, kernel: int) -> Meetings:
    """Prefer an uncut one. Take only some SMs of a large one, and the start of a long one."""
    survey = coverage.survey
    own = np.flatnonzero(survey.launches["kernel"] == kernel)
    ranks = own, ~survey.launches["is_live"][own], (coverage.is_whole | coverage.is_thinned)[own]
    launch = int(own[np.lexsort(ranks)[-1]])
    row, sms = survey.launches[launch], None
    if row["slices"] > _MOST_SLICES:
        source = survey.recording.sources[int(row["source"])]
        step = -(-int(row["slices"]) // _MOST_SLICES)
        first_sm = (int(row["first_warp"]) >> 32) // source.slots_per_sm
        sms = np.arange(first_sm % step, source.sms, step)

    def with_lengths(excerpt: Excerpt) -> tuple[Array, Array]:
        return narrow(excerpt, np.flatnonzero(excerpt.markers["action"] < Action.MARK))

    warps, slices, count = [], [], 0
    for part in replay(survey, Scope(np.array([launch]), sms), AS_THEY_END, with_lengths):
        warps.append(part[0])
        slices.append(part[1])
        if (count := count + len(part[1])) > 2 * _MOST_SLICES:
            break
    return Meetings(survey, join(_MEMBER, warps), join(_SLICE, slices))


def narrow(excerpt: Excerpt, rows: Array) -> tuple[Array, Array]:
    """Keep what `Meetings` needs of the warps, and of these rows of the markers."""
    given, markers = excerpt.warps, pick(excerpt.markers, rows)
    warps, slices = np.zeros(len(given), _MEMBER), np.zeros(len(markers), _SLICE)
    for name in ("warp", "role", "start_ns", "end_ns", "has_exit"):
        warps[name] = given[name]
    x, y, z = (given[f"block_{axis}"].astype(np.int64) for axis in "xyz")
    warps["id"], warps["launch"], warps["block"] = (
        excerpt.ids,
        excerpt.launch,
        z << 47 | y << 31 | x,
    )
    warps["is_sound"] = given["has_start"] & (given["lost"] == 0)
    for name in ("site", "start_ns", "end_ns"):
        slices[name] = markers[name]
    slices["warp_id"], slices["marker"] = excerpt.ids[markers["warp"]], rows
    slices["self_ns"] = markers["end_ns"] - markers["start_ns"] - markers["inner_ns"]
    slices["is_measured"] = (markers["status"] <= Status.SPLIT) & ~markers["is_unfinished"]
    return warps, slices


def _warps_in_block(survey: Survey, launch: Array) -> Array:
    numbers, which = np.unique(launch, return_inverse=True)
    launches = pick(survey.launches, numbers)
    counts: Array = -(-launches["warps"] // np.maximum(launches["blocks"], 1))
    is_timed = launches["activity"] >= 0
    counts[is_timed] = warps_in_block(survey.activity[launches["activity"][is_timed]])
    return pick(counts, which)


def _number_barriers(catalog: Catalog, sites: Array) -> Array:
    """Number the hardware's barriers that these sites wait at, with -1 for any other slice."""
    numbers: dict[str, int] = defaultdict(lambda: len(numbers))
    found = np.full(len(catalog.sites), -1)
    for site in np.flatnonzero(np.bincount(sites)).tolist():
        if catalog.action[site] == Action.WAIT and BARRIER.fullmatch(catalog.sites[site].name):
            found[site] = numbers[catalog.sites[site].name]
    return pick(found, sites)
