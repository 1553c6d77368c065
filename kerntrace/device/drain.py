"""Copies new records from the rings to the recording, while kernels run."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from kerntrace import ring_layout
from kerntrace.common import native
from kerntrace.common.arrays import Array
from kerntrace.common.buffers import Buffers
from kerntrace.device.copy_plan import CopyPlan, plan_copies
from kerntrace.device.gathering import Gathering
from kerntrace.device.rings import Rings
from kerntrace.device.sieve import Sieve, Sifted
from kerntrace.recording.format import PIECE, Anchor, Checkpoint, SourceInfo, remove_lap_tags
from kerntrace.recording.mbarriers import MbarrierReading
from kerntrace.ring_layout import CONTROL_BYTES, LANES, MAX_RUN_RECORDS, RECORD_BYTES, ROW_BYTES

# Small pieces cost more to describe than to store, so records wait until a ring is this full,
_URGENT_SHARE = 8
# or until this long has passed.
_FLUSH_NS = 50_000_000
# Once a ring has been this full, other work gives way for a while.
_PRESSING_SHARE, _PRESSED_NS = 4, 200_000_000
_CROWDED_SHARE = 0.75  # of a ring, at which the run is on course to lose records
RESCUE_NS = 10 * 10**9  # well before a record's time can wrap
_IDENTITY_WORDS = ring_layout.IDENTITY_BYTES // 4
_SECTOR_BYTES = 32


class Writer(Protocol):
    """What draining needs of `RecordingWriter`."""

    origin_ns: int

    def now(self) -> int: ...
    def new_source_id(self) -> int: ...
    def add_source(self, source: SourceInfo) -> None: ...
    def add_anchor(self, anchor: Anchor) -> None: ...
    def add_checkpoint(self, checkpoint: Checkpoint) -> None: ...
    def add_note(self, text: str) -> None: ...
    def add_records(self, source: int, since_ns: int, pieces: Array, records: Array) -> None: ...
    def flush(self) -> int: ...


class Pulse(NamedTuple):
    """What has been going on in some rings."""

    moved_ns: int = 0  # when records were last seen to arrive
    moving_ns: int = 0  # for how long they have, at most
    overflows: int = 0  # looks that found a ring overwritten, or the recording stopped
    is_clear: bool = True  # no ring holds much
    records: int = 0  # that have been drained and kept
    room: int = 1 << 26  # for records, in the main rings; the usual, where others drain them


class Drain:
    """Use it from one thread at a time, with its device's context current.

    Rings are numbered `slot * 32 + lane`, and positions count records.
    """

    def __init__(
        self,
        rings: Rings,
        writer: Writer,
        source: SourceInfo,
        rescue_ns: int = RESCUE_NS,
        on_crowding: Callable[[bool], None] = lambda _: None,
        sifted: Callable[[], Sifted] = Sifted,
    ) -> None:
        """`on_crowding` is told whether a warp has stopped the recording."""
        self._rescue_ns, self._on_crowding = rescue_ns, on_crowding
        self._rings, self._writer, self.source_id = rings, writer, source.id
        geometry = rings.geometry
        self._sieve, self._sifted = Sieve(geometry), sifted
        self._head = rings.table_copy.bytes[: CONTROL_BYTES + geometry.slots * ROW_BYTES]
        self._table = self._head[CONTROL_BYTES:].view(np.uint32).reshape(geometry.slots, -1)
        self._turn = self._head[ring_layout.TURN_AT :].view(np.uint32)[:1]
        self._marks = rings.marks.bytes.view(np.uint32)[: geometry.slots]
        self._has_marks = False
        # One half is copied into while the other is gathered from.
        self._halves, self._half = np.split(rings.staging.bytes.view(np.uint64), 2), 0
        self._undelivered: tuple[int, Array, Gathering] | None = None
        self._buffers = Buffers(self._staging.nbytes)
        self._seen = np.zeros((geometry.slots, LANES), np.uint32)  # the cursors, as last read
        self._published = np.zeros(self._seen.size, np.int64)
        self._drained = np.zeros(self._seen.size, np.int64)
        self._overwritten = np.zeros(self._seen.size, np.int64)  # since the ring's last piece
        self._is_waiting = np.zeros(self._seen.size, bool)
        self._is_urgent, self.pressed_until_ns = False, 0
        self._holding = np.zeros(0, np.int64)  # each ring with unpublished records, and where
        self._last_flush = self._last_movement = self._last_rescue = writer.now()
        self._last_look, self._moving_ns, self._overflows = self._last_flush, 0, 0
        self._is_draining, self._records = False, 0
        self._room = geometry.slots * geometry.main_bytes // RECORD_BYTES

    @property
    def pulse(self) -> Pulse:
        """Any thread may ask for this."""
        is_clear = not (self._is_urgent or self._is_draining or self._undelivered)
        counts = self._last_movement, self._moving_ns, self._overflows
        return Pulse(*counts, is_clear, self._records, self._room)

    @property
    def _staging(self) -> Array:
        return self._halves[self._half]

    @property
    def _staging_address(self) -> int:
        return self._rings.staging.address + self._half * self._staging.nbytes

    def poll(self) -> bool:
        """Look at the cursors, and drain if it is time. Return whether to look again at once."""
        now = self._writer.now()
        if now - self._last_rescue > self._rescue_ns:
            self.rescue_stuck_warps()
        is_due = now - self._last_flush > _FLUSH_NS
        if is_due or now - self._last_movement < _FLUSH_NS or self._main_rings_moved():
            self._look()
        else:
            self._last_look = now
        was_urgent = self._is_urgent
        if is_due or was_urgent:
            self._drain_waiting()
        if not was_urgent:
            self._deliver()
        return was_urgent

    def set_marks(self, *, on: bool) -> None:
        """With marks, warps that take turns stop the recording before they would overflow."""
        if on != self._has_marks:
            self._has_marks = on
            self._move_marks(0, len(self._marks))
            self._rings.copier.wait()

    def set_turn(self, turn: int) -> None:
        address = self._rings.control_address + ring_layout.TURN_AT
        self._rings.copier.write(address, turn.to_bytes(4, "little"))

    def _move_marks(self, first: int, end: int) -> None:
        rings = self._rings
        marks = self._drained[::LANES][first:end] * RECORD_BYTES + rings.geometry.main_bytes // 2
        self._marks[first:end] = marks + 1 if self._has_marks else 0
        address = rings.table_address + first * ROW_BYTES + ring_layout.MARK_AT
        rings.copier.write_words(address, rings.marks.address + 4 * first, end - first, ROW_BYTES)

    def flush(self) -> None:
        """Drain all that has been published."""
        self._look()
        self._drain_waiting()
        self._deliver()

    def finish(self) -> None:
        """Drain everything, even what has not been published."""
        self._look()
        self._take_unpublished(self._holding_unpublished())
        self._drain_waiting()
        self._deliver()

    def rescue_stuck_warps(self) -> None:
        """Take what has lain unpublished since the last time."""
        self._look()
        rings = self._holding_unpublished()
        holding = rings + self._published[rings] * self._seen.size
        self._take_unpublished(rings[np.isin(holding, self._holding)])
        self._holding, self._last_rescue = holding, self._writer.now()

    def read_mbarriers(self) -> tuple[MbarrierReading, ...]:
        """What spinning warps have left just after their drained records."""
        self._deliver()
        slots = np.flatnonzero(self._table[:, _IDENTITY_WORDS - 1])
        start = self._drained[slots * LANES]
        low, high = (self._peek(slots * LANES, start + each) for each in range(2))
        fields, words = remove_lap_tags(low, start), low & 0xFFFFFFFF | high << 32
        is_reading = (fields >= ring_layout.READING) & (fields < ring_layout.READING_END)
        is_reading &= fields == remove_lap_tags(high, start + 1)
        found = (each[is_reading].tolist() for each in (slots, fields, words))
        return tuple(map(MbarrierReading.from_ring, *found))

    def _holding_unpublished(self) -> Array:
        """A warp that stops in the middle of a run, as at a fault, has records beyond its cursor.

        Their lap tags tell them from what the ring held before.
        """
        is_used = self._published > 0
        is_used[::LANES] = self._table[:, _IDENTITY_WORDS - 1] != 0
        return self._with_another_record(np.flatnonzero(is_used | self._side_rings_written()))

    def _take_unpublished(self, rings: Array) -> None:
        for _ in range(MAX_RUN_RECORDS):
            self._published[rings] += 1
            self._seen.flat[rings] += RECORD_BYTES
            self._is_waiting[rings] = True
            rings = self._with_another_record(np.sort(rings))

    def _side_rings_written(self) -> Array:
        rings, count = self._rings, self._seen.size
        addresses = self._staging_address, rings.main_address + rings.geometry.side_offset
        rings.copier.read_rows(*addresses, RECORD_BYTES, count, rings.geometry.side_bytes)
        rings.copier.wait()
        return self._staging[:count].astype(bool)

    def _with_another_record(self, rings: Array) -> Array:
        found = [rings[:0]]
        for group in _by_size(rings):
            start = self._published[group]
            fields = remove_lap_tags(self._peek(group, start), start)
            found.append(group[fields >> ring_layout.LAP_SHIFT == 0])
        return np.concatenate(found)

    def _peek(self, rings: Array, positions: Array) -> Array:
        """One record from each of some rings of one size."""
        found = [self._staging[:0]]
        while len(rings):
            at = self._fetch(rings, positions, np.ones(len(rings), np.int64)).part_at[::2]
            self._rings.copier.wait()
            found.append(self._staging[at])
            rings, positions = rings[len(at) :], positions[len(at) :]
        return np.concatenate(found)

    def _main_rings_moved(self) -> bool:
        """A cheap look for an idle GPU: a warp always starts by writing to its main ring."""
        rings, slots = self._rings, len(self._table)
        addresses = self._staging_address, rings.table_address
        rings.copier.read_rows(*addresses, _SECTOR_BYTES, slots, ROW_BYTES)
        rings.copier.wait()
        sectors = (
            self._staging[: slots * _SECTOR_BYTES // RECORD_BYTES]
            .view(np.uint32)
            .reshape(slots, -1)
        )
        return bool((sectors[:, _IDENTITY_WORDS] != self._seen[:, 0]).any())

    def _look(self) -> None:
        rings = self._rings
        rings.copier.read(rings.table_copy.address, rings.control_address, self._head.nbytes)
        rings.copier.wait()
        if self._turn[0] == ring_layout.STOPPED:
            self.set_turn(ring_layout.NO_SMS)  # so that the next stop can be told from this one
            self._overflows += 1
            self._on_crowding(True)
        state = self._seen, self._published, self._drained, self._is_waiting
        sizes = rings.geometry.main_bytes, rings.geometry.side_bytes
        fullest = native.call(
            "kt_see_cursors", self._table, len(self._table), *state, *sizes, returns=ctypes.c_double
        )
        before, self._last_look = self._last_look, self._writer.now()
        if fullest < 0:
            return
        self._is_urgent |= fullest * _URGENT_SHARE >= 1
        self._last_movement = self._last_look
        self._moving_ns += self._last_look - before
        self._overflows += fullest > 1
        if fullest >= _CROWDED_SHARE:
            self._on_crowding(False)
        if fullest * _PRESSING_SHARE >= 1:
            self.pressed_until_ns = self._last_movement + _PRESSED_NS

    def _drain_waiting(self) -> None:
        since, self._last_flush = self._last_flush, self._writer.now()
        self._is_draining, self._is_urgent = True, False
        for group in _by_size(np.flatnonzero(self._is_waiting)):
            while len(group):
                group = group[self._drain_some(group, since) :]
        self._is_draining = False

    def _drain_some(self, rings: Array, since_ns: int) -> int:
        """Drain as many of these rings as fit the staging buffer, and return how many."""
        capacity = int(self._capacity(rings[0]))
        end = self._published[rings]
        start = np.maximum(self._drained[rings], end - capacity)
        plan = self._fetch(rings, start, end - start)
        count = len(plan.part_at) // 2
        rings, start, end = rings[:count], start[:count], end[:count]
        identities = self._table[rings // LANES, :_IDENTITY_WORDS]
        self._is_waiting[rings] = False
        # The stream is in order, so these cursors show how far the writers got during the copy.
        self._look()
        spoiled = np.clip(self._published[rings] - capacity - start, 0, end - start)
        self._overwritten[rings] += start + spoiled - self._drained[rings]
        self._drained[rings] = end
        if self._has_marks and not rings[0] % LANES:
            self._move_marks(int(rings[0]) // LANES, int(rings[-1]) // LANES + 1)

        self._deliver()
        pieces = np.empty(count, PIECE)
        pieces["ring"], pieces["identity"] = rings, identities
        pieces["position"], pieces["count"] = start + spoiled, end - start - spoiled
        pieces["overwritten"] = self._overwritten[rings]
        if len(pieces := pieces[pieces["count"] > 0]):
            self._overwritten[pieces["ring"]] = 0
            before_wrap = np.minimum(spoiled, plan.part_length[::2])
            skip = np.column_stack([before_wrap, spoiled - before_wrap]).ravel()
            used = np.flatnonzero(plan.part_length > skip)
            parts = (plan.part_at + skip)[used], (plan.part_length - skip)[used]
            gathering = Gathering(self._staging, *parts, self._buffers)
            self._undelivered, self._half = (since_ns, pieces, gathering), 1 - self._half
        return count

    def _deliver(self) -> None:
        if self._undelivered:
            (since_ns, pieces, gathering), self._undelivered = self._undelivered, None
            pieces, records = self._sieve.sift(pieces, gathering.records(), self._sifted())
            self._records += len(records)
            if len(pieces):
                self._writer.add_records(self.source_id, since_ns, pieces, records)

    def _fetch(self, rings: Array, start: Array, length: Array) -> CopyPlan:
        """Start copying spans of rings of one size into the staging buffer."""
        capacity, base = int(self._capacity(rings[0])), self._rings.main_address
        if rings[0] % LANES:
            rows, base = rings, base + self._rings.geometry.side_offset
        else:
            rows = rings // LANES
        plan = plan_copies(rows, start, length, capacity, len(self._staging))
        boxes = np.column_stack(
            [
                self._staging_address + plan.box_at * RECORD_BYTES,
                base + (plan.row * capacity + plan.column) * RECORD_BYTES,
                plan.width * RECORD_BYTES,
                plan.height,
            ]
        )
        for host, device, width, height in boxes.tolist():
            self._rings.copier.read_rows(host, device, width, height, capacity * RECORD_BYTES)
        return plan

    def _capacity(self, rings: Array) -> Array:
        geometry = self._rings.geometry
        return np.where(rings % LANES, geometry.side_bytes, geometry.main_bytes) // RECORD_BYTES


def _by_size(rings: Array) -> tuple[Array, Array]:
    """Side rings come first, so that the START of a side record's warp is in the same pass."""
    is_main = rings % LANES == 0
    return rings[~is_main], rings[is_main]
