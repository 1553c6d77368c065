"""All that can be known only once every part has been seen: launches, pairs, and one clock."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence

import numpy as np

from kerntrace.common.arrays import Array, changes, merge_spans, number_runs, offsets, order_by
from kerntrace.decode.activity import find_causes, find_kernels, settle
from kerntrace.decode.alignment import Alignment
from kerntrace.decode.catalog import Catalog
from kerntrace.decode.clock import time_error_ns
from kerntrace.decode.keyed import KEYED, pair_keyed
from kerntrace.decode.launches import group_launches
from kerntrace.decode.parts import Markers, Outline, Part
from kerntrace.decode.payloads import as_numbers
from kerntrace.decode.timeline import LOSS, WARP
from kerntrace.recording.contents import Recording
from kerntrace.recording.format import MAX_SMS, Name
from kerntrace.ring_layout import LANES


class Survey:
    """A whole recording's launches, warps and losses, with all times on the trace's one clock."""

    def __init__(self, recording: Recording, catalog: Catalog, outlines: Sequence[Outline]) -> None:
        self.recording, self.catalog, self._outlines = recording, catalog, outlines
        self.warps = np.concatenate([np.zeros(0, WARP), *(each.warps for each in outlines)])
        self.losses = np.concatenate([np.zeros(0, LOSS), *(each.losses for each in outlines)])
        self.first_warps = offsets(np.array([len(each.warps) for each in outlines], int))
        self.first_keyed = offsets(np.array([len(each.keyed) for each in outlines], int))
        self.events = sum(each.events for each in outlines)
        self.kept = sum(each.kept for each in outlines)
        self.lost = int(self.losses["records"].sum()) + recording.cut.records
        self.disordered_slots = sum(each.disordered_slots for each in outlines)
        self.time_error_ns = max(map(time_error_ns, recording.sources.values()), default=0)

        self.activity = settle(recording.activity)
        self.causes = find_causes(self.activity)
        self._alignment = Alignment(recording)
        self.launches, self.launch_of_warp = group_launches(self.warps)
        self._align()
        self._extend_live_warps()
        self.sm_of_warp = self.warps["slot"] // self.of_source(self.warps, "slots_per_sm")
        self.sm_of_loss = (
            self.losses["ring"] // LANES // self.of_source(self.losses, "slots_per_sm")
        )
        self.pairs = pair_keyed(self._keyed(), self._gaps(), self.time_error_ns)

    def of_source(self, rows: Array, name: str) -> Array:
        """A field of each row's source."""
        values = np.ones(max(self.recording.sources, default=0) + 1, np.int32)
        for info in self.recording.sources.values():
            values[info.id] = getattr(info, name)
        found: Array = values[rows["source"]]
        return found

    def markers_of(self, part: Part, first_warp: int) -> Markers:
        return self.in_trace_time(part.markers, part.outline.source, first_warp)

    def latest_markers(self) -> Iterator[tuple[int, Markers]]:
        """Give the live warps' last markers, each with the number of its part's first warp."""
        for outline, first_warp in zip(self._outlines, self.first_warps.tolist(), strict=True):
            yield first_warp, self.in_trace_time(outline.latest, outline.source, first_warp)

    def in_trace_time(self, markers: Markers, source: int, first_warp: int) -> Markers:
        start, end = (
            self._alignment.from_gpu(source, ns) for ns in (markers.start_ns, markers.end_ns)
        )
        if markers.is_unfinished.any():
            warp_end = self.warps["end_ns"][markers.warp + first_warp]
            end = np.where(markers.is_unfinished, warp_end, end)
        return dataclasses.replace(markers, start_ns=start, end_ns=end)

    def _extend_live_warps(self) -> None:
        """End live warps when they last ran: at their process's end or, after a fault, at the
        last record of their launch."""
        warps, launches = self.warps, self.launches
        live = np.flatnonzero(warps["is_live"])
        for number in np.unique(self.launch_of_warp[live]).tolist():
            checkpoint = self.recording.checkpoints.get(int(launches["source"][number]))
            if checkpoint and not checkpoint.fault:
                (seen_ns,) = self._alignment.from_host(np.array([checkpoint.host_ns]))
                launches["end_ns"][number] = max(launches["end_ns"][number], seen_ns)
        added = launches["end_ns"][self.launch_of_warp[live]] - warps["end_ns"][live]
        warps["end_ns"][live] += added
        warps["unseen_ns"][live] += added

    def activity_names(self, rows: Array) -> tuple[list[Name], Array]:
        """The different names of some activity, and which is each row's."""
        ids, which = np.unique(rows["name"], return_inverse=True)
        return [
            self.recording.names.get(each, Name(each, "unknown")) for each in ids.tolist()
        ], which

    @functools.cached_property
    def loss_periods(self) -> Array:
        """For each source, the stretches of time in which any of its rings lost records."""
        losses = self.losses
        period, start_ns, end_ns = merge_spans(losses["source"], *_spans(losses))
        periods = np.zeros(len(start_ns), LOSS)
        periods["start_ns"], periods["end_ns"] = start_ns, end_ns
        periods["source"][period] = losses["source"]
        np.add.at(periods["records"], period, losses["records"])
        return periods

    @property
    def clock_error_ns(self) -> int:
        """How far a host time can be from a GPU time, by the worst disagreement that was seen."""
        activity, work = self.activity, np.flatnonzero(self.causes >= 0)
        too_early = activity["start_ns"][self.causes[work]] - activity["start_ns"][work]
        error_ns = int(max(self._alignment.error_ns, too_early.max(initial=0)))
        return error_ns + self.recording.merge_error_ns

    def _align(self) -> None:
        launches, activity, alignment = self.launches, self.activity, self._alignment
        sources = np.unique(launches["source"]).tolist()
        guess = launches["start_ns"].copy()
        for source in sources:
            own = launches["source"] == source
            guess[own] = alignment.to_host(source, guess[own])
        pid, device = (self.of_source(launches, name) for name in ("pid", "device"))
        launches["activity"] = find_kernels(activity, pid, device, launches["grid_id"], guess)
        for source in sources:
            own = launches[launches["source"] == source]
            timed = own[own["activity"] >= 0]
            last_ns = int(own["end_ns"].max())
            alignment.refine(source, _spans(timed), _spans(activity[timed["activity"]]), last_ns)

        activity["start_ns"], end_ns = alignment.from_host(_spans(activity))
        activity["end_ns"] = np.maximum(end_ns, activity["start_ns"])
        launches["is_cut"] = launches["start_ns"] < self.recording.cut.until_ns
        if len(self.recording.sources) > 1:
            for rows in (self.warps, self.losses, launches):
                for source in np.unique(rows["source"]).tolist():
                    own = rows["source"] == source
                    rows["start_ns"][own], rows["end_ns"][own] = alignment.from_gpu(
                        source, _spans(rows[own])
                    )
            order = order_by(launches["start_ns"])
            self.launches, self.launch_of_warp = (
                launches[order],
                np.argsort(order)[self.launch_of_warp],
            )

    def _keyed(self) -> Array:
        keyed = np.zeros(sum(len(each.keyed) for each in self._outlines), KEYED)
        if not len(keyed):
            return keyed
        for outline, first, first_warp in zip(
            self._outlines, self.first_keyed, self.first_warps, strict=True
        ):
            found = outline.keyed
            rows = keyed[first : first + len(found)]
            rows["warp"], rows["site"] = found.warp + first_warp, found.site
            rows["ns"] = self._alignment.from_gpu(outline.source, found.start_ns)
            _, rows["key"], rows["has_key"] = as_numbers(found.payload_type, found.payload)
        keyed["action"] = self.catalog.action[keyed["site"]]
        keyed["name"] = self.catalog.name_id[keyed["site"]]

        warps = self.warps
        columns = self.launch_of_warp, warps["block_x"], warps["block_y"], warps["block_z"]
        order = order_by(*columns)
        new_block = changes(*(column[order] for column in columns))
        starts, block = np.flatnonzero(new_block), np.empty(len(warps), np.int64)
        block[order] = number_runs(new_block)
        is_cut = self.launches["is_cut"][self.launch_of_warp]
        has_loss = (warps["lost"] > 0) | ~warps["has_start"] | is_cut
        keyed["block"] = block = block[keyed["warp"]]
        keyed["block_end_ns"] = np.maximum.reduceat(warps["end_ns"][order], starts)[block]
        keyed["block_has_loss"] = np.logical_or.reduceat(has_loss[order], starts)[block]
        keyed["sm"] = distinct_sm(warps["source"], self.sm_of_warp)[keyed["warp"]]
        return keyed

    def _gaps(self) -> tuple[Array, Array, Array]:
        losses = self.losses
        return distinct_sm(losses["source"], self.sm_of_loss), losses["start_ns"], losses["end_ns"]


def distinct_sm(source: Array, sm: Array) -> Array:
    """A number that no other source's SM has."""
    numbers: Array = source * MAX_SMS + sm
    return numbers


def _spans(rows: Array) -> Array:
    return np.array([rows["start_ns"], rows["end_ns"]])
