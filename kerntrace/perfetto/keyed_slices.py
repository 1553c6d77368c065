"""The drawn launches' async ranges and flows, which are paired before any warp is drawn."""

from __future__ import annotations

import numpy as np
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import TrackEvent

from kerntrace.common.arrays import Array, alike, pick
from kerntrace.decode.catalog import STATUSES, Status
from kerntrace.decode.held_keys import Paired
from kerntrace.decode.replay import Scope, replay_pairs
from kerntrace.decode.survey import Survey
from kerntrace.perfetto import wire
from kerntrace.perfetto.labels import name_sites
from kerntrace.perfetto.packets import PacketSequence
from kerntrace.perfetto.tracks import Track, Tracks

_ROW = np.dtype(
    [
        *((name, "i8") for name in ("source", "sm", "start_ns", "end_ns", "key", "site", "status")),
        *((name, "u4") for name in ("block_x", "block_y", "block_z", "warp", "ended_by")),
        ("has_key", "?"),
        ("has_end", "?"),
    ]
)


def marker_ids(warp_ids: Array, markers: Array) -> Array:
    """Numbers that tell markers apart, however they came to be decoded."""
    ids: Array = warp_ids[markers["warp"]] << 32 | markers["first"]
    return ids


class KeyedSlices:
    """Markers go by their `marker_ids` here."""

    def __init__(self, survey: Survey, scopes: list[Scope]) -> None:
        self._survey, self._ranges = survey, [np.zeros(0, _ROW)]
        columns: list[tuple[Array, ...]] = [(np.zeros(0, np.int64),) * 5]
        for paired in (each for scope in scopes for each in replay_pairs(survey, scope)):
            pairs, ids = (
                paired.pairs,
                marker_ids(survey.warp_ids(paired.warps), paired.pairs.markers),
            )
            columns.append(
                (ids, pairs.status, ids[pairs.flow_from], ids[pairs.flow_to], ids[pairs.async_rows])
            )
            self._ranges.append(_describe_ranges(paired))
        ids, status, self.flow_from, self.flow_to, self._range_ids = map(
            np.concatenate, zip(*columns, strict=True)
        )
        order = np.argsort(ids)
        self._ids, self._status = ids[order], np.append(status[order], Status.COMPLETE)

    def status_of(self, ids: Array) -> Array:
        status: Array = self._status[np.searchsorted(self._ids, ids)]
        return status

    def add_async_ranges(self, shown: Array, sequence: PacketSequence) -> None:
        ranges = pick(np.concatenate(self._ranges), np.isin(self._range_ids, shown))
        for some in alike(ranges["source"]):
            own, tracks = pick(ranges, some), Tracks(sequence, int(ranges["source"][some[0]]))
            name, location = name_sites(sequence, self._survey.catalog, own["site"], own["status"])
            slices = tracks.side_by_side(Track.IN_FLIGHT, own["sm"], own["start_ns"], own["end_ns"])
            for rows in alike(own["has_key"], own["has_end"]):
                details = wire.number(TrackEvent, "name_iid", name[rows])
                details += wire.number(TrackEvent, "source_location_iid", location[rows])
                details += sequence.text_argument("status", STATUSES, own["status"][rows])
                if own["has_key"][rows[0]]:
                    details += sequence.argument("key", own["key"][rows])
                for column in ("block_x", "block_y", "block_z", "warp"):
                    details += sequence.argument(column.replace("_", " "), own[column][rows])
                if own["has_end"][rows[0]]:
                    details += sequence.argument("ended by warp", own["ended_by"][rows])
                sequence.add_begins(slices, rows, details)
            sequence.add_ends(slices)


def _describe_ranges(paired: Paired) -> Array:
    pairs, ends = paired.pairs, paired.pairs.async_end_rows
    markers, rows = pick(pairs.markers, pairs.async_rows), np.zeros(len(ends), _ROW)
    for name in ("source", "sm", "block_x", "block_y", "block_z", "warp"):
        rows[name] = paired.warps[name][markers["warp"]]
    for name in ("key", "has_key", "site"):
        rows[name] = markers[name]
    rows["start_ns"], rows["end_ns"] = markers["ns"], pairs.async_end_ns
    rows["status"], rows["has_end"] = pairs.status[pairs.async_rows], ends >= 0
    rows["ended_by"] = paired.warps["warp"][pairs.markers["warp"][ends]]
    return rows
