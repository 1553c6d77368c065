"""Which warp the others wait for at a kernel's barriers, and what it does in the meantime."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from kerntrace.analysis.figures import KernelFigures
from kerntrace.analysis.meetings import BARRIER, Meetings
from kerntrace.common.arrays import Array, alike, pick
from kerntrace.common.units import counted, format_time, with_role
from kerntrace.decode.catalog import Catalog
from kerntrace.decode.places import full_place_of

_LEAST_SHARE = 0.05  # of warp time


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


def costly_barriers(kernel: KernelFigures) -> set[tuple[str, str]]:
    return {
        (row.place, row.kind)
        for row in kernel.waits
        if BARRIER.fullmatch(row.kind) and (row.share or 0) >= _LEAST_SHARE
    }


def find_blame(catalog: Catalog, kernel: KernelFigures, launch: Meetings) -> list[Blame]:
    costly = costly_barriers(kernel)
    kept = (each for each in _blame(catalog, launch) if (each.place, each.kind) in costly)
    return sorted(kept, key=lambda each: -each.late_ns * each.barriers * each.share)


def _blame(catalog: Catalog, meetings: Meetings) -> Iterator[Blame]:
    """A meeting counts for the place of its longest wait."""
    site_of = meetings.slices["site"][meetings.rows["first"]]
    block_ns = _block_lengths(meetings)
    for rows in alike(catalog.name_id[site_of]):
        own, site = pick(meetings.rows, rows), catalog.sites[site_of[rows[0]]]
        blamed = pick(own, own["has_latecomer"])
        if not len(blamed):
            continue
        late = pick(meetings.warps, meetings.whose[blamed["last"]])
        is_usual = late["warp"] == np.bincount(late["warp"]).argmax()
        usual, warp = pick(blamed, is_usual), late[is_usual.argmax()]
        since, inside = _before(catalog, meetings, usual["last"])
        late_ns = np.bincount(own["block"], own["late_ns"], len(block_ns))
        yield Blame(
            place=full_place_of(site),
            kind=site.name,
            warp=int(warp["warp"]),
            role=catalog.names[warp["role"]],
            launch=int(warp["launch"]),
            barriers=len(own),
            share=len(usual) / len(own),
            late_ns=float(usual["late_ns"].mean()),
            since=since,
            inside=inside,
            block_share=min(float((late_ns / block_ns).max()), 1.0),
        )


def _block_lengths(meetings: Meetings) -> Array:
    count, block = int(meetings.block.max(initial=-1)) + 1, meetings.block
    start, end = np.full(count, np.iinfo(np.int64).max), np.zeros(count, np.int64)
    np.minimum.at(start, block, meetings.warps["start_ns"])
    np.maximum.at(end, block, meetings.warps["end_ns"])
    np.maximum.at(end, block[meetings.whose], meetings.slices["end_ns"])
    ns: Array = np.maximum(end - start, 1)
    return ns


def _before(catalog: Catalog, meetings: Meetings, arrivals: Array) -> tuple[str, str]:
    """Where the warps of these waits came from, and what they were mostly in."""
    slices, whose, waits = meetings.slices, meetings.whose, np.flatnonzero(meetings.barrier >= 0)
    earlier = waits[np.searchsorted(waits, arrivals) - 1]
    has_earlier = (earlier < arrivals) & (whose[earlier] == whose[arrivals])
    warp_start = meetings.warps["start_ns"][whose[arrivals]]
    began = np.where(has_earlier, slices["end_ns"][earlier], warp_start)
    ((site, _),) = Counter(np.where(has_earlier, slices["site"][earlier], -1)).most_common(1)
    since = catalog.sites[site]

    following = np.append(waits, -1)[np.searchsorted(waits, np.arange(len(slices)))]
    is_between = np.isin(following, arrivals) & (whose == whose[following])
    # A range that goes on past the barrier counts only up to it.
    beyond_ns = np.maximum(slices["end_ns"] - slices["end_ns"][following], 0)
    rows = np.flatnonzero(is_between & (meetings.barrier < 0) & slices["is_measured"])
    own_ns = np.maximum(slices["self_ns"] - beyond_ns, 0)[rows]
    ns = np.bincount(catalog.name_id[slices["site"][rows]], own_ns, 1)
    has_half = 2 * ns.max() >= max((slices["start_ns"][arrivals] - began).sum(), 1)
    return (
        full_place_of(since) if site >= 0 else "",
        catalog.names[ns.argmax()] if has_half else "",
    )
