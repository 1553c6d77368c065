"""A recording's public tables, a part at a time. The events are decoded for each one anew."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from kerntrace.common.arrays import Array, join, order_by, pick
from kerntrace.decode.columns import MARKER_TABLES, TableMaker, as_table, labels, masked, span, text
from kerntrace.decode.held_keys import HeldKeys, Paired
from kerntrace.decode.replay import (
    AS_THEY_END,
    EVERYTHING,
    WHOLE_WARPS,
    Excerpt,
    Scope,
    replay,
    replay_losses,
    replay_pairs,
    replay_warps,
)
from kerntrace.decode.rows import LOSS, MARKER, WARP
from kerntrace.decode.survey import Survey
from kerntrace.recording.format import ActivityKind, OwnWork
from kerntrace.ring_layout import LANES

_ACTIVITY_KINDS = [*(each.name.lower() for each in ActivityKind), "own_range"]
_NO_NUMBERS = np.zeros(0, np.int64)


class Tables:
    def __init__(self, survey: Survey) -> None:
        self.survey, self._maker = survey, TableMaker(survey.catalog)

    def whole(self, name: str) -> pa.Table:
        """All of a table of events, in order of warp or of ring."""
        if name == "losses":
            losses = join(LOSS, replay_losses(self.survey))
            return self._losses(pick(losses, order_by(losses["source"], losses["ring"])))
        if name in ("async_ranges", "flows"):
            return pa.concat_tables(self.of_pairs(name, EVERYTHING, at_once=True))
        parts = (
            self.warps(EVERYTHING)
            if name == "warps"
            else self.of_markers([name], EVERYTHING, by_warp=True)
        )
        table = pa.concat_tables(part for _, part in parts)
        ids = table["warp_id"].to_numpy()
        return table.take(order_by(ids)) if (ids[1:] < ids[:-1]).any() else table

    # Each of these begins with an empty part, which has the columns.

    def warps(self, scope: Scope) -> Iterator[tuple[str, pa.Table]]:
        def make(excerpt: Excerpt, slots_per_sm: int = 0) -> pa.Table:
            slots_per_sm = (
                slots_per_sm or self.survey.recording.sources[excerpt.source].slots_per_sm
            )
            return self._maker.warps(excerpt.warps, self._context(excerpt), slots_per_sm)

        yield "warps", make(_nothing(), 1)
        yield from (("warps", part) for part in replay_warps(self.survey, scope, make))

    def of_markers(
        self, names: Sequence[str], scope: Scope, *, by_warp: bool = False
    ) -> Iterator[tuple[str, pa.Table]]:
        """Parts of some of MARKER_TABLES. `by_warp` keeps a warp's rows together, in memory."""

        def make(excerpt: Excerpt) -> list[tuple[str, pa.Table]]:
            context = self._context(excerpt)
            return [(name, self._maker.markers(name, excerpt.markers, context)) for name in names]

        yield from make(_nothing())
        catalog = self.survey.catalog
        actions = [action for name in names for action in MARKER_TABLES[name]]
        if np.isin(catalog.action[self.survey.scan.cells["site"]], actions).any():
            for parts in replay(self.survey, scope, WHOLE_WARPS if by_warp else AS_THEY_END, make):
                yield from parts

    def of_pairs(self, name: str, scope: Scope, *, at_once: bool = False) -> Iterator[pa.Table]:
        def make(paired: Paired) -> pa.Table:
            return getattr(self._maker, name)(paired, self.survey.warp_ids(paired.warps))

        yield make(HeldKeys().take(_NO_NUMBERS, np.zeros(0, bool), 0))
        yield from map(make, replay_pairs(self.survey, scope, at_once=at_once))

    def losses(self) -> Iterator[pa.Table]:
        yield self._losses(np.zeros(0, LOSS))
        yield from map(self._losses, replay_losses(self.survey))

    @functools.cached_property
    def launches(self) -> pa.Table:
        launches = self.survey.launches
        return as_table(
            {
                "launch": np.arange(len(launches), dtype=np.int32),
                "kernel": self._maker.kernel(launches),
                **span(launches),
                **{name: launches[name] for name in ("blocks", "warps", "partial_warps")},
                "grid_id": launches["grid_id"].astype(np.int64),
                **self._whose(launches),
                "activity_id": masked(launches["activity"], launches["activity"] < 0),
            }
        )

    @functools.cached_property
    def activity(self) -> pa.Table:
        rows, causes = self.survey.activity, self.survey.causes
        names, which = self.survey.activity_names(rows["name"])
        kind, track = rows["kind"].astype(np.int8), rows["track"].astype(np.int64)
        on_host, not_kernel = kind >= ActivityKind.CALL, kind != ActivityKind.KERNEL
        moves_nothing = (kind != ActivityKind.COPY) & (kind != ActivityKind.MEMSET)
        is_own = np.isin(rows["name"], np.array([each.name_id for each in OwnWork], np.uint64))
        lines = np.array([name.line for name in names], np.int32)[which]
        return as_table(
            {
                "activity_id": np.arange(len(rows)),
                "kind": labels(
                    np.where(is_own, len(ActivityKind), kind - 1).astype(np.int8), _ACTIVITY_KINDS
                ),
                "name": text([name.text for name in names]).take(which),
                **span(rows),
                "status": labels(np.sign(rows["is_open"]).astype("i1"), ["complete", "no_end"]),
                **self._process(rows["pid"]),
                "thread": masked(track, ~on_host),
                "device": masked(rows["device"].astype(np.int32), on_host),
                "stream": masked(track, on_host),
                "call_id": masked(causes, causes < 0),
                **{
                    f"{name}_{axis}": masked(rows[name][:, index].astype(np.int64), not_kernel)
                    for name in ("grid", "block", "cluster")
                    for index, axis in enumerate("xyz")
                },
                **{
                    name: masked(rows[name].astype(np.int64), not_kernel)
                    for name in ("registers", "shared_bytes")
                },
                "bytes": masked(rows["amount"], moves_nothing),
                "error_ns": masked(rows["amount"], kind != ActivityKind.STREAM_RANGE),
                "file": text([name.file for name in names]).take(masked(which, lines == 0)),
                "line": masked(lines, lines == 0),
            }
        )

    def _context(self, excerpt: Excerpt) -> pa.Table:
        return self._maker.context(excerpt.warps, excerpt.launch, excerpt.ids)

    def _losses(self, losses: Array) -> pa.Table:
        return as_table(
            {
                "records": losses["records"],
                **span(losses),
                "sm": losses["sm"],
                "slot": losses["ring"] // LANES % self.survey.of_source(losses, "slots_per_sm"),
                "lane": losses["ring"] % LANES,
                **self._whose(losses),
            }
        )

    def _whose(self, rows: Array) -> dict[str, Any]:
        device, pid = (self.survey.of_source(rows, name) for name in ("device", "pid"))
        return {"device": device, **self._process(pid)}

    def _process(self, pid: Array) -> dict[str, pa.Array]:
        keys, which = np.unique(pid, return_inverse=True)
        processes = list(map(self.survey.recording.process, keys.tolist()))
        return {
            "pid": pa.array([each.pid for each in processes], pa.int32()).take(which),
            "rank": pa.array([each.rank for each in processes], pa.int32()).take(which),
            "host": text([each.host for each in processes]).take(which),
        }


def _nothing() -> Excerpt:
    return Excerpt(
        0,
        np.zeros(0, WARP),
        _NO_NUMBERS,
        _NO_NUMBERS,
        np.zeros(0, MARKER),
        np.zeros(0, LOSS),
        _NO_NUMBERS,
    )
