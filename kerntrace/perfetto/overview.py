"""Draws all that lies outside the warps: groups, launches, losses and notes."""

from __future__ import annotations

import datetime

import numpy as np
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import TrackEvent

from kerntrace.analysis.coverage import Coverage
from kerntrace.analysis.notes import notes_of
from kerntrace.common.arrays import Array, alike, pick
from kerntrace.common.units import counted
from kerntrace.perfetto import wire
from kerntrace.perfetto.activity_slices import add_activity
from kerntrace.perfetto.arrows import Arrows
from kerntrace.perfetto.choice import Choice
from kerntrace.perfetto.packets import PacketSequence, Slices
from kerntrace.perfetto.tracks import Track, Tracks
from kerntrace.recording.format import MAX_SOURCES, ActivityKind, SourceInfo
from kerntrace.reports.summary import describe_clocks
from kerntrace.ring_layout import LANES

_HOST = -1  # in place of a device


class Overview:
    def __init__(
        self, coverage: Coverage, choice: Choice, arrows: Arrows, sequence: PacketSequence
    ) -> None:
        survey = coverage.survey
        self._survey, self._choice, self._arrows, self._sequence = survey, choice, arrows, sequence
        self._sources = survey.recording.sources.values()
        self._is_partial = coverage.is_partial

    def encode(self) -> None:
        """Write it all. The order matters: of slices that start together, arrows take the first."""
        self._sequence.add_wall_clock(self._survey.recording.unix_ns)
        groups = {(source.pid, source.device): self._add_gpu(source) for source in self._sources}
        rows, activity = self._choice.activity, self._survey.activity
        pids, is_host = activity["pid"][rows], self._survey.kinds[rows] >= ActivityKind.CALL.value
        devices = np.where(is_host, _HOST, activity["device"][rows].astype(np.int64))
        for number, some in enumerate(alike(pids, devices)):
            pid, device = whose = int(pids[some[0]]), int(devices[some[0]])
            if whose not in groups:
                groups[whose] = Tracks(self._sequence, MAX_SOURCES + 1 + number)
                label = "CPU" if device == _HOST else f"GPU {device}"
                groups[whose].add_group(label + self._of_process(pid))
            add_activity(self._survey, rows[some], self._arrows, groups[whose], self._sequence)
        for source in self._sources:
            tracks = Tracks(self._sequence, source.id, source.slots_per_sm)
            self._add_launches(source, tracks)
            self._add_losses(source, tracks)

    def _of_process(self, pid: int) -> str:
        name = self._survey.recording.name_process(pid)
        return name and f", {name}"

    def _add_gpu(self, source: SourceInfo) -> Tracks:
        tracks = Tracks(self._sequence, source.id, source.slots_per_sm)
        tracks.add_group(
            f"GPU {source.device} ({source.device_name}){self._of_process(source.pid)}"
        )
        tracks.add_sms(_own(source, self._choice.losses)["sm"])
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
        is_live = launches["is_live"]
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
        losses = _own(source, self._choice.losses)
        periods = _own(source, self._survey.loss_periods[self._choice.loss_periods])
        for kind, rows in ((Track.SLOT_LOSSES, losses), (Track.LOSSES, periods)):
            if len(rows):
                slices = tracks.side_by_side(
                    kind, rows["ring"] // LANES, rows["start_ns"], rows["end_ns"]
                )
                details = wire.number(TrackEvent, "name_iid", self._sequence.name("lost records"))
                details += self._sequence.argument("records", rows["records"])
                _add_all(self._sequence, slices, details)


def add_notes(coverage: Coverage, choice: Choice, sequence: PacketSequence) -> None:
    """Draw each note as long as the trace, so that it can be read at any zoom."""
    survey, of_recording = coverage.survey, notes_of(coverage)
    launches = pick(survey.launches, choice.launches)
    drawn = survey.start_ns[choice.activity], survey.end_ns[choice.activity]
    times = np.concatenate([launches["start_ns"], launches["end_ns"], *drawn])
    began = datetime.datetime.fromtimestamp(
        survey.recording.unix_ns // 10**9, datetime.timezone.utc
    )
    clocks = f"{describe_clocks(survey)} The recording began at {began:%Y-%m-%d %H:%M:%S} UTC."
    notes = [*choice.report, *of_recording, *choice.notes]
    if len(times):
        notes.append(clocks)
    span = (times.min(), times.max()) if len(times) else (0, 0)
    tracks = Tracks(sequence, MAX_SOURCES)
    if notes:
        caveats = len(of_recording) + len(choice.notes)
        title = "About this trace"
        tracks.add_group(f"{title}: {counted(caveats, 'note')}" if caveats else title)
    slices = tracks.side_by_side(Track.NOTES, 0, *(np.full(len(notes), ns) for ns in span))
    names = np.array([sequence.name(note) for note in notes], int)
    _add_all(sequence, slices, wire.number(TrackEvent, "name_iid", names))


def _own(source: SourceInfo, rows: Array) -> Array:
    return pick(rows, rows["source"] == source.id)


def _add_all(sequence: PacketSequence, slices: Slices, details: wire.Columns) -> None:
    sequence.add_begins(slices, np.arange(len(slices.track)), details)
    sequence.add_ends(slices)
