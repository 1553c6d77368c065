"""The one loop that drives the decoder: it loads chunks, and shares out the SMs among threads."""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent import futures  # whose pool cannot be imported once the main thread has ended
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from kerntrace.common.arrays import Array, changes, offsets
from kerntrace.common.buffers import Buffers
from kerntrace.common.cores import usable_cores
from kerntrace.decode.decoder import Batch, Decoder, LoadedChunk, SpareWork, Wishes, load
from kerntrace.decode.segments import Segment
from kerntrace.recording.stored import StoredRecords
from kerntrace.ring_layout import LANES

BATCH_WORDS = 1 << 19
_FEWEST_SHARED_WORDS = 1 << 16  # less than this is not worth a second thread
_MOST_THREADS = 16
# Where most records are passed over, the time goes on the Python around each batch, and on handing
# its lock from thread to thread. So batches are larger, and threads fewer.
_SPARSE_BATCHES, _MOST_SPARSE_THREADS = 4, 4
Result = TypeVar("Result")
_Submit = Callable[..., Future[Any]]


@dataclass(frozen=True)
class Stride:
    """Segments that are in memory together. An SM goes through them all before it gives a batch."""

    decoder: Decoder
    segments: Sequence[Segment]
    wishes: Wishes
    sms: Array
    ordinals: Sequence[Array | None]  # for each segment
    is_sparse: bool = False  # few of its records are wanted

    @functools.cached_property
    def chunks(self) -> list[StoredRecords]:
        """Those that may have something for its SMs."""
        mains = dict.fromkeys(chunk for each in self.segments for chunk in each.mains)
        sides = (chunk for each in self.segments for chunk in each.sides if chunk not in mains)
        chunks = [*mains, *(chunk for chunk in sides if chunk.has_side_rings)]
        if len(self.sms) == self.decoder.source.sms:
            return chunks
        return [each for each in chunks if np.diff(self.sms.searchsorted(self._span(each)))]

    @functools.cached_property
    def groups(self) -> list[Array]:
        """Its SMs, in runs with about equal work. Each gives a batch."""
        words = np.zeros(self.decoder.source.sms)
        for chunk in self.chunks:
            first, end = self._span(chunk)
            words[first:end] += chunk.words / max(end - first, 1)
        words = words[self.sms].astype(np.int64)
        # A batch with markers takes more Python to consume.
        fewest = _FEWEST_SHARED_WORDS * (4 if self.wishes.gives_markers else 1)
        most = BATCH_WORDS * (_SPARSE_BATCHES if self.is_sparse else 1)
        share = min(most, max(int(words.sum()) // self.threads + 1, fewest))
        return np.split(self.sms, np.flatnonzero(changes(offsets(words) // share))[1:])

    @property
    def threads(self) -> int:
        return min(usable_cores(), _MOST_SPARSE_THREADS if self.is_sparse else _MOST_THREADS)

    def _span(self, chunk: StoredRecords) -> tuple[int, int]:
        first, last = (ring // LANES // self.decoder.source.slots_per_sm for ring in chunk.rings)
        return first, last + 1


def feed(
    strides: Iterable[Stride],
    consume: Callable[[Stride, Batch], Result],
    threads: int | None = None,
) -> Iterator[tuple[Stride, Result, bool]]:
    """Give what `consume` makes of each batch, in order, and whether that ends its stride.

    It runs in the decoding threads. They keep only a little ahead, which bounds the memory.
    """
    rest = iter(strides)
    firsts = list(itertools.islice(rest, 2))
    strides = itertools.chain(firsts, rest)
    threads = threads or max((each.threads for each in firsts), default=1)
    is_little = len(firsts) < 2 and all(len(each.groups) < 2 for each in firsts)
    if is_little or not threading.main_thread().is_alive():  # at exit, Python starts no threads
        threads = 1
    with _submitter(threads) as submit:
        running: deque[tuple[Stride, Future[Result], bool]] = deque()
        for task in _start(strides, consume, submit):
            running.append(task)
            if len(running) > 3 * (threads - 1):
                stride, future, is_last = running.popleft()
                yield stride, future.result(), is_last
        yield from ((stride, future.result(), is_last) for stride, future, is_last in running)


def _start(
    strides: Iterable[Stride], consume: Callable[[Stride, Batch], Result], submit: _Submit
) -> Iterator[tuple[Stride, Future[Result], bool]]:
    """Tasks start in order, so one can wait for an earlier one."""

    def start_loading(stride: Stride) -> dict[StoredRecords, Future[LoadedChunk | None]]:
        source, last_sm = stride.decoder.source, int(stride.sms[-1])
        return {chunk: submit(load, chunk, source, last_sm, buffers) for chunk in stride.chunks}

    def prepare(
        stride: Stride, loads: dict[StoredRecords, Future[LoadedChunk | None]]
    ) -> list[Any]:
        loaded = {chunk: future.result() for chunk, future in loads.items()}
        return [
            stride.decoder.request(segment, loaded, stride.wishes, ordinals)
            for segment, ordinals in zip(stride.segments, stride.ordinals, strict=True)
        ]

    def decode(
        stride: Stride, sms: Array, ready: Future[list[Any]], after: Iterable[Future[Result]]
    ) -> Result:
        for earlier in after:
            earlier.result()
        return consume(
            stride, stride.decoder.decode([each for each, _ in ready.result()], sms, spare)
        )

    before: list[tuple[Array, Future[Result]]] = []
    loads: dict[StoredRecords, Future[LoadedChunk | None]] = {}
    buffers, spare = Buffers(), SpareWork()
    for stride, following in itertools.pairwise(itertools.chain(strides, [None])):
        assert stride
        loads = loads or start_loading(stride)
        ready, groups, started = submit(prepare, stride, loads), stride.groups, []
        for index, sms in enumerate(groups):
            if index == len(groups) // 2:
                loads = start_loading(following) if following else {}
            after = [each for own, each in before if own[0] <= sms[-1] and sms[0] <= own[-1]]
            started.append((sms, submit(decode, stride, sms, ready, after)))
            yield stride, started[-1][1], index == len(groups) - 1
        before = started


@contextlib.contextmanager
def _submitter(threads: int) -> Iterator[_Submit]:
    def submit(work: Callable[..., Any], *arguments: Any) -> Future[Any]:
        if pool is None:
            future: Future[Any] = Future()
            future.set_result(work(*arguments))
            return future
        try:
            return pool.submit(work, *arguments)
        except RuntimeError as error:  # no room for a thread's stack
            raise MemoryError from error

    pool = futures.ThreadPoolExecutor(threads, "kerntrace-decode") if threads > 1 else None
    try:
        yield submit
    finally:
        if pool:
            pool.shutdown(cancel_futures=True)
