"""What is kept of a batch of slots: its warps, and the ranges and instants in them."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

import numpy as np

from kerntrace.arrays import Array
from kerntrace.trace.catalog import Action, Catalog
from kerntrace.trace.pairing import Ranges
from kerntrace.trace.payloads import payload_types
from kerntrace.trace.timeline import Timeline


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
    events: int
    kept: int
    overwritten: int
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
        markers = Markers(
            warp=warp.astype(np.int32),
            site=site,
            first=first.astype(np.int32),
            last=last.astype(np.int32),
            start_ns=events.ns[first],
            end_ns=events.ns[end],
            status=np.concatenate([ranges.status, np.zeros(len(instants), np.int8)]),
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
            events=int(np.count_nonzero(action > Action.EXIT)),
            kept=int(events.size.sum(dtype=np.int64)),
            overwritten=int(pieces["overwritten"].sum()),
            disordered_slots=timeline.disordered_slots,
        )
        bounds = timeline.warp_first, timeline.warp_last
        return cls(outline, *bounds, markers, len(ranges.marker), keyed_rows)
