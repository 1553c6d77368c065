"""Reads a recording. It keeps every whole chunk, and trusts no size that the file claims."""

from __future__ import annotations

import copy
import dataclasses
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from kerntrace.common.units import counted, format_time
from kerntrace.config import ProbeConfig
from kerntrace.recording import format
from kerntrace.recording.contents import STORED_ACTIVITY, Recording
from kerntrace.recording.fields import (
    LATEST_NS,
    read_bounded,
    read_checkpoint,
    read_counts,
    read_machine,
    read_module,
    read_source,
)
from kerntrace.recording.format import (
    Anchor,
    Chunk,
    Cut,
    Machine,
    Name,
    Process,
)
from kerntrace.recording.launch_log import LaunchLog
from kerntrace.recording.open_file import OpenFile
from kerntrace.recording.stored import StoredChunk, StoredRecords
from kerntrace.recording.stored_activity import StoredActivity, load_activity
from kerntrace.ring_layout import RECORD_BYTES

_RECORDS = Chunk.RECORDS, Chunk.PACKED_RECORDS
_ACTIVITY = Chunk.ACTIVITY, Chunk.PACKED_ACTIVITY
_INDEX_HEADER = format.SYNC + Chunk.INDEX.value
# Of no use to a window that starts later.
_PASSING = *_RECORDS, *_ACTIVITY, Chunk.INDEX, Chunk.NOTE, Chunk.CHECKPOINT


@dataclass(frozen=True)
class Window:
    """Part of a recording that is still being written: one process's or all, between offsets."""

    start: int
    end: int | None
    pid: int | None = None

    def leaves_out(self, pid: int) -> bool:
        return self.pid not in (None, pid)


def read_recording(path: str | os.PathLike[str], window: Window | None = None) -> Recording:
    reader = Reader(Path(path), window)
    reader.read_on()
    return reader.recording()


class Reader:
    """With a window that has no end, it can follow a file as that grows.

    `so_far` then grows too. It lacks the activity, and the notes on what is missing.
    """

    def __init__(self, path: Path, window: Window | None) -> None:
        self.file, self._window = OpenFile(path, is_growing=window is not None), window
        self.so_far = Recording([self.file], np.zeros(0, STORED_ACTIVITY))
        self._activity: list[StoredActivity] = []
        self._position = format.FILE_HEADER.size
        self._shift = 0  # how much further on that would be, had nothing been let go
        self._unplaced_until = 0  # in a file with no gaps, no offset before this can be found

    def read_on(self) -> None:
        for chunk in self._chunks():
            try:
                if chunk.kind in _RECORDS:
                    self._add_records(chunk)
                elif chunk.kind in _ACTIVITY:
                    self._add_activity(chunk)
                elif chunk.kind == Chunk.INDEX:
                    self.so_far.index = chunk
                elif (body := chunk.read()) is not None:
                    self._read(chunk.kind, bytes(body))
            except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
                chunk.count_as_damaged()

    def recording(self) -> Recording:
        """All that has been read, apart from whatever is read later."""
        fields = {
            each.name: copy.copy(getattr(self.so_far, each.name))
            for each in dataclasses.fields(Recording)
        }
        recording, window = Recording(**fields), self._window
        recording.records = {source: list(own) for source, own in recording.records.items()}
        recording.activity, dropped = load_activity(self._activity)
        if window:
            recording.cut = _since(recording.cut, window.start)
        recording.lacks_activity = bool(recording.cut.activities or dropped)
        recording.notes += _notes(recording, dropped)
        return recording

    def _chunks(self) -> Iterator[StoredChunk]:
        file, window, file_size = self.file, self._window, self.file.size()
        while (position := self._position) < (size := self._limit(file_size)):
            start = end = position + format.CHUNK_HEADER.size
            header = file.read(position, format.CHUNK_HEADER.size)
            if start <= size and len(header) == format.CHUNK_HEADER.size:
                sync, kind, length, crc = format.CHUNK_HEADER.unpack(header)
                end += length
                if sync == format.SYNC and end <= size and not (length | start) % RECORD_BYTES:
                    chunk = StoredChunk(file, kind, start, length, crc)
                    is_early = window and start + self._shift < window.start and kind in _PASSING
                    # A length that leads to the next chunk is right, whatever the body holds.
                    is_framed = end == size or file.read(end, len(sync)) == sync
                    if is_early or is_framed or chunk.read() is not None:
                        self._position = end
                        if not is_early:
                            yield chunk
                        continue
                    del file.damage[start]
            if end > size and (
                window or (file.is_complete and _INDEX_HEADER.startswith(header[:8]))
            ):
                break  # still being written, or an index whose writing was stopped
            self._position = file.find(format.SYNC, position + 1, size)
            file.damage[position] = self._position - position
        self.so_far.end = self._position + self._shift

    def _limit(self, file_size: int) -> int:
        end = self._window.end if self._window else None
        # If all the window has been let go, what followed is all there is.
        if not end or end < self._unplaced_until:
            return file_size
        return min(file_size, end - self._shift)

    def _read(self, kind: bytes, body: bytes) -> None:
        recording = self.so_far
        if kind == Chunk.END:
            self.file.is_complete = True
            status = json.loads(body)["exit_status"]
            recording.exit_status = None if status is None else int(status)
        elif kind == Chunk.EXPECTED:
            fields = json.loads(body)
            recording.expected_kernels.update(map(str, fields["kernels"]))
            untouched = dict(fields.get("untouched", {}))
            recording.untouched |= {str(name): str(why) for name, why in untouched.items()}
        elif kind == Chunk.RUN:
            fields = json.loads(body)
            recording.command = list(map(str, fields["command"]))
            recording.unix_ns = read_bounded(fields["unix_ns"], 0, 1 << 63)
            recording.config = ProbeConfig.from_fields(fields.get("filter", []))
            recording.machine = (
                read_machine(fields["machine"]) if "machine" in fields else Machine()
            )
        elif kind == Chunk.PROCESS:
            fields = json.loads(body)
            pid, rank = read_bounded(fields["pid"], 0, 1 << 31), fields["rank"]
            rank = recording.process(pid).rank if rank is None else read_bounded(rank, 0, 1 << 31)
            has_lost = (
                bool(fields.get("has_lost_activity")) or recording.process(pid).has_lost_activity
            )
            recording.processes[pid] = Process(pid, str(fields["host"]), rank, has_lost)
        elif kind == Chunk.NAMES:
            for number, text, file, line in json.loads(body)["names"]:
                name = Name(int(number), str(text), str(file), read_bounded(line, 0, 1 << 31))
                recording.names[name.id] = name
        elif kind == Chunk.ANCHOR:
            recording.anchors.append(Anchor(**read_counts(body, -LATEST_NS)))
        elif kind == Chunk.CHECKPOINT:
            seen = read_checkpoint(json.loads(body))
            recording.checkpoints[seen.source] = seen
        elif kind == Chunk.LAUNCH_LOG:
            if not self._window or self._window.pid is None:  # a capture has every launch
                recording.launch_logs.append(LaunchLog.from_fields(json.loads(body)))
        elif kind == Chunk.CUT:
            self._read_cut(read_counts(body, -LATEST_NS))
        elif kind == Chunk.GAP:
            if len(body) != format.GAP.size:
                raise ValueError("impossible size")
            self._shift = read_bounded(format.GAP.unpack(body)[0], 0, LATEST_NS) - self._position
        elif kind == Chunk.NOTE:
            recording.notes.append(str(json.loads(body)["text"]))
        elif kind == Chunk.MODULE:
            recording.modules.append(read_module(json.loads(body)))
        elif kind == Chunk.SOURCE:
            source = read_source(json.loads(body))
            recording.sources.setdefault(source.id, source)

    def _read_cut(self, fields: dict[str, int]) -> None:
        # If little went, the file has grown by this chunk, and the shift is negative.
        if any(value < 0 for name, value in fields.items() if name != "shift"):
            raise ValueError("impossible count")
        cut = Cut(**fields)
        if "activity_until_offset" in fields:
            self._shift = format.FILE_HEADER.size - self._position
        else:  # records and activity went alike, and left no gaps
            self._shift, self._unplaced_until = cut.shift, cut.until_offset
            cut = dataclasses.replace(
                cut, activity_until_ns=cut.until_ns, activity_until_offset=cut.until_offset
            )
        self.so_far.cut = cut

    def _add_records(self, chunk: StoredChunk) -> None:
        room = chunk.size - format.RECORDS_HEADER.size
        header = self.file.read(chunk.start, format.RECORDS_HEADER.size)
        if room < format.PACKED_HEADER.size or len(header) < format.RECORDS_HEADER.size:
            raise ValueError("no header")
        number, count, since_ns, drained_ns = format.RECORDS_HEADER.unpack(header)
        recording, window = self.so_far, self._window
        if window and window.leaves_out(recording.sources[number].pid):
            return
        is_too_small = chunk.kind == Chunk.RECORDS and count * format.PIECE.itemsize > room
        if number not in recording.sources or not count or is_too_small:
            raise ValueError("impossible header")
        read_bounded(drained_ns, 0, LATEST_NS)
        own = recording.records.setdefault(number, [])
        round = own[-1].round + (since_ns != own[-1].since_ns) if own else 0
        place = self.file, chunk.kind, chunk.start, chunk.size, chunk.checksum
        offset = chunk.start + self._shift
        own.append(StoredRecords(*place, count, since_ns, drained_ns, round, offset))
        if (window and window.start) or recording.cut.records:
            recording.late_sources.add(number)

    def _add_activity(self, chunk: StoredChunk) -> None:
        stored = StoredActivity.from_header(chunk)
        if not (self._window and self._window.leaves_out(stored.pid)):
            self._activity.append(stored)


def _since(cut: Cut, offset: int) -> Cut:
    """Leave out records, or activity, if all that went of it came before the offset."""
    if offset >= cut.until_offset:
        cut = dataclasses.replace(cut, records=0, until_ns=0)
    if offset >= cut.activity_until_offset:
        cut = dataclasses.replace(cut, activities=0, activity_until_ns=0)
    return cut


def _describe_cut(cut: Cut, *, has_activity: bool) -> str:
    records = f"{counted(cut.records, 'record')} from its first {format_time(cut.until_ns)}"
    slices = (
        f"{counted(cut.activities, 'host or stream slice')} from its first "
        f"{format_time(cut.activity_until_ns)}"
    )
    if not cut.activities:
        gone = f"{records}, but of no host or stream slice" if has_activity else records
    else:
        gone = f"{records}, and of {slices}" if cut.records else f"{slices}, but of no record"
    what = "recording" if cut.records else "recording's timeline"
    return f"the {what} reached its size cap, and let go of {gone}. Raise --max-size to keep more"


def _notes(recording: Recording, dropped_activities: int) -> Iterator[str]:
    config, cut = recording.config, recording.cut
    if str(config):
        yield f"only the warps that fit {config} were recorded"
    if cut.records or cut.activities:
        yield _describe_cut(cut, has_activity=len(recording.activity) > 0)
    if dropped_activities:
        yield (
            f"{counted(dropped_activities, 'host or stream slice')} could not be timed, "
            "as happens to work that is unfinished when its process ends"
        )
