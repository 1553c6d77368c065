"""A decoded recording as Arrow tables. docs/python-api.md lists the columns."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kerntrace.common.arrays import Array, order_by
from kerntrace.decode.batches import (
    Progress,
    decode_batch,
    in_parallel,
    quietly,
    split_into_batches,
)
from kerntrace.decode.catalog import PAYLOAD_TYPES, Action, Catalog
from kerntrace.decode.pairing import STATUSES, Status
from kerntrace.decode.parts import Markers, Part
from kerntrace.decode.payloads import as_numbers
from kerntrace.decode.survey import Survey
from kerntrace.decode.timeline import WARP_STATUSES, warp_status
from kerntrace.recording.contents import Recording
from kerntrace.recording.format import ActivityKind, OwnWork
from kerntrace.ring_layout import LANES

_CONTEXT = ["kernel", "launch", "block_x", "block_y", "block_z", "warp", "role", "sm", "warp_id"]
_ACTIVITY_KINDS = [*(each.name.lower() for each in ActivityKind), "own_range"]
_STATUSES = STATUSES[: Status.UNFINISHED]
_NO_MARKERS = Markers(*(np.zeros(0, kind) for kind in "iiiiqqb?bbQ"))


def _text(values: Sequence[str]) -> pa.Array:
    return pa.array([value.encode(errors="replace") for value in values], pa.string())


def _labels(indices: Array, labels: Sequence[str], mask: Array | None = None) -> pa.Array:
    return pa.DictionaryArray.from_arrays(_only(indices, mask), _text(labels))


def _only(values: Array, unless: Array | None) -> pa.Array:
    return pa.array(np.ascontiguousarray(values), mask=unless)


def _table(columns: dict[str, Any]) -> pa.Table:
    return pa.table(
        {
            name: np.ascontiguousarray(column) if isinstance(column, np.ndarray) else column
            for name, column in columns.items()
        }
    )


def _span(rows: Array) -> dict[str, Array]:
    return {"start_ns": rows["start_ns"], "duration_ns": rows["end_ns"] - rows["start_ns"]}


class Tables:
    """The public tables of a decoded recording. Each is built when it is first asked for."""

    def __init__(self, survey: Survey, parts: Sequence[Part], *, is_whole: bool = True) -> None:
        # Launches and warps can be numbered only once everything has been seen.
        self._shared = [each for each in _CONTEXT if is_whole or each not in ("launch", "warp_id")]
        self.survey, self.parts, self._catalog = survey, parts, survey.catalog
        sites, kernels = self._catalog.sites, self._catalog.kernels
        self._names = _text(self._catalog.names)
        self._files = _text([site.file for site in sites]).dictionary_encode()
        self._lines = np.array([site.line for site in sites], np.int32)
        self._kernel_ids = np.array(sorted(kernels), np.int32)
        self._kernels = _text([kernels[each].name for each in sorted(kernels)]).dictionary_encode()

    @functools.cached_property
    def ranges(self) -> pa.Table:
        return self._spans(waits=False)

    @functools.cached_property
    def waits(self) -> pa.Table:
        table = self._spans(waits=True).drop_columns(["payload", "payload_int", "payload_type"])
        kinds = _text([name.partition(" wait (")[0] for name in self._catalog.names])
        kind = kinds.take(pc.index_in(table["name"], self._names))
        return table.add_column(1, "kind", kind)

    @functools.cached_property
    def marks(self) -> pa.Table:
        return self._instants(Action.MARK)

    @functools.cached_property
    def counters(self) -> pa.Table:
        table = self._instants(Action.COUNTER)
        return table.rename_columns(
            [name.replace("payload", "value") for name in table.column_names]
        )

    @functools.cached_property
    def async_ranges(self) -> pa.Table:
        pairs = self.survey.pairs
        rows, ends = pairs.markers[pairs.async_rows], pairs.async_end_rows
        return _table(
            {
                "name": self._names.take(rows["name"].copy()),
                "start_ns": rows["ns"],
                "duration_ns": pairs.async_end_ns - rows["ns"],
                "status": _labels(pairs.status[pairs.async_rows], _STATUSES),
                "key": _only(rows["key"], ~rows["has_key"]),
                **self._context(rows["warp"]),
                "end_warp_id": _only(pairs.markers["warp"][ends], ends < 0),
                **self._place(rows["site"].copy()),
            }
        )

    @functools.cached_property
    def flows(self) -> pa.Table:
        """A row for each arrow, and one for each flow marker that has none."""
        pairs = self.survey.pairs
        alone = pairs.unpaired_flows
        is_out = pairs.markers["action"][alone] == Action.FLOW_OUT
        sides = {
            "from": np.concatenate([pairs.flow_from, np.where(is_out, alone, -1)]),
            "to": np.concatenate([pairs.flow_to, np.where(is_out, -1, alone)]),
        }
        either = np.maximum(*sides.values())
        rows = pairs.markers[either]
        context = self._context(rows["warp"])
        columns = {
            "name": self._names.take(rows["name"].copy()),
            "status": _labels(pairs.status[either], _STATUSES),
            "key": _only(rows["key"], ~rows["has_key"]),
            **{name: context[name] for name in _CONTEXT if name not in ("warp", "role", "warp_id")},
        }
        for side, at in sides.items():
            warp = pairs.markers["warp"][at]
            columns[f"{side}_ns"] = _only(pairs.markers["ns"][at], at < 0)
            columns[f"{side}_warp"] = _only(self.survey.warps["warp"][warp].astype("i4"), at < 0)
            columns[f"{side}_warp_id"] = _only(warp, at < 0)
        return _table(columns)

    @functools.cached_property
    def warps(self) -> pa.Table:
        warps = self.survey.warps
        return _table(
            {
                "warp_id": np.arange(len(warps)),
                "kernel": self._kernel(warps),
                "launch": self.survey.launch_of_warp.astype(np.int32),
                **{
                    name: warps[name].astype(np.int32)
                    for name in ("block_x", "block_y", "block_z", "warp")
                },
                "role": _labels(warps["role"], self._catalog.names, warps["role"] == 0),
                **self._slot(warps, warps["slot"]),
                **_span(warps),
                "status": _labels(warp_status(warps), WARP_STATUSES),
                "unfinished": warps["is_live"],
                "split": warps["is_split"],
                "lost": warps["lost"],
            }
        )

    @functools.cached_property
    def launches(self) -> pa.Table:
        launches = self.survey.launches
        return _table(
            {
                "launch": np.arange(len(launches), dtype=np.int32),
                "kernel": self._kernel(launches),
                **_span(launches),
                **{name: launches[name] for name in ("blocks", "warps", "partial_warps")},
                "grid_id": launches["grid_id"].astype(np.int64),
                **self._whose(launches),
                "activity_id": _only(launches["activity"], launches["activity"] < 0),
            }
        )

    @functools.cached_property
    def losses(self) -> pa.Table:
        losses = self.survey.losses
        return _table(
            {
                "records": losses["records"],
                **_span(losses),
                **self._slot(losses, losses["ring"] // LANES),
                "lane": losses["ring"] % LANES,
                **self._whose(losses),
            }
        )

    @functools.cached_property
    def activity(self) -> pa.Table:
        rows, causes = self.survey.activity, self.survey.causes
        names, which = self.survey.activity_names(rows)
        kind, track = rows["kind"].astype(np.int8), rows["track"].astype(np.int64)
        on_host, not_kernel = kind >= ActivityKind.CALL, kind != ActivityKind.KERNEL
        moves_nothing = (kind != ActivityKind.COPY) & (kind != ActivityKind.MEMSET)
        is_own = np.isin(rows["name"], np.array([each.name_id for each in OwnWork], np.uint64))
        lines = np.array([name.line for name in names], np.int32)[which]
        return _table(
            {
                "activity_id": np.arange(len(rows)),
                "kind": _labels(
                    np.where(is_own, len(ActivityKind), kind - 1).astype(np.int8), _ACTIVITY_KINDS
                ),
                "name": _text([name.text for name in names]).take(which),
                **_span(rows),
                "status": _labels(np.sign(rows["is_open"]).astype("i1"), ["complete", "no_end"]),
                **self._process(rows["pid"]),
                "thread": _only(track, ~on_host),
                "device": _only(rows["device"].astype(np.int32), on_host),
                "stream": _only(track, on_host),
                "call_id": _only(causes, causes < 0),
                **{
                    f"{name}_{axis}": _only(rows[name][:, index].astype(np.int64), not_kernel)
                    for name in ("grid", "block", "cluster")
                    for index, axis in enumerate("xyz")
                },
                **{
                    name: _only(rows[name].astype(np.int64), not_kernel)
                    for name in ("registers", "shared_bytes")
                },
                "bytes": _only(rows["amount"], moves_nothing),
                "error_ns": _only(rows["amount"], kind != ActivityKind.STREAM_RANGE),
                "file": _text([name.file for name in names]).take(_only(which, lines == 0)),
                "line": _only(lines, lines == 0),
            }
        )

    def _spans(self, *, waits: bool) -> pa.Table:
        def choose(markers: Markers, range_count: int) -> Array:
            is_wait = self._catalog.action.take(markers.site[:range_count]) == Action.WAIT
            rows = np.flatnonzero(is_wait == waits)
            chosen: Array = rows[order_by(markers.first[rows], -markers.last[rows])]
            return chosen

        return self._markers(choose)

    def _instants(self, action: Action) -> pa.Table:
        def choose(markers: Markers, _: int) -> Array:
            return np.flatnonzero(self._catalog.action.take(markers.site) == action)

        table = self._markers(choose).drop_columns(["duration_ns", "status"])
        return table.rename_columns(["name", "time_ns", *table.column_names[2:]])

    def _markers(self, choose: Callable[[Markers, int], Array]) -> pa.Table:
        tables = []
        for part, first_warp in zip(self.parts, self.survey.first_warps, strict=True):
            markers = self.survey.markers_of(part, first_warp)
            tables.append(self._rows(markers.select(choose(markers, part.range_count)), first_warp))
        return pa.concat_tables(tables or [self._rows(_NO_MARKERS, 0)])

    def _rows(self, markers: Markers, first_warp: int) -> pa.Table:
        types = markers.payload_type
        number, integer, is_integer = as_numbers(types, markers.payload)
        type_names = [kind.value if kind else "" for kind in PAYLOAD_TYPES]
        return _table(
            {
                "name": self._names.take(self._catalog.name_id[markers.site]),
                "start_ns": markers.start_ns,
                "duration_ns": markers.end_ns - markers.start_ns,
                "status": _labels(markers.status, _STATUSES),
                **self._context(markers.warp + first_warp),
                "lanes": markers.lanes,
                "payload": _only(number, types == 0),
                "payload_int": _only(integer, ~is_integer),
                "payload_type": _labels(types, type_names, mask=types == 0),
                **self._place(markers.site),
            }
        )

    def _context(self, warp: Array) -> dict[str, pa.ChunkedArray]:
        rows = self.warps.select(self._shared).take(np.ascontiguousarray(warp))
        return dict(zip(self._shared, rows.columns, strict=True))

    def _place(self, site: Array) -> dict[str, Any]:
        return {"file": self._files.take(site), "line": self._lines[site]}

    def _kernel(self, rows: Array) -> pa.Array:
        return self._kernels.take(np.searchsorted(self._kernel_ids, rows["kernel"]))

    def _slot(self, rows: Array, slot: Array) -> dict[str, Array]:
        sm, slot_in_sm = np.divmod(slot, self.survey.of_source(rows, "slots_per_sm"))
        return {"sm": sm, "slot": slot_in_sm}

    def _whose(self, rows: Array) -> dict[str, Any]:
        device, pid = (self.survey.of_source(rows, name) for name in ("device", "pid"))
        return {"device": device, **self._process(pid)}

    def _process(self, pid: Array) -> dict[str, pa.Array]:
        keys, which = np.unique(pid, return_inverse=True)
        processes = list(map(self.survey.recording.process, keys.tolist()))
        return {
            "pid": pa.array([each.pid for each in processes], pa.int32()).take(which),
            "rank": pa.array([each.rank for each in processes], pa.int32()).take(which),
            "host": _text([each.host for each in processes]).take(which),
        }


def decode_tables(recording: Recording, progress: Progress = quietly) -> Tables:
    catalog, batches = Catalog(recording.modules), split_into_batches(recording.pieces)
    decoded = in_parallel(functools.partial(decode_batch, recording, catalog), batches)
    parts = list(progress(decoded, len(batches), "Decoding"))
    return Tables(Survey(recording, catalog, [part.outline for part in parts]), parts)
