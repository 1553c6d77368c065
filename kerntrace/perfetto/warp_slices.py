"""Draws an excerpt's warps, and what lies inside them."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import TrackEvent

from kerntrace.common.arrays import Array, alike, distinct, order_by, pick, places_in
from kerntrace.common.units import with_role
from kerntrace.decode import tally
from kerntrace.decode.catalog import PAYLOAD_TYPES, STATUSES, Action, Status, is_keyed
from kerntrace.decode.payloads import as_numbers, payload_values
from kerntrace.decode.replay import Excerpt
from kerntrace.decode.rows import WARP_STATUSES, warp_status
from kerntrace.decode.survey import Survey
from kerntrace.perfetto import wire
from kerntrace.perfetto.arrows import Arrows, FlowIds
from kerntrace.perfetto.keyed_slices import KeyedSlices, marker_ids
from kerntrace.perfetto.labels import name_sites, status_suffix
from kerntrace.perfetto.nested_slices import LEFT_OUT, MarkerTexts, NestedSlices
from kerntrace.perfetto.packets import PacketSequence
from kerntrace.perfetto.quotas import Quotas
from kerntrace.perfetto.tracks import Track, Tracks
from kerntrace.recording.sites import PayloadType
from kerntrace.ring_layout import LANES

_Described = Iterator[tuple[Array, wire.Columns]]  # some rows, and what their begins say


@dataclass(frozen=True)
class Drawn:
    packets: bytes
    keyed: Array  # the ids of the keyed markers that are to be shown
    warps: Array  # all that were decoded
    launch: Array  # of each of those
    rows: Array  # those that are drawn


class WarpDrawer:
    """Any thread may use it."""

    def __init__(self, survey: Survey, quotas: Quotas, arrows: Arrows, keyed: KeyedSlices) -> None:
        self._survey, self._catalog, self._quotas = survey, survey.catalog, quotas
        self._arrows, self._keyed = arrows, keyed
        cells = pick(survey.scan.cells, survey.scan.cells["site"] > tally.BLOCKS)
        self._sites = {
            int(cells["kernel"][rows[0]]): distinct(cells["site"][rows])
            for rows in alike(cells["kernel"])
        }
        self._dimensions = np.ones(len(survey.catalog.kernel_table), np.int32)
        np.maximum.at(self._dimensions, survey.launches["kernel"], survey.launches["dimensions"])

    def draw(self, excerpt: Excerpt, sequence_id: int) -> Drawn:
        """Async ranges are left to the caller."""
        quota = self._quotas.of(excerpt.warps, excerpt.launch, excerpt.ids)
        warps, (markers, others), drawn = (
            excerpt.warps,
            _within(excerpt, quota),
            np.flatnonzero(quota),
        )
        if not len(drawn):
            return Drawn(b"", drawn, warps, excerpt.launch, drawn)
        sequence = PacketSequence(sequence_id)
        tracks = Tracks(
            sequence, excerpt.source, self._survey.recording.sources[excerpt.source].slots_per_sm
        )
        nested, uuids = NestedSlices(sequence.id), tracks.uuid(Track.SLOT, warps["slot"])
        tracks.add_sms(warps["sm"][drawn])
        tracks.add(Track.SLOT, uuids[drawn])
        warp_texts = np.full(len(warps), LEFT_OUT)
        for rows, details in self._describe_warps(
            sequence, pick(warps, drawn), excerpt.ids[drawn], quota[drawn]
        ):
            warp_texts[drawn[rows]] = nested.add_texts(len(rows), details)

        # Most markers say only which site they are, so a site's all share one text.
        sites = distinct(
            *(self._sites.get(each, drawn[:0]) for each in distinct(warps["kernel"]).tolist())
        )
        by_site = np.full(len(self._catalog.sites), LEFT_OUT)
        by_site[sites] = nested.add_texts(len(sites), self._name(sequence, sites, 0 * sites))
        flows = self._arrows.keyed
        if found := self._arrows.to_latecomers(dataclasses.replace(excerpt, markers=markers)):
            others, flows = distinct(others, found[0]), flows + found[1]
        unusual = pick(markers, others)
        ids, texts = marker_ids(excerpt.ids, unusual), others
        if len(others):
            texts = self._draw_unusual(sequence, tracks, nested, warps, unusual, ids, flows)
        blocks = nested.encode(
            warps, warp_texts, uuids, markers, MarkerTexts(by_site, others, texts)
        )
        packets = b"".join([sequence.serialise(), *blocks])
        return Drawn(packets, ids[is_keyed(unusual["action"])], warps, excerpt.launch, drawn)

    def _draw_unusual(
        self,
        sequence: PacketSequence,
        tracks: Tracks,
        nested: NestedSlices,
        warps: Array,
        markers: Array,
        ids: Array,
        flows: FlowIds,
    ) -> Array:
        """Draw those that have tracks of their own, and return the texts of the rest."""
        action, slot = markers["action"], warps["slot"][markers["warp"]]
        is_left = (action != Action.ASYNC_BEGIN) & (action != Action.ASYNC_END)
        # A value that was lost, or that no graph can show, becomes an instant.
        counters = np.flatnonzero((action == Action.COUNTER) & (markers["payload_type"] > 0))
        values = as_numbers(markers["payload_type"][counters], markers["payload"][counters])[0]
        counters, values = counters[np.isfinite(values)], values[np.isfinite(values)]
        if len(counters):
            is_left[counters], names = False, self._catalog.names
            track = tracks.uuid(
                Track.COUNTER, slot[counters], self._catalog.name_id[markers["site"][counters]]
            )
            tracks.add(Track.COUNTER, track, lambda slot, name: f"slot {slot}: {names[name]}")
            sequence.add_counters(track, markers["start_ns"][counters], values)
        if len(apart := np.flatnonzero(~markers["nests"])):
            is_left[apart], own = False, pick(markers, apart)
            slices = tracks.side_by_side(
                Track.OVERLAPPING, slot[apart], own["start_ns"], own["end_ns"]
            )
            for rows, details in self._describe_markers(sequence, own, ids[apart], flows):
                sequence.add_begins(slices, rows, details)
            sequence.add_ends(slices)
        texts, left = np.full(len(markers), LEFT_OUT), np.flatnonzero(is_left)
        for rows, details in self._describe_markers(
            sequence, pick(markers, left), ids[left], flows
        ):
            texts[left[rows]] = nested.add_texts(len(rows), details)
        return texts

    def _describe_warps(
        self, sequence: PacketSequence, warps: Array, ids: Array, quota: Array
    ) -> _Described:
        flows = self._arrows.warps
        kernels, which = np.unique(warps["kernel"], return_inverse=True)
        names = (self._catalog.kernels[kernel].name for kernel in kernels.tolist())
        category = np.array([sequence.category(name) for name in names], int)[which]
        dimensions, status = self._dimensions[warps["kernel"]], warp_status(warps)
        status[warps["is_live"]] = len(WARP_STATUSES)
        is_trimmed = quota < warps["slices"]
        places = [
            warps[name].astype(np.int64) for name in ("block_x", "block_y", "block_z", "warp")
        ]
        lengths = [wire.count_digits(each) for each in places]
        for some in alike(
            warps["role"], status, is_trimmed, flows.count(ids), dimensions, *lengths
        ):
            one = some[0]
            numbers = [
                wire.digits(places[axis][some], int(lengths[axis][one]))
                for axis in (*range(dimensions[one]), -1)
            ]
            name: wire.Columns = [b"block ", *numbers[0]]
            for coordinate in numbers[1:-1]:
                name += [b",", *coordinate]
            role = self._catalog.names[warps["role"][one]]
            remarks = with_role("", role) + status_suffix(
                [*WARP_STATUSES, "unfinished"][status[one]]
            )
            if is_trimmed[one]:
                remarks += " (earlier slices left out)"
            name += [b" warp ", *numbers[-1], remarks.encode(errors="replace")]
            details = [
                *wire.number(TrackEvent, "category_iids", category[some]),
                *sequence.argument("grid id", warps["grid_id"][some]),
                *wire.nested(TrackEvent, "name", name),
                *flows.field(ids[some]),
            ]
            yield some, details

    def _describe_markers(
        self, sequence: PacketSequence, markers: Array, ids: Array, flows: FlowIds
    ) -> _Described:
        status = np.where(markers["is_unfinished"], Status.UNFINISHED, markers["status"])
        has_key = is_keyed(markers["action"])
        status[has_key], arrows = self._keyed.status_of(ids[has_key]), np.zeros(len(ids), int)
        may_lead = has_key | (markers["action"] == Action.WAIT)
        arrows[may_lead] = flows.count(ids[may_lead])
        types, lanes = markers["payload_type"], markers["lanes"].astype(np.int8)
        is_odd = (status != Status.COMPLETE) | (lanes != LANES)
        for some in alike(types, is_odd, has_key, arrows):
            one, details = some[0], self._name(sequence, markers["site"][some], status[some])
            if is_odd[one]:
                details += sequence.text_argument("status", STATUSES, status[some])
                details += sequence.argument("lanes", lanes[some])
            if kind := PAYLOAD_TYPES[types[one]]:
                values = payload_values(kind, markers["payload"][some])
                values = values != 0 if kind is PayloadType.BOOL else values
                details += sequence.argument("key" if has_key[one] else "payload", values)
            yield some, details + flows.field(ids[some]) if arrows[one] else details

    def _name(self, sequence: PacketSequence, site: Array, status: Array) -> wire.Columns:
        name, location = name_sites(sequence, self._catalog, site, status)
        return wire.number(TrackEvent, "name_iid", name) + wire.number(
            TrackEvent, "source_location_iid", location
        )


def _within(excerpt: Excerpt, quota: Array) -> tuple[Array, Array]:
    """The markers that fit their warp's quota, and which of those are unusual."""
    markers, slices = excerpt.markers, excerpt.warps["slices"]
    if (quota == slices).all():
        return markers, excerpt.unusual
    is_drawn = (quota == slices)[markers["warp"]]
    rows = np.flatnonzero(((quota > 1) & (quota < slices))[markers["warp"]])
    rows = rows[order_by(markers["warp"][rows], -markers["last"][rows].astype(np.int64))]
    warp = markers["warp"][rows]
    is_drawn[rows] = 1 + np.arange(len(rows)) - np.searchsorted(warp, warp) < quota[warp]
    kept = np.flatnonzero(is_drawn)
    return pick(markers, kept), places_in(kept, excerpt.unusual)
