"""Which warp the others wait for at a block's barriers, and what it does in the meantime.

A barrier leaves no record of who took part. So each warp's k-th wait at it is taken to be the same
meeting, and believed only if those waits overlap and end soon after the last of them began.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from kerntrace.analysis.coverage import Coverage
from kerntrace.analysis.figures import KernelFigures
from kerntrace.common.arrays import Array, alike, changes, join, number_runs, order_by, pick
from kerntrace.common.units import counted, format_time, with_role
from kerntrace.decode.catalog import Action, Catalog, Status
from kerntrace.decode.places import callers_of, place_of, with_caller
from kerntrace.decode.replay import AS_THEY_END, Excerpt, Scope, replay
from kerntrace.decode.rows import warp_keys

_BARRIER = re.compile(r"barrier|named barrier \d+")  # one whose number is known
_LEAST_SHARE = 0.05  # of warp time
_MOST_SLICES = 200_000

_SLICE = np.dtype(
    [(name, "i8") for name in ("warp_key", "site", "start_ns", "end_ns", "self_ns")]
    + [("is_measured", "?")]
)
_WARP = np.dtype(
    [(name, "i8") for name in ("key", "x", "yz", "warp", "role", "start_ns", "end_ns")]
    + [("is_sound", "?")]
)
_MEETING = np.dtype(
    [(name, "i8") for name in ("block", "first", "last", "late_ns")] + [("has_latecomer", "?")]
)


@dataclass(frozen=True)
class Blame:
    """The warp that most often comes last to one barrier, in one launch."""

    place: str
    kind: str
    warp: int
    role: str
    launch: int
    barriers: int  # that were looked at
    share: float  # of those, to which it came last
    late_ns: float  # after the first warp, on average
    since: str  # the place of its barrier before, or nothing for its start
    inside: str  # the range or wait with most of its time since then, if one has half
    block_share: float  # the most of a block's time that went on waiting for the last warp

    @property
    def evidence(self) -> str:
        inside = f', mostly in "{self.inside}"' if self.inside else ""
        return (
            f"{with_role(f'Warp {self.warp}', self.role)} is the last to reach {self.place} in "
            f"{int(100 * self.share)}% of {counted(self.barriers, 'case')}, "
            f"{format_time(self.late_ns)} after the first. It spends the time "
            f"between {self.since or 'its start'} and there{inside}"
        )


def find_blame(coverage: Coverage, kernel: KernelFigures) -> list[Blame]:
    """Look at the kernel's last whole launch, for each barrier that takes much of its time."""
    costly = {
        (row.place, row.kind)
        for row in kernel.waits
        if _BARRIER.fullmatch(row.kind) and (row.share or 0) >= _LEAST_SHARE
    }
    if not costly:
        return []
    launches = coverage.survey.launches
    own = np.flatnonzero(launches["kernel"] == kernel.id)
    launch = int(own[np.lexsort((own, ~launches["is_live"][own], coverage.is_whole[own]))[-1]])
    found = _Meetings(coverage, launch).blame()
    kept = (each for each in found if (each.place, each.kind) in costly)
    return sorted(kept, key=lambda each: -each.late_ns * each.barriers * each.share)


class _Meetings:
    def __init__(self, coverage: Coverage, launch: int) -> None:
        self._launch, self._catalog = launch, coverage.survey.catalog
        self._error_ns = coverage.survey.time_error_ns
        self._warps, slices = _read(coverage, launch)
        self._block = _number_blocks(self._warps)
        whose = np.searchsorted(self._warps["key"], slices["warp_key"])
        order = order_by(whose, slices["start_ns"], -slices["end_ns"])
        self._slices, self._whose = pick(slices, order), whose[order]
        self._barrier = _number_barriers(self._catalog, self._slices["site"])

    def blame(self) -> Iterator[Blame]:
        meetings, slices = self._meet(), self._slices
        name = self._catalog.name_id[slices["site"][meetings["first"]]]
        block_ns = self._block_lengths()
        for rows in alike(name):
            own = pick(meetings, rows)
            blamed = pick(own, own["has_latecomer"])
            if not len(blamed):
                continue
            index = self._warps["warp"][self._whose[blamed["last"]]]
            warp = int(np.bincount(index).argmax())
            its = pick(blamed, index == warp)
            site = self._catalog.sites[slices["site"][own["first"][0]]]
            since, inside = self._before(its["last"])
            late_ns = np.bincount(own["block"], own["late_ns"], len(block_ns))
            yield Blame(
                place=with_caller(place_of(site), callers_of(site)),
                kind=site.name,
                warp=warp,
                role=self._catalog.names[self._warps["role"][self._whose[its["last"][0]]]],
                launch=self._launch,
                barriers=len(own),
                share=len(its) / len(own),
                late_ns=float(its["late_ns"].mean()),
                since=since,
                inside=inside,
                block_share=min(float((late_ns / block_ns).max()), 1.0),
            )

    def _meet(self) -> Array:
        waits = np.flatnonzero(self._barrier >= 0)
        waits = waits[order_by(self._whose[waits], self._barrier[waits])]
        whose, barrier = self._whose[waits], self._barrier[waits]
        is_new = changes(whose, barrier)
        turn = np.arange(len(waits)) - np.flatnonzero(is_new)[number_runs(is_new)]
        block = self._block[whose]
        order = order_by(block, barrier, turn, self._slices["start_ns"][waits])
        waits, block = waits[order], block[order]
        first = np.flatnonzero(changes(block, barrier[order], turn[order]))
        meetings = np.zeros(len(first), _MEETING)
        if not len(first):
            return meetings
        last, own = np.append(first[1:], len(waits)) - 1, pick(self._slices, waits)
        arrival = own["start_ns"]
        late_ns = arrival[last] - arrival[first]
        release_ns = np.minimum.reduceat(own["end_ns"], first) - arrival[last]
        meetings["block"], meetings["late_ns"] = block[first], late_ns
        meetings["first"], meetings["last"] = waits[first], waits[last]
        meetings["has_latecomer"] = (
            (arrival[last] - arrival[last - 1] > self._error_ns)
            & (release_ns >= -self._error_ns)
            & (release_ns < late_ns)
        )
        # After a gap, a warp's k-th wait is no longer the others'.
        unsound = self._block[~self._warps["is_sound"]]
        is_measured = np.logical_and.reduceat(own["is_measured"], first)
        return pick(meetings, (last > first) & is_measured & ~np.isin(block[first], unsound))

    def _block_lengths(self) -> Array:
        count = int(self._block.max(initial=-1)) + 1
        start, end = np.full(count, np.iinfo(np.int64).max), np.zeros(count, np.int64)
        np.minimum.at(start, self._block, self._warps["start_ns"])
        np.maximum.at(end, self._block, self._warps["end_ns"])
        np.maximum.at(end, self._block[self._whose], self._slices["end_ns"])
        ns: Array = np.maximum(end - start, 1)
        return ns

    def _before(self, arrivals: Array) -> tuple[str, str]:
        """Where the warps of these waits came from, and what they were mostly in."""
        slices, whose, catalog = self._slices, self._whose, self._catalog
        waits = np.flatnonzero(self._barrier >= 0)
        earlier = waits[np.searchsorted(waits, arrivals) - 1]
        has_earlier = (earlier < arrivals) & (whose[earlier] == whose[arrivals])
        began = np.where(
            has_earlier, slices["end_ns"][earlier], self._warps["start_ns"][whose[arrivals]]
        )
        ((site, _),) = Counter(np.where(has_earlier, slices["site"][earlier], -1)).most_common(1)
        since = catalog.sites[site]

        following = np.append(waits, -1)[np.searchsorted(waits, np.arange(len(slices)))]
        is_between = np.isin(following, arrivals) & (whose == whose[following])
        between = pick(slices, is_between & (self._barrier < 0) & slices["is_measured"])
        ns = np.bincount(catalog.name_id[between["site"]], between["self_ns"], 1)
        has_half = 2 * ns.max() >= max((slices["start_ns"][arrivals] - began).sum(), 1)
        return (
            with_caller(place_of(since), callers_of(since)) if site >= 0 else "",
            catalog.names[ns.argmax()] if has_half else "",
        )


def _read(coverage: Coverage, launch: int) -> tuple[Array, Array]:
    """Give a bounded part of a launch: its warps, in order of their keys, and their slices."""
    survey = coverage.survey
    row, sms = survey.launches[launch], None
    if row["slices"] > _MOST_SLICES:
        # SMs are spread out, and one is sure to have run the launch.
        source = survey.recording.sources[int(row["source"])]
        step = -(-int(row["slices"]) // _MOST_SLICES)
        sure = (int(row["first_warp"]) >> 32) // source.slots_per_sm
        sms = np.arange(sure % step, source.sms, step)
    warps, slices, count = [], [], 0
    for part in replay(survey, Scope(np.array([launch]), sms), AS_THEY_END, _narrow):
        warps.append(part[0])
        slices.append(part[1])
        if (count := count + len(part[1])) > 2 * _MOST_SLICES:
            break
    # A warp that is still running is given again and again.
    given = join(_WARP, warps)[::-1]
    return given[np.unique(given["key"], return_index=True)[1]], join(_SLICE, slices)


def _narrow(excerpt: Excerpt) -> tuple[Array, Array]:
    given, markers = excerpt.warps, pick(excerpt.markers, excerpt.markers["action"] < Action.MARK)
    warps, slices = np.zeros(len(given), _WARP), np.zeros(len(markers), _SLICE)
    for name in ("warp", "role", "start_ns", "end_ns"):
        warps[name] = given[name]
    warps["key"], warps["x"] = warp_keys(given), given["block_x"]
    warps["yz"] = given["block_y"].astype(np.int64) << 16 | given["block_z"]
    warps["is_sound"] = given["has_start"] & (given["lost"] == 0)
    for name in ("site", "start_ns", "end_ns"):
        slices[name] = markers[name]
    slices["warp_key"] = warps["key"][markers["warp"]]
    slices["self_ns"] = markers["end_ns"] - markers["start_ns"] - markers["inner_ns"]
    slices["is_measured"] = (markers["status"] <= Status.SPLIT) & ~markers["is_unfinished"]
    return warps, slices


def _number_blocks(warps: Array) -> Array:
    return np.unique(warps["x"] << 32 | warps["yz"], return_inverse=True)[1]


def _number_barriers(catalog: Catalog, sites: Array) -> Array:
    """Number the hardware's barriers that these sites wait at, with -1 for any other slice."""
    numbers: dict[str, int] = defaultdict(lambda: len(numbers))
    used, which = np.unique(sites, return_inverse=True)
    found = [
        numbers[catalog.sites[each].name]
        if catalog.action[each] == Action.WAIT and _BARRIER.fullmatch(catalog.sites[each].name)
        else -1
        for each in used.tolist()
    ]
    barriers: Array = np.array(found, int)[which]
    return barriers
