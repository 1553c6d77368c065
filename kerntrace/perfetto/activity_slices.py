"""Draws what one process's threads did, or its streams on one GPU."""

from __future__ import annotations

import numpy as np
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import TrackEvent

from kerntrace.common.arrays import Array, alike, columns, is_among, number_values, pick
from kerntrace.decode.survey import Survey
from kerntrace.perfetto import wire
from kerntrace.perfetto.arrows import Arrows
from kerntrace.perfetto.labels import status_suffix
from kerntrace.perfetto.packets import PacketSequence
from kerntrace.perfetto.tracks import Track, Tracks
from kerntrace.recording.format import ActivityKind, thread_name_id


def add_activity(
    survey: Survey, numbers: Array, arrows: Arrows, tracks: Tracks, sequence: PacketSequence
) -> None:
    """`numbers` are rows of the activity, in order."""
    rows = pick(survey.activity, numbers)
    is_host, pid = rows["kind"][0] >= ActivityKind.CALL, int(rows["pid"][0])
    track, name_id, is_open, graph, cluster = columns(
        rows, "track", "name", "is_open", "graph", "cluster"
    )
    ids, index = number_values(track)

    def name_track(index: int, _: int) -> str:
        if not is_host:
            return f"Stream {ids[index]}"
        name = survey.recording.names.get(thread_name_id(pid, int(ids[index])))
        is_main = ids[index] == survey.recording.process(pid).pid
        return f"{name.text if name else 'MainThread' if is_main else 'Thread'} {ids[index]}"

    kind = Track.THREAD if is_host else Track.STREAM
    slices = tracks.nested(
        kind, index, survey.start_ns[numbers], survey.end_ns[numbers], name_track
    )

    names, which = survey.activity_names(name_id)
    name, location = np.zeros((2, len(rows)), int)
    for some in alike(which, is_open):
        found, status = names[which[some[0]]], "no_end" if is_open[some[0]] else "complete"
        name[some] = sequence.name(found.text + status_suffix(status))
        location[some] = found.line and sequence.location(found.file, found.line)

    launch, flows = np.full(len(rows), -1), arrows.activity
    drawn = np.flatnonzero(is_among(survey.launches["activity"], numbers))
    launch[np.searchsorted(numbers, survey.launches["activity"][drawn])] = drawn
    optional = location > 0, launch >= 0, graph > 0, cluster[:, 0] > 0
    for some in alike(survey.kinds[numbers], flows.count(numbers), *optional):
        details = wire.number(TrackEvent, "name_iid", name[some])
        if location[some[0]]:
            details += wire.number(TrackEvent, "source_location_iid", location[some])
        if launch[some[0]] >= 0:
            details += sequence.argument("launch", launch[some])
        details += _arguments(sequence, pick(rows, some)) + flows.field(numbers[some])
        sequence.add_begins(slices, some, details)
    sequence.add_ends(slices)


def _arguments(sequence: PacketSequence, rows: Array) -> wire.Columns:
    """Encode what Perfetto shows for a selected slice, for rows of one kind."""
    kind, details = rows["kind"][0], wire.Columns()
    if kind == ActivityKind.KERNEL:
        for shape in ("grid", "block", "cluster") if rows["cluster"][0, 0] else ("grid", "block"):
            which, texts = np.empty(len(rows), int), list[str]()
            for some in alike(*np.ascontiguousarray(rows[shape].T)):
                which[some] = len(texts)
                texts.append(" x ".join(map(str, rows[shape][some[0]])))
            details += sequence.text_argument(shape, texts, which)
        details += sequence.argument("registers", rows["registers"])
        details += sequence.argument("shared bytes", rows["shared_bytes"])
    elif kind in (ActivityKind.COPY, ActivityKind.MEMSET):
        details += sequence.argument("bytes", rows["amount"])
    elif kind == ActivityKind.STREAM_RANGE:
        details += sequence.argument("error ns", rows["amount"])
    return details + (sequence.argument("graph", rows["graph"]) if rows["graph"][0] else [])
