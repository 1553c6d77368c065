"""Draws all that lies outside the warps: groups, launches, losses, occupancy and notes."""

from __future__ import annotations

import datetime

import numpy as np
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import TrackEvent

from kerntrace.analysis import residency
from kerntrace.analysis.coverage import Coverage
from kerntrace.common.arrays import Array, alike
from kerntrace.common.units import counted
from kerntrace.decode.pairing import STATUSES
from kerntrace.decode.survey import Survey
from kerntrace.perfetto import wire
from kerntrace.perfetto.activity_slices import add_activity
from kerntrace.perfetto.arrows import Arrows
from kerntrace.perfetto.choice import Choice
from kerntrace.perfetto.packets import PacketSequence, Slices
from kerntrace.perfetto.tracks import Track, Tracks
from kerntrace.perfetto.warp_slices import name_sites
from kerntrace.recording.format import MAX_SOURCES, ActivityKind, SourceInfo
from kerntrace.reports.summary import describe_clocks
from kerntrace.ring_layout import LANES

_HOST = -1  # in place of a device


class Overview:
    def __init__(
        self, survey: Survey, choice: Choice, arrows: Arrows, sequence: PacketSequence
    ) -> None:
        self._survey, self._choice, self._arrows, self._sequence = survey, choice, arrows, sequence
        self._sources = survey.recording.sources.values()
        self._is_partial = Coverage(survey).is_partial

    def encode(self) -> None:
        """Write it all. The order matters: of slices that start together, arrows take the first."""
        self._sequence.add_wall_clock(self._survey.recording.unix_ns)
        groups = {(source.pid, source.device): self._add_gpu(source) for source in self._sources}
        rows = self._choice.activity
        activity = self._survey.activity[rows]
        is_host = activity["kind"] >= ActivityKind.CALL
        devices = np.where(is_host, _HOST, activity["device"].astype(np.int64))
        for number, some in enumerate(alike(activity["pid"], devices)):
            pid, device = whose = int(activity["pid"][some[0]]), int(devices[some[0]])
            if whose not in groups:
                groups[whose] = Tracks(self._sequence, MAX_SOURCES + 1 + number)
                label = "CPU" if device == _HOST else f"GPU {device}"
                groups[whose].add_group(label + self._of_process(pid))
            add_activity(self._survey, rows[some], self._arrows, groups[whose], self._sequence)
        for source in self._sources:
            tracks = Tracks(self._sequence, source.id, source.slots_per_sm)
            self._add_launches(source, tracks)
            self._add_losses(source, tracks)
            self._add_occupancy(source, tracks)
        self._add_notes()

    def _of_process(self, pid: int) -> str:
        name = self._survey.recording.name_process(pid)
        return name and f", {name}"

    def _add_gpu(self, source: SourceInfo) -> Tracks:
        survey, tracks = self._survey, Tracks(self._sequence, source.id, source.slots_per_sm)
        tracks.add_group(
            f"GPU {source.device} ({source.device_name}){self._of_process(source.pid)}"
        )
        of_warps = survey.sm_of_warp[
            (survey.warps["source"] == source.id) & (self._choice.quota > 0)
        ]
        losses = self._choice.losses
        of_losses = survey.sm_of_loss[losses[survey.losses["source"][losses] == source.id]]
        tracks.add_sms(np.union1d(of_warps, of_losses).tolist())
        return tracks

    def _add_launches(self, source: SourceInfo, tracks: Tracks) -> None:
        survey, sequence, flows = self._survey, self._sequence, self._arrows.launches
        numbers = self._choice.launches
        numbers = numbers[survey.launches["source"][numbers] == source.id]
        launches = survey.launches[numbers]
        slices = tracks.side_by_side(Track.LAUNCHES, 0, launches["start_ns"], launches["end_ns"])
        is_partial = self._is_partial[numbers]
        is_whole = self._choice.is_whole[numbers]
        names = np.empty(len(launches), int)
        is_live = np.isin(numbers, survey.launch_of_warp[survey.warps["is_live"]])
        for some in alike(launches["kernel"], is_partial, is_whole, is_live):
            name = survey.catalog.kernels[launches["kernel"][some[0]]].name
            if is_live[some[0]]:
                name += " (unfinished)"
            elif is_partial[some[0]]:
                name += " (partial)"
            names[some] = sequence.name(name if is_whole[some[0]] else f"{name} (warps left out)")
        for some in alike(flows.count(numbers)):
            details = wire.number(TrackEvent, "name_iid", names[some])
            details += sequence.argument("launch", numbers[some])
            for column in ("grid_id", "blocks", "warps", "partial_warps"):
                details += sequence.argument(column.replace("_", " "), launches[column][some])
            sequence.add_begins(slices, some, details + flows.field(numbers[some]))
        sequence.add_ends(slices)

    def _add_losses(self, source: SourceInfo, tracks: Tracks) -> None:
        """The periods show even while every SM is collapsed."""
        losses = _own(source, self._survey.losses, self._choice.losses)
        periods = _own(source, self._survey.loss_periods, self._choice.loss_periods)
        for kind, rows in ((Track.SLOT_LOSSES, losses), (Track.LOSSES, periods)):
            if len(rows):
                slices = tracks.side_by_side(
                    kind, rows["ring"] // LANES, rows["start_ns"], rows["end_ns"]
                )
                details = wire.number(TrackEvent, "name_iid", self._sequence.name("lost records"))
                details += self._sequence.argument("records", rows["records"])
                _add_all(self._sequence, slices, details)

    def _add_occupancy(self, source: SourceInfo, tracks: Tracks) -> None:
        survey = self._survey
        own, own_launches = (
            each["source"] == source.id for each in (survey.warps, survey.launches)
        )
        if own.any():
            warps, is_detailed = survey.warps[own], self._choice.is_detailed[own_launches]
            times, is_exact = residency.sample_times(
                warps, survey.launches[own_launches], is_detailed
            )
            counts = {
                "Resident traced warps": residency.resident_warps(warps, times),
                "SMs busy with them": residency.busy_sms(warps, survey.sm_of_warp[own], times),
            }
            names = [name if is_exact else f"{name}, mean" for name in counts]
            uuids = tracks.uuid(Track.OCCUPANCY, np.arange(len(names)))
            tracks.add(Track.OCCUPANCY, uuids, lambda index, _: names[index])
            for uuid, values in zip(uuids, counts.values(), strict=True):
                is_new = np.diff(values, prepend=-1) != 0
                self._sequence.add_counters(
                    np.full(is_new.sum(), uuid), times[is_new], values[is_new]
                )

    def _add_notes(self) -> None:
        """Draw each note as long as the trace, so that it can be read at any zoom."""
        survey, choice = self._survey, self._choice
        drawn = survey.launches[choice.launches], survey.activity[choice.activity]
        times = np.concatenate([each[name] for each in drawn for name in ("start_ns", "end_ns")])
        began = datetime.datetime.fromtimestamp(
            survey.recording.unix_ns // 10**9, datetime.timezone.utc
        )
        clocks = f"{describe_clocks(survey)} The recording began at {began:%Y-%m-%d %H:%M:%S} UTC."
        notes = [
            *choice.report,
            *choice.recordings_notes,
            *choice.notes,
        ]
        if len(times):
            notes.append(clocks)
        span = (times.min(), times.max()) if len(times) else (0, 0)
        tracks = Tracks(self._sequence, MAX_SOURCES)
        if notes:
            caveats = len(choice.recordings_notes) + len(choice.notes)
            title = "About this trace"
            tracks.add_group(f"{title}: {counted(caveats, 'note')}" if caveats else title)
        slices = tracks.side_by_side(Track.NOTES, 0, *(np.full(len(notes), ns) for ns in span))
        names = np.array([self._sequence.name(note) for note in notes], int)
        _add_all(self._sequence, slices, wire.number(TrackEvent, "name_iid", names))


def add_async_ranges(survey: Survey, shown_markers: Array, sequence: PacketSequence) -> None:
    pairs = survey.pairs
    ranges = np.flatnonzero(np.isin(pairs.async_rows, shown_markers))
    markers, status = (each[pairs.async_rows[ranges]] for each in (pairs.markers, pairs.status))
    warps, ends = survey.warps[markers["warp"]], pairs.async_end_rows[ranges]
    name, location = name_sites(sequence, survey.catalog, markers["site"], status)
    for own in alike(warps["source"]):
        span = markers["ns"][own], pairs.async_end_ns[ranges[own]]
        tracks = Tracks(sequence, int(warps["source"][own[0]]))
        slices = tracks.side_by_side(
            Track.IN_FLIGHT, survey.sm_of_warp[markers["warp"][own]], *span
        )
        for rows in alike(markers["has_key"][own], ends[own] < 0):
            some = own[rows]
            details = wire.number(TrackEvent, "name_iid", name[some])
            details += wire.number(TrackEvent, "source_location_iid", location[some])
            details += sequence.text_argument("status", STATUSES, status[some])
            if markers["has_key"][some[0]]:
                details += sequence.argument("key", markers["key"][some])
            for column in ("block_x", "block_y", "block_z", "warp"):
                details += sequence.argument(column.replace("_", " "), warps[column][some])
            if ends[some[0]] >= 0:
                ender = survey.warps["warp"][pairs.markers["warp"][ends[some]]]
                details += sequence.argument("ended by warp", ender)
            sequence.add_begins(slices, rows, details)
        sequence.add_ends(slices)


def _own(source: SourceInfo, table: Array, rows: Array) -> Array:
    own: Array = table[rows[table["source"][rows] == source.id]]
    return own


def _add_all(sequence: PacketSequence, slices: Slices, details: wire.Columns) -> None:
    sequence.add_begins(slices, np.arange(len(slices.track)), details)
    sequence.add_ends(slices)
