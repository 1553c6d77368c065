"""What is kept of a batch of slots: its warps, and the ranges and instants in them."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

import numpy as np

from kerntrace.common.arrays import Array, changes, order_by
from kerntrace.decode.catalog import Action, Catalog
from kerntrace.decode.pairing import Ranges, Status
from kerntrace.decode.payloads import payload_types
from kerntrace.decode.timeline import Timeline


@dataclass(frozen=True)
class Markers:
    """Columns, with a row for each range and each instant."""

    warp: Array
    site: Array
    first: Array  # this and the next give program order, where times are equal
    last: Array
    start_ns: Array
    end_ns: Array
    status: Array
    is_unfinished: Array  # a range that a live warp was still in
    lanes: Array
    payload_type: Array
    payload: Array

    def __len__(self) -> int:
        return len(self.warp)

    def select(self, rows: Array | slice) -> Markers:
        return Markers(*(getattr(self, column.name)[rows] for column in dataclasses.fields(self)))


@dataclass(frozen=True)
class Outline:
    """What is needed of every part to know the whole. `kept` and `lost` count records."""

    source: int
    warps: Array
    losses: Array
    keyed: Markers  # the async and flow markers
    latest: Markers  # of each live warp: its unfinished ranges, and the last that is not one
    events: int
    kept: int
    disordered_slots: int


@dataclass(frozen=True)
class Part:
    outline: Outline
    warp_first: Array
    warp_last: Array
    markers: Markers  # first the ranges and waits, then the instants in program order
    range_count: int
    keyed_rows: Array

    @classmethod
    def of(cls, timeline: Timeline, ranges: Ranges, pieces: Array, catalog: Catalog) -> Part:
        events, action, warps = timeline.events, timeline.action, timeline.warps
        instants = np.flatnonzero(action >= Action.MARK)
        roles = instants[action[instants] == Action.ROLE]
        warps["role"][timeline.warp[roles]] = catalog.name_id[events.site[roles]]
        instants = instants[action[instants] != Action.ROLE]

        columns = ranges.marker, ranges.first, ranges.last, ranges.end
        marker, first, last, end = (np.concatenate([rows, instants]) for rows in columns)
        site, warp = events.site[marker], timeline.warp[marker]
        status = np.concatenate([ranges.status, np.zeros(len(instants), np.int8)])
        is_unfinished = (status == Status.NO_END) | (status == Status.END_LOST)
        if is_unfinished.any():
            is_unfinished &= warps["is_live"][warp] & (last == timeline.warp_last[warp])
        markers = Markers(
            warp=warp.astype(np.int32),
            site=site,
            first=first.astype(np.int32),
            last=last.astype(np.int32),
            start_ns=events.ns[first],
            end_ns=events.ns[end],
            status=status,
            is_unfinished=is_unfinished,
            lanes=events.lanes[marker],
            payload_type=payload_types(catalog, site, events.size[marker]),
            payload=events.payload[marker],
        )
        warps["slices"] = 1 + np.bincount(warp, minlength=len(warps))
        is_keyed = (action[instants] > Action.MARK) & (action[instants] < Action.COUNTER)
        keyed_rows = len(ranges.marker) + np.flatnonzero(is_keyed)
        outline = Outline(
            source=int(pieces["source"][0]),
            warps=warps,
            losses=timeline.losses,
            keyed=markers.select(keyed_rows),
            latest=_latest(markers, warps["is_live"]),
            events=int(np.count_nonzero(action > Action.EXIT)),
            kept=int(events.size.sum(dtype=np.int64)),
            disordered_slots=timeline.disordered_slots,
        )
        bounds = timeline.warp_first, timeline.warp_last
        return cls(outline, *bounds, markers, len(ranges.marker), keyed_rows)


def _latest(markers: Markers, is_live: Array) -> Markers:
    rows = np.flatnonzero(is_live[markers.warp] if is_live.any() else ())
    ended = rows[~markers.is_unfinished[rows]]
    ended = ended[order_by(markers.warp[ended], -markers.last[ended])]
    last = ended[changes(markers.warp[ended])]
    return markers.select(np.concatenate([rows[markers.is_unfinished[rows]], last]))
