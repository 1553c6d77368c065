"""Tells a pipeline's producer from its consumer, by what a warp does once an mbarrier lets it go.

A consumer reads shared memory before it writes any. A producer writes it, and reads none until its
next mbarrier. Any other wait has no side.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from enum import Enum, auto

from kerntrace.compiler.reach import reach
from kerntrace.recording.sites import PipelineSide


class Access(Enum):
    READS = auto()
    WRITES = auto()
    AWAITS = auto()  # an mbarrier


def side_of(
    wait: Collection[int],
    successors: Callable[[int], Iterable[int]],
    access_at: Callable[[int], Access | None],
) -> PipelineSide | None:
    """Instructions go by their indices, and `wait` has the wait's own."""

    def met_until(*last: Access) -> set[Access | None]:
        passed = reach(wait, successors, lambda at: access_at(at) not in last).union(wait)
        met = {each for at in passed for each in successors(at)}.difference(wait)
        return set(map(access_at, met)) - {None, Access.AWAITS}

    if met_until(*Access) == {Access.READS}:
        return PipelineSide.CONSUMER
    return (
        PipelineSide.PRODUCER if met_until(Access.AWAITS, Access.READS) == {Access.WRITES} else None
    )
