"""Decodes a recording in batches of whole slots, which depend on nothing outside themselves."""

from __future__ import annotations

import itertools
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol, TypeVar

import numpy as np

from kerntrace.common.arrays import Array, changes, offsets
from kerntrace.decode.catalog import Catalog
from kerntrace.decode.pairing import pair_ranges
from kerntrace.decode.parts import Part
from kerntrace.decode.timeline import Timeline, read_timeline
from kerntrace.recording.contents import Recording
from kerntrace.ring_layout import LANES

BATCH_RECORDS = 1 << 18
_MAX_THREADS = 4  # with more, they only wait for the GIL
Item = TypeVar("Item")
Result = TypeVar("Result")


class Progress(Protocol):
    def __call__(self, items: Iterable[Item], count: int, doing: str, /) -> Iterable[Item]: ...


def quietly(items: Iterable[Item], count: int, doing: str, /) -> Iterable[Item]:
    return items


def split_into_batches(pieces: Array) -> list[Array]:
    slot_starts = np.flatnonzero(changes(pieces["source"], pieces["ring"] // LANES))
    bucket = offsets(pieces["count"])[slot_starts] // BATCH_RECORDS
    return np.split(pieces, slot_starts[changes(pieces["source"][slot_starts], bucket)])[1:]


def read_batch(recording: Recording, catalog: Catalog, pieces: Array) -> Timeline:
    source = recording.sources[int(pieces["source"][0])]
    return read_timeline(
        recording.words, pieces, source, catalog, recording.kernel_ids.get(source.id)
    )


def decode_batch(recording: Recording, catalog: Catalog, pieces: Array) -> Part:
    timeline = read_batch(recording, catalog, pieces)
    return Part.of(timeline, pair_ranges(timeline, catalog), pieces, catalog)


def in_parallel(work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """`map`, a few at a time, so that only a few batches are in memory at once."""
    # glibc keeps freed blocks up to the size of the largest it has seen. Without this one, it hands
    # each batch's arrays back to the system, and the next batch faults them in again.
    np.empty(30 << 20, np.uint8)
    items = iter(items)
    first = list(itertools.islice(items, 2))
    if len(first) < 2:
        yield from map(work, first)
        return
    threads = min(os.cpu_count() or 1, _MAX_THREADS)
    with ThreadPoolExecutor(threads, "kerntrace-decode") as pool:
        running: deque[Future[Result]] = deque()
        for item in itertools.chain(first, items):
            try:
                running.append(pool.submit(work, item))
            except RuntimeError as error:  # no room for a thread's stack
                raise MemoryError from error
            if len(running) > threads:
                yield running.popleft().result()
        yield from (future.result() for future in running)
