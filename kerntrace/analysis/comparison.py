"""What changed between two recordings, and whether that is more than noise."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kerntrace.common.arrays import Array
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

    @property
    def mean(self) -> float:
        return float(self.means.mean())


@dataclass(frozen=True)
class Change:
    key: Key
    before: Sample | None
    after: Sample | None

    @property
    def percent(self) -> float | None:
        if not self.before or not self.after or not self.before.mean:
            return None
        return 100 * (self.after.mean / self.before.mean - 1)

    @property
    def noise(self) -> float | None:
        """In percent: the half-width of Welch's 95% interval, with the fewer degrees of freedom."""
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
            return "gone" if self.before else "new"
        if self.percent is None or self.noise is None:
            return "noise unknown"
        if abs(self.percent) <= self.noise:
            return "within noise"
        return "slower" if self.percent > 0 else "faster"

    def exceeds(self, percent: float) -> bool:
        """By more than the noise. Waits and minor ranges only follow the rest."""
        share = max(each.share if each else 0 for each in (self.before, self.after))
        is_judged = self.key.kind != WAIT and share >= _LEAST_JUDGED_SHARE
        return is_judged and (self.percent or 0) - (self.noise or 0) > percent


def compare(before: Tables, after: Tables) -> list[Change]:
    old, new = dict(_samples(before)), dict(_samples(after))
    if {key.kernel for key in old}.isdisjoint(key.kernel for key in new):
        raise KerntraceError("the recordings have no kernel in common; kernels are matched by name")
    changes = [Change(key, old.get(key), new.get(key)) for key in {**old, **new}]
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


def _cold_launches(tables: Tables) -> Array:
    """A kernel's first launch in each process finds the caches cold, and would swamp the noise."""
    launches = tables.survey.launches[["source", "kernel"]]
    _, first, counts = np.unique(launches, return_index=True, return_counts=True)
    found: Array = first[counts >= LEAST_TO_SPARE_ONE]
    return found


def _samples(tables: Tables) -> Iterator[tuple[Key, Sample]]:
    """Waits go by their kind, since their lines move when the source is edited."""
    is_warm = ~pc.field("launch").isin(pa.array(_cold_launches(tables), pa.int64()))
    totals = _rows(tables.warps.filter(is_warm), ["kernel"], ("duration_ns", "sum"))
    warp_ns = {row["kernel"]: row["duration_ns_sum"] for row in totals}
    whole = tables.launches.filter(is_warm & (pc.field("partial_warps") == 0))
    for row in _rows(whole, ["kernel"], ("duration_ns", "list")):
        yield (
            Key(row["kernel"], LAUNCH, "launch"),
            Sample(np.array(row["duration_ns_list"], float), True, 1),
        )
    counts = _rows(tables.launches, ["kernel"], ("duration_ns", "count"))
    repeated = [row["kernel"] for row in counts if row["duration_ns_count"] > 1]
    for kind, table, column in (
        (RANGE, tables.ranges, "name"),
        (RANGE, tables.async_ranges, "name"),
        (WAIT, tables.waits, "kind"),
    ):
        table = table.filter(is_warm & pc.field("status").isin(["complete", "split"]))
        is_repeated = pc.is_in(table["kernel"].cast(pa.string()), pa.array(repeated, pa.string()))
        table = table.append_column("sample", pc.if_else(is_repeated, table["launch"], table["sm"]))
        groups: dict[Key, list[dict[str, Any]]] = {}
        for row in _rows(
            table,
            ["kernel", "role", column, "sample"],
            ("duration_ns", "mean"),
            ("duration_ns", "sum"),
        ):
            name = row[column] + " wait" * (kind == WAIT) + f" ({row['role']})" * bool(row["role"])
            groups.setdefault(Key(row["kernel"], kind, name), []).append(row)
        for key, rows in groups.items():
            share = sum(row["duration_ns_sum"] for row in rows) / max(warp_ns[key.kernel], 1)
            means = np.array([row["duration_ns_mean"] for row in rows])
            yield key, Sample(means, key.kernel in repeated, share)
