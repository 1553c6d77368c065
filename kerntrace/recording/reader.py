"""Reads a recording. It keeps every whole chunk, and trusts no size that the file claims."""

from __future__ import annotations

import dataclasses
import errno
import json
import mmap
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from kerntrace.common.arrays import changes, offsets, order_by
from kerntrace.common.units import counted, format_size, format_time
from kerntrace.config import ProbeConfig
from kerntrace.errors import RecordingError
from kerntrace.recording import format
from kerntrace.recording.contents import STORED_ACTIVITY, STORED_PIECE, Recording
from kerntrace.recording.fields import (
    LATEST_NS,
    read_bounded,
    read_counts,
    read_machine,
    read_module,
    read_source,
)
from kerntrace.recording.format import (
    ActivityKind,
    Anchor,
    Checkpoint,
    Chunk,
    Cut,
    Machine,
    Name,
    Process,
)
from kerntrace.ring_layout import LANES, RECORD_BYTES

# A record's time wraps every 137 s. It is taken to lie within 107 s before its drain, or, since
# the host's and the GPU's clocks drift apart, within 30 s after.
DRIFT_ALLOWANCE_NS = 30 * 10**9
_LONGEST_STALL_NS = 100 * 10**9
# No ring fills faster than 5 ns a record, so a cursor takes at least this long to wrap.
_CURSOR_WRAP_NS = 2 * 10**9

# Of no use to a window that starts later.
_PASSING = Chunk.RECORDS, Chunk.ACTIVITY, Chunk.NOTE, Chunk.CHECKPOINT


@dataclass(frozen=True)
class Window:
    """Part of a recording that is still being written: one process's or all, between offsets."""

    start: int
    end: int | None
    pid: int | None = None

    def leaves_out(self, pid: int) -> bool:
        return self.pid not in (None, pid)


def read_recording(path: str | os.PathLike[str], window: Window | None = None) -> Recording:
    data = _map(Path(path))
    reader = _ChunkReader(data, window)
    for kind, start, end in reader.chunks():
        try:
            reader.read(kind, start, end)
        except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
            reader.damaged_bytes += end - start + format.CHUNK_HEADER.size
    return reader.finish()


def _map(path: Path) -> mmap.mmap:
    try:
        with path.open("rb") as file:
            header = file.read(format.FILE_HEADER.size)
            if len(header) < format.FILE_HEADER.size or not header.startswith(format.MAGIC):
                raise RecordingError(
                    f"{path} is not a kerntrace recording; name the .ktrace file that "
                    "`kerntrace run` wrote"
                )
            _, version = format.FILE_HEADER.unpack(header)
            if version > format.VERSION:
                raise RecordingError(
                    f"{path} has format {version}, and this kerntrace reads up to "
                    f"{format.VERSION}; upgrade kerntrace"
                )
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        if error.errno == errno.ENOMEM:
            raise MemoryError from error
        raise RecordingError(f"cannot read {path}: {error.strerror}") from None


class _ChunkReader:
    def __init__(self, data: mmap.mmap, window: Window | None) -> None:
        self.damaged_bytes = 0
        self._data, self._window = data, window
        words = np.frombuffer(data, "<u8", len(data) // RECORD_BYTES)
        self._recording = Recording(words, np.zeros(0, STORED_PIECE), np.zeros(0, STORED_ACTIVITY))
        self._pieces = [self._recording.pieces]
        self._activity = [self._recording.activity]
        self._dropped_activities = 0
        self._is_complete = window is not None
        self._stall_ns = self._lossy_stall_ns = 0

    def chunks(self) -> Iterator[tuple[bytes, int, int]]:
        data, position, window = self._data, format.FILE_HEADER.size, self._window
        while position < (size := self._size()):
            start = end = position + format.CHUNK_HEADER.size
            if start <= size:
                sync, kind, length, crc = format.CHUNK_HEADER.unpack_from(data, position)
                end += length
                if sync == format.SYNC and end <= size and not (length | start) % RECORD_BYTES:
                    if window and start + self._shift < window.start and kind in _PASSING:
                        position = end
                        continue
                    if format.checksum(kind, memoryview(data)[start:end]) == crc:
                        yield kind, start, end
                        position = end
                        continue
            if window and end > size:
                break  # still being written
            following = data.find(format.SYNC, position + 1, size)
            following = size if following < 0 else following
            self.damaged_bytes += following - position
            position = following
        self._recording.end = position + self._shift

    @property
    def _shift(self) -> int:
        return self._recording.cut.shift

    def _size(self) -> int:
        end = self._window.end if self._window else None
        # If all the window has been let go, what followed is all there is.
        if not end or end < self._recording.cut.until_offset:
            return len(self._data)
        return min(len(self._data), end - self._shift)

    def read(self, kind: bytes, start: int, end: int) -> None:
        recording = self._recording
        if kind == Chunk.RECORDS:
            self._read_records(start, end)
        elif kind == Chunk.END:
            self._is_complete = True
            status = json.loads(self._data[start:end])["exit_status"]
            recording.exit_status = None if status is None else int(status)
        elif kind == Chunk.EXPECTED:
            recording.expected_kernels.update(
                map(str, json.loads(self._data[start:end])["kernels"])
            )
        elif kind == Chunk.RUN:
            fields = json.loads(self._data[start:end])
            recording.command = list(map(str, fields["command"]))
            recording.unix_ns = read_bounded(fields["unix_ns"], 0, 1 << 63)
            recording.config = ProbeConfig.from_fields(fields.get("filter", []))
            recording.machine = (
                read_machine(fields["machine"]) if "machine" in fields else Machine()
            )
        elif kind == Chunk.PROCESS:
            fields = json.loads(self._data[start:end])
            pid, rank = read_bounded(fields["pid"], 0, 1 << 31), fields["rank"]
            rank = recording.process(pid).rank if rank is None else read_bounded(rank, 0, 1 << 31)
            has_lost = (
                bool(fields.get("has_lost_activity")) or recording.process(pid).has_lost_activity
            )
            recording.processes[pid] = Process(pid, str(fields["host"]), rank, has_lost)
        elif kind == Chunk.ACTIVITY:
            self._read_activity(start, end)
        elif kind == Chunk.NAMES:
            for number, text, file, line in json.loads(self._data[start:end])["names"]:
                name = Name(int(number), str(text), str(file), read_bounded(line, 0, 1 << 31))
                recording.names[name.id] = name
        elif kind == Chunk.ANCHOR:
            recording.anchors.append(Anchor(**read_counts(self._data[start:end], -LATEST_NS)))
        elif kind == Chunk.CHECKPOINT:
            fields = json.loads(self._data[start:end])
            seen = int(fields["source"]), read_bounded(fields["host_ns"], 0, LATEST_NS)
            recording.checkpoints[seen[0]] = Checkpoint(
                *seen, str(fields["fault"]), bool(fields.get("may_have_faulted"))
            )
        elif kind == Chunk.CUT:
            recording.cut = Cut(**read_counts(self._data[start:end], 0))
        elif kind == Chunk.NOTE:
            recording.notes.append(str(json.loads(self._data[start:end])["text"]))
        elif kind == Chunk.MODULE:
            recording.modules.append(read_module(json.loads(self._data[start:end])))
        elif kind == Chunk.SOURCE:
            source = read_source(json.loads(self._data[start:end]))
            recording.sources.setdefault(source.id, source)

    def _read_records(self, start: int, end: int) -> None:
        table = start + format.RECORDS_HEADER.size
        if table > end:
            raise ValueError("no header")
        source_id, count, since_ns, drained_ns = format.RECORDS_HEADER.unpack_from(
            self._data, start
        )
        source = self._recording.sources[source_id]
        if self._window and self._window.leaves_out(source.pid):
            return
        first_byte = table + count * format.PIECE.itemsize
        if not count or first_byte > end or not 0 <= drained_ns < LATEST_NS:
            raise ValueError("impossible header")
        written = np.frombuffer(self._data, format.PIECE, count, table)
        position, overwritten = written["position"], written["overwritten"]
        if (
            first_byte + int(written["count"].sum(dtype=np.int64)) * RECORD_BYTES != end
            or written["count"].min() == 0
            or written["ring"].max() >= source.sms * source.slots_per_sm * LANES
            or ((overwritten < 0) | (overwritten > position) | (position >= 1 << 48)).any()
        ):
            raise ValueError("impossible pieces")
        pieces = np.empty(count, STORED_PIECE)
        for name in format.PIECE.names or ():
            pieces[name] = written[name]
        pieces["source"], pieces["drained_ns"] = source_id, drained_ns
        pieces["first_word"] = first_byte // RECORD_BYTES + offsets(pieces["count"])
        self._pieces.append(pieces)
        self._stall_ns = max(self._stall_ns, drained_ns - since_ns)
        if overwritten.any():
            self._lossy_stall_ns = max(self._lossy_stall_ns, drained_ns - since_ns)

    def _read_activity(self, start: int, end: int) -> None:
        count, rest = divmod(end - start - format.ACTIVITY_HEADER.size, format.ACTIVITY.itemsize)
        if count < 0 or rest:
            raise ValueError("impossible size")
        pid, claimed, dropped = format.ACTIVITY_HEADER.unpack_from(self._data, start)
        if self._window and self._window.leaves_out(pid):
            return
        written = np.frombuffer(
            self._data, format.ACTIVITY, count, start + format.ACTIVITY_HEADER.size
        )
        kind, first, last = written["kind"], written["start_ns"], written["end_ns"]
        is_possible = (kind >= min(ActivityKind)) & (kind <= max(ActivityKind))
        is_possible &= (first > -LATEST_NS) & (first <= last) & (last < LATEST_NS)
        is_possible &= written["device"] < 1 << 16
        if claimed != count or pid >= 1 << 31 or dropped < 0:
            raise ValueError("impossible header")
        rows = np.empty(np.count_nonzero(is_possible), STORED_ACTIVITY)
        rows[list(format.ACTIVITY.names or ())], rows["pid"] = written[is_possible], pid
        self._activity.append(rows)
        self._dropped_activities += dropped + count - len(rows)

    def finish(self) -> Recording:
        recording = self._recording
        recording.activity = np.concatenate(self._activity)
        pieces = np.concatenate(self._pieces)
        self._pieces.clear()
        pieces = pieces[order_by(pieces["source"], pieces["ring"])]
        # Go by positions, so that the records of a damaged chunk count as lost too.
        first = changes(pieces["source"], pieces["ring"])
        expected = np.roll(pieces["position"] + pieces["count"], 1)
        is_tail = self._window or recording.cut.records
        expected[first] = (pieces["position"] - pieces["overwritten"])[first] if is_tail else 0
        missing = np.maximum(pieces["position"] - expected, 0)
        pieces["damaged"] = np.maximum(missing - pieces["overwritten"], 0)
        pieces["overwritten"] = missing
        recording.pieces = pieces
        if self._window and self._window.start >= recording.cut.until_offset:
            # What was let go came before the window.
            recording.cut = dataclasses.replace(recording.cut, records=0, activities=0, until_ns=0)
        recording.is_intact = self._is_complete and not self.damaged_bytes
        recording.has_all_activity = recording.is_intact and not (
            recording.cut.activities or self._dropped_activities
        )
        recording.notes += self._caveats()
        return recording

    def _caveats(self) -> Iterator[str]:
        config, cut = self._recording.config, self._recording.cut
        if str(config):
            yield f"only the warps that fit {config} were recorded"
        if cut.records or cut.activities:
            yield (
                "the recording reached its size cap, and let go of "
                f"{counted(cut.records, 'record')} "
                f"and {counted(cut.activities, 'host or stream slice')} from its first "
                f"{format_time(cut.until_ns)}. Raise --max-size to keep more"
            )
        if self._dropped_activities:
            yield (
                f"{counted(self._dropped_activities, 'host or stream slice')} could not be timed, "
                "as happens to work that is unfinished when its process ends"
            )
        if self.damaged_bytes:
            yield (
                f"{format_size(self.damaged_bytes)} of the recording is damaged, and was skipped. "
                "Not all of its records can be counted; if you have another copy, use that"
            )
        if not self._is_complete:
            yield "the recording is cut short: what came after is neither shown nor counted as lost"
        if self._stall_ns > _LONGEST_STALL_NS:
            yield (
                f"the drain was held up for {format_time(self._stall_ns)}: events from that "
                "time may be shown late by multiples of 137 s"
            )
        if self._lossy_stall_ns > _CURSOR_WRAP_NS:
            yield (
                f"the drain was held up for {format_time(self._lossy_stall_ns)}: a ring that lost "
                f"over {counted(1 << 28, 'record')} in that time is undercounted"
            )
