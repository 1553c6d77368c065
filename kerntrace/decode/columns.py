"""Turns the decoder's rows into Arrow tables. docs/python-api.md lists the columns."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from kerntrace.common.arrays import Array, pick
from kerntrace.decode.catalog import PAYLOAD_TYPES, STATUSES, Action, Catalog, Status
from kerntrace.decode.held_keys import Paired
from kerntrace.decode.payloads import as_numbers
from kerntrace.decode.rows import WARP_STATUSES, warp_status

_STATUSES = STATUSES[: Status.UNFINISHED]
MARKER_TABLES = {
    "ranges": (Action.BEGIN, Action.END),
    "waits": (Action.WAIT,),
    "marks": (Action.MARK,),
    "counters": (Action.COUNTER,),
}


def text(values: Sequence[str]) -> pa.Array:
    return pa.array([value.encode(errors="replace") for value in values], pa.string())


def labels(indices: Array, names: Sequence[str], mask: Array | None = None) -> pa.Array:
    return pa.DictionaryArray.from_arrays(masked(indices, mask), text(names))


def masked(values: Array, is_null: Array | None) -> pa.Array:
    return pa.array(np.ascontiguousarray(values), mask=is_null)


def as_table(columns: dict[str, Any]) -> pa.Table:
    return pa.table(
        {
            name: np.ascontiguousarray(column) if isinstance(column, np.ndarray) else column
            for name, column in columns.items()
        }
    )


def span(rows: Array) -> dict[str, Array]:
    return {"start_ns": rows["start_ns"], "duration_ns": rows["end_ns"] - rows["start_ns"]}


class TableMaker:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog, sites, kernels = catalog, catalog.sites, catalog.kernels
        self._names = text(catalog.names)
        self._wait_kinds = text([name.partition(" wait (")[0] for name in catalog.names])
        self._files = text([site.file for site in sites]).dictionary_encode()
        self._lines = np.array([site.line for site in sites], np.int32)
        self._kernel_ids = np.array(sorted(kernels), np.int32)
        self._kernels = text([kernels[each].name for each in sorted(kernels)]).dictionary_encode()

    def kernel(self, rows: Array) -> pa.Array:
        return self._kernels.take(np.searchsorted(self._kernel_ids, rows["kernel"]))

    def context(
        self, warps: Array, launch: Array | None = None, ids: Array | None = None
    ) -> pa.Table:
        """Where each warp ran. Launches and warps are numbered only in a whole recording."""
        role = masked(warps["role"], warps["role"] == 0)
        columns = {
            "kernel": self.kernel(warps),
            "launch": None if launch is None else launch.astype(np.int32),
            **{
                name: warps[name].astype(np.int32)
                for name in ("block_x", "block_y", "block_z", "warp")
            },
            "role": pa.DictionaryArray.from_arrays(role, self._names),
            "sm": warps["sm"],
            "warp_id": ids,
        }
        return as_table({name: each for name, each in columns.items() if each is not None})

    def warps(self, warps: Array, context: pa.Table, slots_per_sm: int) -> pa.Table:
        columns = {
            "warp_id": context["warp_id"],
            **_columns(context),
            "slot": warps["slot"] % slots_per_sm,
            **span(warps),
            "status": labels(warp_status(warps), WARP_STATUSES),
            "unfinished": warps["is_live"],
            "split": warps["is_split"],
            "lost": warps["lost"],
        }
        return as_table(columns)

    def markers(self, table: str, markers: Array, context: pa.Table) -> pa.Table:
        """Make one of MARKER_TABLES, from those of the markers that belong in it."""
        markers = pick(markers, np.isin(markers["action"], MARKER_TABLES[table]))
        site, types = markers["site"].copy(), markers["payload_type"].astype(np.int8)
        name = self._catalog.name_id[site]
        columns = {"name": self._names.take(name)}
        if table == "waits":
            columns["kind"] = self._wait_kinds.take(name)
        if table in ("ranges", "waits"):
            columns |= {
                **span(markers),
                "status": labels(markers["status"].astype(np.int8), _STATUSES),
            }
        else:
            columns["time_ns"] = markers["start_ns"]
        columns |= _columns(context.take(markers["warp"].copy()))
        columns["lanes"] = markers["lanes"].astype(np.int8)
        if table != "waits":
            word = "value" if table == "counters" else "payload"
            number, integer, is_integer = as_numbers(types, markers["payload"])
            type_names = [kind.value if kind else "" for kind in PAYLOAD_TYPES]
            columns[word] = masked(number, types == 0)
            columns[f"{word}_int"] = masked(integer, ~is_integer)
            columns[f"{word}_type"] = labels(types, type_names, mask=types == 0)
        return as_table(columns | self._place(site))

    def async_ranges(self, paired: Paired, ids: Array) -> pa.Table:
        pairs, context = paired.pairs, self.context(paired.warps, paired.launch, ids)
        rows, ends = pick(pairs.markers, pairs.async_rows), pairs.async_end_rows
        return as_table(
            {
                "name": self._names.take(rows["name"].copy()),
                "start_ns": rows["ns"],
                "duration_ns": pairs.async_end_ns - rows["ns"],
                "status": labels(pairs.status[pairs.async_rows], _STATUSES),
                "key": masked(rows["key"], ~rows["has_key"]),
                **_columns(context.take(rows["warp"].copy())),
                "end_warp_id": masked(ids[pairs.markers["warp"][ends]], ends < 0),
                **self._place(rows["site"].copy()),
            }
        )

    def flows(self, paired: Paired, ids: Array) -> pa.Table:
        """A row for each arrow, and one for each flow marker that has none."""
        pairs, alone = paired.pairs, paired.pairs.unpaired_flows
        is_out = pairs.markers["action"][alone] == Action.FLOW_OUT
        sides = {
            "from": np.concatenate([pairs.flow_from, np.where(is_out, alone, -1)]),
            "to": np.concatenate([pairs.flow_to, np.where(is_out, -1, alone)]),
        }
        either = np.maximum(*sides.values())
        rows = pick(pairs.markers, either)
        context = self.context(paired.warps, paired.launch).drop_columns(["warp", "role"])
        columns = {
            "name": self._names.take(rows["name"].copy()),
            "status": labels(pairs.status[either], _STATUSES),
            "key": masked(rows["key"], ~rows["has_key"]),
            **_columns(context.take(rows["warp"].copy())),
        }
        for side, at in sides.items():
            warp = pairs.markers["warp"][at]
            columns[f"{side}_ns"] = masked(pairs.markers["ns"][at], at < 0)
            columns[f"{side}_warp"] = masked(paired.warps["warp"][warp].astype("i4"), at < 0)
            columns[f"{side}_warp_id"] = masked(ids[warp], at < 0)
        return as_table(columns)

    def _place(self, site: Array) -> dict[str, Any]:
        return {"file": self._files.take(site), "line": self._lines[site]}


def _columns(table: pa.Table) -> dict[str, pa.ChunkedArray]:
    return dict(zip(table.column_names, table.columns, strict=True))
