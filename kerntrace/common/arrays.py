"""NumPy idioms that the drain, the decoder and the export share."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt

from kerntrace.common.cores import usable_cores
from kerntrace.common.threads import meanwhile

Array = npt.NDArray[Any]
Item = TypeVar("Item")

BLOCK_ROWS = 1 << 15  # which a processor's cache holds, and which outweigh the Python around them
_MOST_THREADS = 6
_FEW_RUNS = 8  # that are quicker to merge than to sort afresh


def share_out(work: Callable[[Item], object], items: Sequence[Item]) -> None:
    """`for item in items: work(item)`, on several threads, and so in no set order."""
    left = deque(items)

    def work_through() -> None:
        while True:
            try:
                item = left.popleft()
            except IndexError:
                return
            work(item)

    others = min(usable_cores(), _MOST_THREADS, len(items) // 2) - 1
    with contextlib.ExitStack() as stack:
        helpers = [stack.enter_context(meanwhile(work_through)) for _ in range(others)]
        stack.callback(left.clear)  # so that an interruption need not wait for the rest
        work_through()
        for each in helpers:
            each.result()


def in_blocks(work: Callable[[slice], object], count: int) -> None:
    """Share out so many rows. Its passes over a block find that in the cache, and reuse memory."""
    share_out(work, [slice(first, first + BLOCK_ROWS) for first in range(0, count, BLOCK_ROWS)])


def changes(*keys: Array) -> Array:
    """True for the first row, and wherever a key differs from the row before."""
    changed = np.zeros(len(keys[0]), bool)
    changed[:1] = True
    for key in keys:
        changed[1:] |= key[1:] != key[:-1]
    return changed


def run_lengths(starts: Array, total: int) -> Array:
    """The lengths of the runs that begin at `starts`, the last of which ends at `total`."""
    return np.diff(starts, append=total)


def number_runs(is_start: Array) -> Array:
    """Give each row the number of its run. The first row must start one."""
    starts = np.flatnonzero(is_start)
    return np.repeat(np.arange(len(starts)), run_lengths(starts, len(is_start)))


def offsets(lengths: Array) -> Array:
    """Where each span starts when spans are laid end to end."""
    starts: Array = np.cumsum(lengths, dtype=np.int64) - lengths
    return starts


def spans(starts: Array, lengths: Array) -> Array:
    """`[i for start, length in ... for i in range(start, start + length)]`"""
    indices: Array = np.repeat(starts - offsets(lengths), lengths)
    indices += np.arange(len(indices))
    return indices


def join(dtype: np.dtype[Any], tables: Iterable[Array]) -> Array:
    """`np.concatenate` for structured rows, which NumPy would copy field by field."""
    opaque = f"V{dtype.itemsize}"
    rows: Array = np.concatenate([np.zeros(0, opaque), *(each.view(opaque) for each in tables)])
    return rows.view(dtype)


def pick(rows: Array, which: Array) -> Array:
    """`rows[which]` for structured rows, and several times faster."""
    numbers = np.flatnonzero(which) if which.dtype == bool else which
    is_large = numbers.ndim == rows.ndim == 1 and len(numbers) > BLOCK_ROWS
    if is_large and rows.flags.c_contiguous and not rows.dtype.hasobject:
        return _pick_in_blocks(rows, numbers)
    picked: Array = rows.take(numbers)
    return picked


def _pick_in_blocks(rows: Array, numbers: Array) -> Array:
    """Most of the time goes on faulting fresh pages in, which cores can do side by side."""
    rows.take([numbers.min(), numbers.max()])  # raises, as the mode below would not
    opaque = rows.view(f"V{rows.itemsize}")  # so that NumPy lets go of Python's lock
    picked = np.empty(len(numbers), opaque.dtype)
    in_blocks(lambda some: opaque.take(numbers[some], out=picked[some], mode="wrap"), len(numbers))
    return picked.view(rows.dtype)


def columns(rows: Array, *names: str) -> list[Array]:
    """`[rows[name].copy() for name in names]`, in one pass.

    Reading a field of a large table costs as much as reading all of it.
    """
    copies = [np.empty(len(rows), rows.dtype[name]) for name in names]

    def copy(some: slice) -> None:
        for name, column in zip(names, copies, strict=True):
            column[some] = rows[name][some]

    in_blocks(copy, len(rows))
    return copies


def distinct(*arrays: Array) -> Array:
    """The sorted values. `np.unique` is slower, and its first use imports masked arrays."""
    values = np.sort(np.concatenate(arrays, axis=None))
    found: Array = values[changes(values)]
    return found


def number_values(values: Array) -> tuple[Array, Array]:
    """`np.unique(values, return_inverse=True)`, with no argsort, for many rows of few values."""
    found, which = distinct(values), np.empty(len(values), np.int32)

    def look_up(some: slice) -> None:
        which[some] = np.searchsorted(found, values[some])

    in_blocks(look_up, len(values))
    return found, which


def is_among(values: Array, some: Array) -> Array:
    """`np.isin`, which would sort or hash all the values, however few the others are."""
    some = distinct(some)
    if not len(some):
        return np.zeros(len(values), bool)
    found: Array = some.take(np.searchsorted(some, values), mode="clip") == values
    return found


def places_in(kept: Array, rows: Array) -> Array:
    """Where those of some rows that are kept now lie. Both are ascending."""
    places = np.searchsorted(kept, rows)
    found: Array = places[np.append(kept, -1)[places] == rows]
    return found


def order_by(*keys: Array) -> Array:
    """A stable argsort by integer keys, the most significant first.

    Packing the keys and the index into one word lets NumPy use its SIMD sort, which is several
    times faster than `lexsort`.
    """
    count = len(keys[0])
    shift = index_bits = count.bit_length()
    packed = np.arange(count)
    for taken, key in enumerate(keys[::-1] if count else ()):
        low = int(key.min())
        if width := (int(key.max()) - low).bit_length():
            if shift + width > 63 and shift == index_bits:
                return np.lexsort(keys[::-1])
            if shift + width > 63:  # the keys that are left go in a second pass
                order = _unpack_order(packed, shift, index_bits)
                both: Array = order[order_by(*(each[order] for each in keys[:-taken]))]
                return both
            field = np.subtract(key, low, dtype=np.int64)
            field <<= shift
            packed |= field
            shift += width
    return _unpack_order(packed, shift, index_bits)


def _unpack_order(packed: Array, bits: int, index_bits: int) -> Array:
    if descents := np.count_nonzero(packed[1:] < packed[:-1]):
        packed = packed.astype(np.uint32) if bits <= 32 else packed
        packed.sort(kind="stable" if descents < _FEW_RUNS else None)
    order: Array = np.bitwise_and(packed, (1 << index_bits) - 1, dtype=np.int64)
    return order


def alike(*keys: Array) -> Iterator[Array]:
    """The rows of each combination of keys."""
    if len(keys[0]):
        varied = [key for key in keys if (key != key[0]).any()]
        if not varied:
            yield np.arange(len(keys[0]))
            return
        order = order_by(*varied)
        yield from np.split(order, np.flatnonzero(changes(*(key[order] for key in varied)))[1:])


def merge_spans(group: Array, start: Array, end: Array) -> tuple[Array, Array, Array]:
    """Join the spans of a group that touch. Return which each became, and their starts and ends."""
    if len(group) and (group == group[0]).all() and (start[1:] >= start[:-1]).all():
        reach = np.maximum.accumulate(end)  # as for one GPU's work, which needs no sorting
        is_first = np.append(True, start[1:] > reach[:-1])
        return np.cumsum(is_first) - 1, start[is_first], reach[np.roll(is_first, -1)]
    order = order_by(group, start)
    new_group, start = changes(group[order]), start[order]
    reach = running_max(end[order], new_group)
    is_first = new_group | (start > np.roll(reach, 1))
    merged = np.empty(len(order), np.int64)
    merged[order] = number_runs(is_first)
    return merged, start[is_first], reach[np.roll(is_first, -1)]


def running_max(values: Array, is_start: Array) -> Array:
    """`maximum.accumulate` that starts afresh with each run."""
    if not len(values):
        return values
    low, run = int(values.min()), number_runs(is_start)
    span = int(values.max()) - low + 1
    if span * (int(run[-1]) + 1) >= 1 << 62:
        parts = np.split(values, np.flatnonzero(is_start)[1:])
        return np.concatenate([np.maximum.accumulate(part) for part in parts])
    lift = run * span - low
    highest: Array = np.maximum.accumulate(values + lift) - lift
    return highest
