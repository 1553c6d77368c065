"""The decoder, which is C. native/state.h describes it."""

from __future__ import annotations

import copy
import ctypes
import weakref
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kerntrace.common import native
from kerntrace.common.arrays import Array, join
from kerntrace.common.buffers import Buffers
from kerntrace.decode import rows
from kerntrace.decode.catalog import Catalog
from kerntrace.decode.segments import Segment
from kerntrace.recording.contents import Recording
from kerntrace.recording.format import SourceInfo
from kerntrace.recording.stored import StoredRecords
from kerntrace.ring_layout import LANES, TICK_SHIFT

ALL = 1 << 40  # more than any count
_RESULTS = (
    rows.WARP,
    rows.MARKER,
    rows.LOSS,
    rows.PART,
    rows.CELL,
    rows.WARP,
    rows.MARKER,
    rows.OVERFLOW,
    np.dtype(np.int64),
)


_Memory = ctypes.c_char * (1 << 40)


def time_error_ns(source: SourceInfo) -> int:
    return max(source.timer_step_ns, 1 << TICK_SHIFT)


@dataclass(frozen=True)
class Wishes:
    """What to give. native/rows.h explains these, as fields of a request."""

    tallies: bool = False
    by_launch: bool = False
    precision: int = 63
    gives_markers: bool = False
    most_warps: int = ALL
    most_held: int = 0
    is_polite: bool = False
    grids: Array | None = None


@dataclass(frozen=True)
class Batch:
    """What some SMs gave. Markers are in order of their warps' rows, and then the outer first."""

    warps: Array
    markers: Array
    losses: Array
    parts: Array
    cells: Array
    remains: Array
    latest: Array
    overflows: Array
    unusual: Array
    events: int
    kept: int
    disordered_slots: int
    newest_ns: int


NO_BATCH = Batch(*(np.zeros(0, kind) for kind in _RESULTS), *[0] * 4)  # type: ignore[arg-type]


@dataclass(frozen=True)
class LoadedChunk:
    """A chunk that is safe to give to C."""

    pieces: Array
    records: Array
    sm_starts: Array


def load(
    chunk: StoredRecords, source: SourceInfo, last_sm: int, buffers: Buffers
) -> LoadedChunk | None:
    """Later SMs must not be decoded from it.

    Give nothing for a damaged chunk. Its file counts those, and the drain's stalls.
    """
    if (found := chunk.load(buffers, (last_sm + 1) * source.slots_per_sm * LANES)) is None:
        return None
    (pieces, records), starts = found, np.empty((source.sms + 1, 2), np.uint32)
    sizes = len(pieces), len(records), source.sms, source.slots_per_sm
    has_lost = native.call("kt_check_chunk", pieces, *sizes, starts, returns=ctypes.c_int)
    if has_lost < 0:
        chunk.count_as_damaged()
        return None
    file, stall_ns = chunk.file, chunk.drained_ns - chunk.since_ns
    file.stall_ns = max(file.stall_ns, stall_ns)
    if has_lost:
        file.lossy_stall_ns = max(file.lossy_stall_ns, stall_ns)
    return LoadedChunk(pieces, records, starts)


class _Owned:
    """Memory that C has allocated."""

    def __init__(self, kind: str, *arguments: Array) -> None:
        self.address: int = native.call(f"kt_new_{kind}", *arguments, returns=ctypes.c_void_p)
        if not self.address:
            raise MemoryError
        # At exit, a daemon thread may still be using it.
        weakref.finalize(self, native.call, f"kt_free_{kind}", self.address).atexit = False


SpareWork = deque[_Owned]  # scratch memory that no thread is using


class Decoder:
    """The state of one source's slots. Threads may decode different SMs at once."""

    def __init__(
        self, recording: Recording, source: int, catalog: Catalog, *, resumes: bool = False
    ) -> None:
        """It `resumes` if it is not to be fed the recording's first segments."""
        self.source = info = recording.sources[source]
        self.catalog, self._kernel_ids = catalog, recording.kernel_ids.get(source)
        self._settings = _row(
            rows.SOURCE,
            **{
                name: getattr(info, name)
                for name in ("timer_origin_ns", "id", "sms", "slots_per_sm", "clock_khz")
            },
            step_ns=time_error_ns(info),
            lacks_start=resumes or source in recording.late_sources,
            resumes=resumes,
        )
        self._state = _Owned("decoder", self._settings)

    def copy(self) -> Decoder:
        twin, work = copy.copy(self), _Owned("work")
        twin._state = _Owned("decoder", self._settings)
        _check_memory("kt_copy_decoder", twin._state.address, self._state.address, work.address)
        return twin

    def request(
        self,
        segment: Segment,
        loaded: Mapping[StoredRecords, LoadedChunk | None],
        wishes: Wishes,
        ordinals: Array | None,
    ) -> tuple[Array, object]:
        """Return a request, and the memory that it points to."""
        mains, sides = set(segment.mains), set(segment.sides)
        feeds = np.array(
            [
                (
                    *map(native.address_of, (found.pieces, found.records, found.sm_starts)),
                    *(chunk.drained_ns, chunk.round, chunk in mains, chunk in sides),
                )
                for chunk in sorted(mains | sides, key=lambda each: (each.round, each.start))
                if (found := loaded.get(chunk))
            ],
            rows.FEED,
        )
        sites, kernels = self.catalog.site_table, self.catalog.kernel_table
        if self._kernel_ids is not None:
            kernels = kernels.take(self._kernel_ids)
        request = _row(
            rows.REQUEST,
            sites=native.address_of(sites),
            kernels=native.address_of(kernels),
            feeds=native.address_of(feeds),
            ordinals=0 if ordinals is None else native.address_of(ordinals),
            kernel_count=len(kernels),
            feed_count=len(feeds),
            ripe_round=segment.ripe_round,
            segment=segment.number,
            is_last=segment.is_last,
            grid_count=0 if wishes.grids is None else len(wishes.grids),
            **vars(wishes)
            | {"grids": 0 if wishes.grids is None else native.address_of(wishes.grids)},
        )
        return request, (sites, kernels, feeds, ordinals, loaded, wishes)

    def decode(self, requests: Sequence[Array], sms: Array, spare: SpareWork) -> Batch:
        """Feed segments to some SMs. What the requests point to must be kept meanwhile."""
        try:
            work = spare.pop()
        except IndexError:
            work = _Owned("work")
        sms = sms.astype(np.int32)
        native.call("kt_clear_results", work.address)
        for request in requests:
            _check_memory("kt_decode", self._state.address, work.address, request, sms, len(sms))
        lists = _view(work.address, 3 * len(_RESULTS), np.dtype(np.uint64)).reshape(-1, 3).tolist()
        views = [
            _view(at, count, kind) for (at, count, _), kind in zip(lists, _RESULTS, strict=True)
        ]
        counts = _view(
            native.call("kt_counts", work.address, returns=ctypes.c_void_p), 1, rows.COUNTS
        )
        # The markers are too many to copy, so their memory is not used again until they are gone.
        warps, markers, *rest = views
        fields: list[Any] = [
            join(rows.WARP, [warps]),
            markers,
            *(join(each.dtype, [each]) if len(each) else each for each in rest),
            *counts.item(),
        ]
        weakref.finalize(markers, spare.append, work).atexit = False
        return Batch(*fields)


def _check_memory(name: str, *arguments: Array | int) -> None:
    if not native.call(name, *arguments, returns=ctypes.c_bool):
        raise MemoryError


def _row(dtype: np.dtype[Any], **fields: int) -> Array:
    return np.array([tuple(fields[name] for name in dtype.names or ())], dtype)


def _view(address: int, count: int, dtype: np.dtype[Any]) -> Array:
    if not count:
        return np.zeros(0, dtype)
    return np.frombuffer(memoryview(_Memory.from_address(address)), dtype, count)
