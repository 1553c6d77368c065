"""What a run says of the launches that it left out on purpose, and of those that stand for them."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from kerntrace.common.arrays import Array
from kerntrace.recording.fields import LATEST_NS, read_bounded
from kerntrace.ring_layout import MAX_KERNEL_ID, TURN_SMS

SIZES = 64


def size_of(grids: Array) -> Array:
    return size_of_blocks(grids.prod(axis=1, dtype=np.float64))


def size_of_blocks(blocks: Array) -> Array:
    """A launch's size is the bit length of its number of blocks."""
    sizes: Array = np.frexp(blocks)[1]
    return sizes


@dataclass(frozen=True)
class Onset:
    """When sampling began, and why."""

    host_ns: int
    cause: str
    budget_percent: float


class Stratum(NamedTuple):
    """One process's launches of one build, with numbers of blocks within a factor of two."""

    pid: int
    kernel: int
    size: int


class LaunchCount(NamedTuple):
    """Of a stratum, so far. The launches of a capture with no budget are not counted."""

    probed: int
    excluded: int  # by the user's own choice
    passed_over: int  # by sampling


class Pick(NamedTuple):
    """A launch that sampling chose."""

    stratum: Stratum
    host_ns: int  # when it was queued
    passed_over: int  # of its stratum, before it
    stride: int = 1  # one SM in so many was recorded
    is_sifted: int = 0  # 1 if the others ran their probes too


class Stop(NamedTuple):
    """A warp had found its ring crowded, and stopped the recording until the next pick."""

    pid: int
    host_ns: int  # when that was seen


@dataclass(frozen=True)
class LaunchLog:
    """A chunk holds what has been added since the one before."""

    onset: Onset | None = None
    counts: Mapping[Stratum, LaunchCount] = dataclasses.field(default_factory=dict)
    picks: Sequence[Pick] = ()
    rule: str = ""  # the options that exclude launches
    stops: Sequence[Stop] = ()
    thins: bool = False  # so that, since the onset, a launch may have been given only some SMs

    def as_fields(self) -> dict[str, Any]:
        return {
            "onset": self.onset and dataclasses.asdict(self.onset),
            "counts": [(*stratum, *count) for stratum, count in self.counts.items()],
            "picks": [(*each.stratum, *each[1:]) for each in self.picks],
            "rule": self.rule,
            "stops": self.stops,
            "thins": self.thins,
        }

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> LaunchLog:
        onset = None
        if given := fields["onset"]:
            host_ns, percent = read_bounded(given["host_ns"], 0, LATEST_NS), given["budget_percent"]
            onset = Onset(host_ns, str(given["cause"]), float(percent))
        counts = {_stratum(row): LaunchCount(*_counts(row[3:])) for row in fields["counts"]}
        picks = [Pick(_stratum(row), *_counts(row[3:])) for row in fields["picks"]]
        for each in picks:
            read_bounded(each.stride, 1, TURN_SMS + 1)
        stops = [Stop(*_counts(row)) for row in fields.get("stops", ())]
        return cls(onset, counts, picks, str(fields["rule"]), stops, bool(fields.get("thins")))

    @classmethod
    def join(cls, logs: Sequence[LaunchLog]) -> LaunchLog:
        """They are in order of time, or of different processes."""
        onsets = [log.onset for log in logs if log.onset]
        return cls(
            min(onsets, key=lambda each: each.host_ns, default=None),
            {stratum: count for log in logs for stratum, count in log.counts.items()},
            [pick for log in logs for pick in log.picks],
            " or ".join(dict.fromkeys(log.rule for log in logs if log.rule)),
            [stop for log in logs for stop in log.stops],
            any(log.thins for log in logs),
        )

    def since(self, earlier: LaunchLog) -> LaunchLog:
        """What has been added to that, as if the counts had started there."""
        none, counts = LaunchCount(0, 0, 0), {}
        for stratum, count in self.counts.items():
            added = LaunchCount(*map(operator.sub, count, earlier.counts.get(stratum, none)))
            if added != none:
                counts[stratum] = added
        picks = [
            each._replace(
                passed_over=each.passed_over - earlier.counts.get(each.stratum, none).passed_over
            )
            for each in self.picks[len(earlier.picks) :]
        ]
        return replace(self, counts=counts, picks=picks, stops=self.stops[len(earlier.stops) :])

    def moved(self, ns: int, pids: Mapping[int, int], kernel_ids: Sequence[int]) -> LaunchLog:
        """As a merged recording has it. What it has no process or kernel for left no trace."""
        strata = {
            each: Stratum(pids[each.pid], kernel_ids[each.kernel], each.size)
            for each in {*self.counts, *(pick.stratum for pick in self.picks)}
            if each.pid in pids and each.kernel < len(kernel_ids)
        }
        return LaunchLog(
            self.onset and replace(self.onset, host_ns=self.onset.host_ns + ns),
            {strata[each]: count for each, count in self.counts.items() if each in strata},
            [
                each._replace(stratum=strata[each.stratum], host_ns=each.host_ns + ns)
                for each in self.picks
                if each.stratum in strata
            ],
            self.rule,
            [Stop(pids[pid], host_ns + ns) for pid, host_ns in self.stops if pid in pids],
            self.thins,
        )


def _stratum(row: Sequence[Any]) -> Stratum:
    pid, kernel, size = row[:3]
    return Stratum(
        read_bounded(pid, 0, 1 << 31),
        read_bounded(kernel, 1, MAX_KERNEL_ID + 1),
        read_bounded(size, 0, SIZES),
    )


def _counts(values: Sequence[Any]) -> list[int]:
    return [read_bounded(each, 0, LATEST_NS) for each in values]
