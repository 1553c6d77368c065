"""What changed between two recordings, and whether that is more than noise."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kerntrace.analysis.coverage import Coverage
from kerntrace.common.arrays import Array
from kerntrace.common.units import with_role
from kerntrace.decode.tables import Tables
from kerntrace.errors import KerntraceError

# Student's t for 95%, by degrees of freedom. Each holds up to the next.
_STUDENT = {1: 12.71, 2: 4.30, 3: 3.18, 4: 2.78, 5: 2.57, 7: 2.36, 10: 2.23, 20: 2.09, 60: 2.0}
_LEAST_JUDGED_SHARE = 0.01  # of warp time
LEAST_TO_SPARE_ONE = 3  # launches
LAUNCH, RANGE, WAIT = "launch", "range", "wait"


class Key(NamedTuple):
    kernel: str
    kind: str
    name: str


@dataclass(frozen=True)
class Sample:
    means: Array  # one for each launch or, with only one launch, for each SM
    is_per_launch: bool
    share: float
    is_partial: bool = False  # records are missing, so that it may be too low

    @property
    def mean(self) -> float:
        return float(self.means.mean())


@dataclass(frozen=True)
class Change:
    key: Key
    before: Sample | None
    after: Sample | None
    may_be_lost: bool = False  # on the side that has none

    @property
    def percent(self) -> float | None:
        if not self.before or not self.after or not self.before.mean:
            return None
        return 100 * (self.after.mean / self.before.mean - 1)

    @property
    def noise(self) -> float | None:
        """Half the width of Welch's 95% interval, in percent, by the fewer degrees of freedom."""
        if not self.before or not self.after or self.percent is None:
            return None
        sides = self.before.means, self.after.means
        if (freedom := min(map(len, sides)) - 1) < 1:
            return None
        spread = math.sqrt(sum(float(each.var(ddof=1)) / len(each) for each in sides))
        return (
            100 * _STUDENT[max(at for at in _STUDENT if at <= freedom)] * spread / self.before.mean
        )

    @property
    def verdict(self) -> str:
        if not self.before or not self.after:
            if self.may_be_lost:
                return "may be lost"
            return "gone" if self.before else "new"
        if self.before.is_partial or self.after.is_partial:
            return "partial"
        if self.percent is None or self.noise is None:
            return "noise unknown"
        if abs(self.percent) <= self.noise:
            return "within noise"
        return "slower" if self.percent > 0 else "faster"

    @property
    def matters(self) -> bool:
        """Waits and minor ranges only follow the rest."""
        share = max(each.share if each else 0 for each in (self.before, self.after))
        return self.key.kind != WAIT and share >= _LEAST_JUDGED_SHARE

    def doubt(self, percent: float) -> str:
        """Why nobody can say whether it is that much slower, or nothing."""
        if not self.before or not self.after:
            return "one recording has none of it, and lacks warps" if self.may_be_lost else ""
        if self.before.is_partial or self.after.is_partial:
            return "some of its warps are missing; record less, so that nothing is lost"
        if self.noise is None or not (self.before.is_per_launch and self.after.is_per_launch):
            return "the noise is unknown; launch it more than once"
        if round(self.percent or 0, 1) > percent and not self.exceeds(percent):
            return "it is over the limit, but by less than the noise; launch it more"
        return ""

    def exceeds(self, percent: float) -> bool:
        """Whether it is that much slower, by more than the noise."""
        return (self.percent or 0) - (self.noise or 0) > percent


class NothingInCommonError(KerntraceError):
    pass


def compare(before: Tables, after: Tables) -> list[Change]:
    sides = _Side(before), _Side(after)
    if sides[0].launches.keys().isdisjoint(sides[1].launches):
        raise NothingInCommonError(
            "the recordings have no kernel in common that left warps; kernels are matched by name"
        )
    old, new = (
        {**dict(side.launch_samples(other)), **dict(side.samples())}
        for side, other in (sides, sides[::-1])
    )
    changes = [
        Change(key, old.get(key), new.get(key), sides[key in old].may_have_lost(key.kernel))
        for key in {**old, **new}
    ]
    kinds = [LAUNCH, RANGE, WAIT]

    def rank(change: Change) -> tuple[str, int, float]:
        sample = change.before or change.after
        return change.key.kernel, kinds.index(change.key.kind), -(sample.share if sample else 0)

    return sorted(changes, key=rank)


def _rows(table: pa.Table, keys: list[str], *aggregates: tuple[str, str]) -> list[dict[str, Any]]:
    columns = {
        name: table[name].cast(pa.string()).fill_null("") for name in keys if name != "sample"
    }
    columns |= {
        name: table[name] for name in ("sample", "duration_ns") if name in table.column_names
    }
    found: list[dict[str, Any]] = (
        pa.table(columns).group_by(keys, use_threads=False).aggregate(list(aggregates)).to_pylist()
    )
    return found


def _cold(whose: Array) -> Array:
    """A kernel's first launch in each process finds the caches cold, and would swamp the noise."""
    _, first, counts = np.unique(whose, return_index=True, return_counts=True)
    found: Array = first[counts >= LEAST_TO_SPARE_ONE]
    return found


class _Side:
    """One of the two recordings. Builds of one name count as one kernel."""

    def __init__(self, tables: Tables) -> None:
        self._tables, survey = tables, tables.survey
        self._coverage, builds = Coverage(survey), defaultdict(list)
        for kernel in np.unique(survey.launches["kernel"]).tolist():
            builds[survey.catalog.kernels[kernel].name].append(kernel)
        self.launches = {name: self._coverage.launches_of(ids) for name, ids in builds.items()}
        self._unseen = {each.name for each in self._coverage.unseen_kernels()}
        # Unlike a filter's, what survives a loss is no fair sample: long ranges lose their ends.
        is_damaged = (survey.warps["lost"] > 0) | ~survey.warps["has_start"]
        damaged = np.unique(survey.warps["kernel"][is_damaged | ~survey.warps["has_exit"]])
        self._lossy = {survey.catalog.kernels[each].name for each in damaged.tolist()}

    def may_have_lost(self, kernel: str) -> bool:
        if kernel in self.launches:
            return kernel in self._lossy
        return kernel in self._unseen or self._coverage.may_lack_warps

    def launch_samples(self, other: _Side) -> Iterator[tuple[Key, Sample]]:
        """Time both sides' launches alike: by their warps if all are there, or else by CUPTI."""
        for kernel, times in self.launches.items():
            both = times, other.launches.get(kernel, times)
            are_whole = all(each.is_whole.all() for each in both)
            are_timed = all((each.timed_ns >= 0).all() for each in both)
            ns = times.timed_ns if are_timed and not are_whole else times.best_ns
            warm = np.delete(ns, _cold(times.pid)).astype(float)
            yield Key(kernel, LAUNCH, "launch"), Sample(warm, True, 1, not (are_whole or are_timed))

    def samples(self) -> Iterator[tuple[Key, Sample]]:
        """Waits go by their kind, since their lines move when the source is edited."""
        tables = self._tables
        cold = _cold(tables.survey.launches[["source", "kernel"]])
        is_warm = ~pc.field("launch").isin(pa.array(cold, pa.int64()))
        totals = _rows(tables.warps.filter(is_warm), ["kernel"], ("duration_ns", "sum"))
        warp_ns = {row["kernel"]: row["duration_ns_sum"] for row in totals}
        counts = _rows(tables.launches, ["kernel"], ("duration_ns", "count"))
        repeated = [row["kernel"] for row in counts if row["duration_ns_count"] > 1]
        for kind, table, column in (
            (RANGE, tables.ranges, "name"),
            (RANGE, tables.async_ranges, "name"),
            (WAIT, tables.waits, "kind"),
        ):
            table = table.filter(is_warm & pc.field("status").isin(["complete", "split"]))
            is_repeated = pc.is_in(
                table["kernel"].cast(pa.string()), pa.array(repeated, pa.string())
            )
            table = table.append_column(
                "sample", pc.if_else(is_repeated, table["launch"], table["sm"])
            )
            groups: dict[Key, list[dict[str, Any]]] = {}
            for row in _rows(
                table,
                ["kernel", "role", column, "sample"],
                ("duration_ns", "mean"),
                ("duration_ns", "sum"),
            ):
                name = f"{row[column]} wait" if kind == WAIT else row[column]
                name = with_role(name, row["role"])
                groups.setdefault(Key(row["kernel"], kind, name), []).append(row)
            for key, rows in groups.items():
                share = sum(row["duration_ns_sum"] for row in rows) / max(warp_ns[key.kernel], 1)
                means = np.array([row["duration_ns_mean"] for row in rows])
                yield key, Sample(means, key.kernel in repeated, share, key.kernel in self._lossy)
