"""Shares out a trace's room among launches, SMs and warps."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from kerntrace.analysis.selection import as_counts, choose_scope, count_slices
from kerntrace.common.arrays import (
    Array,
    alike,
    changes,
    distinct,
    join,
    number_runs,
    offsets,
    order_by,
    pick,
)
from kerntrace.config import Selection
from kerntrace.decode.replay import Scope, replay_warps
from kerntrace.decode.slice_counts import SLICE_COUNT
from kerntrace.decode.survey import Survey
from kerntrace.recording.format import MAX_SMS

_WARPS_AT_ONCE = 64  # on one SM
_MOST_UNDRAWN = 1 << 22  # slices; a further pass over one segment costs about as much


class Quotas:
    """A launch is drawn whole, or on its first SMs, or as the last that its first SM did.

    `asked` and `drawn` count each launch's slices, and `first_ids` has its earliest drawn warp.
    The launches in `fully_decoded` are read on every SM that was asked for, drawn or not.
    """

    def __init__(self, survey: Survey, selection: Selection, room: int) -> None:
        self._survey, launches = survey, survey.launches
        self.scope, counts = choose_scope(survey, selection)
        self.asked, self.first_ids = np.zeros(len(launches), np.int64), survey.first_warp_ids()
        if counts is None:
            self.asked[self.scope.launches] = launches["slices"][self.scope.launches]
        else:
            np.add.at(self.asked, counts["launch"], counts["slices"])
            self._note_first_warps(counts)
        self._whole, too_big = _share_out(survey, self.asked, room)
        self.drawn, self._sm_ends = np.zeros((2, len(launches)), np.int64)
        self.drawn[self._whole], self._sm_ends[self._whole] = self.asked[self._whole], MAX_SMS
        self._in_part = self._warps = np.zeros(0, SLICE_COUNT)  # whole SMs, and single warps
        if len(too_big) and (share := (left := room - int(self.drawn.sum())) // len(too_big)):
            counts = self._count_first_sms(too_big, share) if counts is None else counts
            self._take_parts(pick(counts, np.isin(counts["launch"], too_big)), left)
        self.fully_decoded = distinct(self._whole, self._nearly_whole())

    @property
    def has_a_whole_sm(self) -> Array:
        found: Array = self._sm_ends > 0
        return found

    def of(self, warps: Array, launch: Array, ids: Array) -> Array:
        """How many of each warp's slices to draw: its own, and then its newest."""
        quota = np.where(warps["sm"] < self._sm_ends[launch], warps["slices"], 0)
        if self.scope.sms is not None:
            quota[~np.isin(warps["sm"], self.scope.sms)] = 0
        if len(self._warps):
            rows = self._warps.take(np.searchsorted(self._warps["first_id"], ids), mode="clip")
            quota = np.where(rows["first_id"] == ids, rows["slices"], quota)
        return quota

    def scopes(self) -> Iterator[tuple[Scope, int]]:
        """What to decode, in parts with no launch in common, and the most slices of one warp."""
        yield Scope(self.fully_decoded, self.scope.sms), int(self.drawn.max(initial=1))
        rows = join(SLICE_COUNT, [self._in_part, self._warps])
        rows = pick(rows, ~np.isin(rows["launch"], self.fully_decoded))
        for some in _by_magnitude(np.maximum(self._sm_ends[rows["launch"]], 1)):
            own = pick(rows, some)
            yield Scope(distinct(own["launch"]), distinct(own["sm"])), int(own["slices"].max())

    def _nearly_whole(self) -> Array:
        """Those drawn in part whose other SMs cost less to decode than a pass of their own."""
        launches = distinct(self._in_part["launch"])
        undrawn = (self.asked - self.drawn)[launches]
        order = order_by(undrawn)
        return pick(launches[order], np.cumsum(undrawn[order]) <= _MOST_UNDRAWN)

    def _count_first_sms(self, launches: Array, share: int) -> Array:
        """Decode only those that the scan has not counted."""
        known = self._survey.known_sm_counts()
        launches = launches[~np.isin(launches, known["launch"])]
        fitting = share / self.asked[launches] * self._survey.launches["sms"][launches]
        steps = 2 + (1.25 * fitting).astype(int)
        decoded = (
            self._count_beyond(share, launches[some], int(steps[some].max()))
            for some in _by_magnitude(steps)
        )
        return join(SLICE_COUNT, [known, *decoded])

    def _count_beyond(self, share: int, launches: Array, step: int) -> Array:
        counts, first = np.zeros(0, SLICE_COUNT), 0
        while len(launches) and first < MAX_SMS:
            more = count_slices(self._survey, Scope(launches, np.arange(first, first + step)))
            counts, first, step = join(SLICE_COUNT, [counts, more]), first + step, 4 * step
            found = np.bincount(counts["launch"], counts["slices"], len(self.asked))[launches]
            launches = launches[found <= np.minimum(share, self.asked[launches] - 1)]
        return counts

    def _take_parts(self, counts: Array, room: int) -> None:
        """Each launch's counts are in order of SM."""
        in_part, crowded, launches = [], [], list(alike(counts["launch"]))
        share, most = _shares(counts["slices"][[rows[0] for rows in launches]], room)
        for rows in launches:
            so_far = np.cumsum(counts["slices"][rows])
            fitting = rows[: 1 if share < so_far[0] <= most else np.count_nonzero(so_far <= share)]
            if len(fitting):
                in_part.append(pick(counts, fitting))
            else:
                crowded.append(pick(counts, rows[:1]))
        self._in_part, firsts = join(SLICE_COUNT, in_part), join(SLICE_COUNT, crowded)
        np.maximum.at(self._sm_ends, self._in_part["launch"], self._in_part["sm"] + 1)

        scope = Scope(firsts["launch"], distinct(firsts["sm"]))
        warps = join(SLICE_COUNT, replay_warps(self._survey, scope, as_counts))
        warps = pick(
            warps, warps["sm"] == firsts["sm"][np.searchsorted(firsts["launch"], warps["launch"])]
        )
        warps = pick(warps, order_by(-warps["end_ns"], warps["first_id"]))
        newest = join(
            SLICE_COUNT, (_newest(pick(warps, rows), share) for rows in alike(warps["launch"]))
        )
        self._warps = pick(newest, order_by(newest["first_id"]))

        taken = join(SLICE_COUNT, [self._in_part, self._warps])
        np.add.at(self.drawn, taken["launch"], taken["slices"])
        self._note_first_warps(taken)

    def _note_first_warps(self, counts: Array) -> None:
        counts = pick(counts, order_by(counts["launch"], counts["start_ns"], counts["first_id"]))
        firsts = pick(counts, changes(counts["launch"]))
        self.first_ids[firsts["launch"]] = firsts["first_id"]


def _by_magnitude(sms: Array) -> Iterator[Array]:
    """Launches that are decoded together all pay for the SMs that any of them needs."""
    return alike(np.log2(sms).astype(int) // 2)


def _share_out(survey: Survey, cost: Array, room: int) -> tuple[Array, Array]:
    """Return the launches to draw whole, and those to draw in part.

    Every kernel's latest launch comes first. After that, kernels get about equal room.
    """
    queue = np.flatnonzero(cost)
    if cost.sum() <= room:
        return queue, queue[:0]
    # An autotuner's builds of one kernel share a name, and its last launches are the ones to see.
    ids, which = np.unique(survey.launches["kernel"], return_inverse=True)
    names = np.array([survey.catalog.kernels[each].name for each in ids.tolist()], object)
    kernel = np.unique(names, return_inverse=True)[1][which]
    queue = queue[order_by(kernel[queue], -queue)]
    is_latest = changes(kernel[queue])
    used = offsets(cost[queue])
    used += cost[queue] - used[is_latest][number_runs(is_latest)]
    queue, latest_count = queue[order_by(~is_latest, used)], int(is_latest.sum())

    spent = offsets(cost[queue])
    if cost[queue[:latest_count]].sum() <= room:
        return queue[spent + cost[queue] <= room], queue[:0]
    queue, sharing = queue[:latest_count], np.arange(latest_count, 0, -1)
    fits = spent[:latest_count] + cost[queue] * sharing <= room
    return queue[fits], np.sort(queue[~fits])


def _shares(first_sms: Array, room: int) -> tuple[int, int]:
    """Give each launch's share, and the most that one may have instead, for its first SM.

    If every launch can have a whole SM, each does. Otherwise all get the same.
    """
    if first_sms.sum() > room:
        return room // len(first_sms), 0
    ordered = np.sort(first_sms)
    levels = (room - ordered.sum() + np.cumsum(ordered)) // np.arange(1, len(ordered) + 1)
    return int(levels[levels >= ordered][-1]), room


def _newest(warps: Array, room: int) -> Array:
    """The first of these warps, with their slices cut to fit."""
    fitting = int(np.searchsorted(np.cumsum(warps["slices"]), room, "right"))
    if fitting >= _WARPS_AT_ONCE:
        return warps[:fitting]
    warps = warps[: min(_WARPS_AT_ONCE, room)]
    warps["slices"] = np.minimum(warps["slices"], room // len(warps))
    return warps
