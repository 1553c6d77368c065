"""Writes a table as Parquet or CSV. docs/analysis.md lists the columns."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.compute as pc

from kerntrace.analysis.coverage import Coverage
from kerntrace.analysis.notes import notes_of
from kerntrace.analysis.selection import choose_scope
from kerntrace.common.files import replace_atomically
from kerntrace.config import Selection
from kerntrace.decode.columns import MARKER_TABLES
from kerntrace.decode.replay import Scope
from kerntrace.decode.tables import Tables

_OF_THE_PROCESS = ("host", "rank", "pid", "device")
_SLICE_COLUMNS = (
    *("kind", "name", "start_ns", "duration_ns", "status", "kernel", "launch"),
    *("block_x", "block_y", "block_z", "warp", "role", "sm", "warp_id", "lanes"),
    *("payload", "payload_int", "file", "line"),
)
_KINDS = {
    "ranges": "range",
    "waits": "wait",
    "async_ranges": "async",
    "marks": "mark",
    "counters": "counter",
}
_RENAMED = {
    "time_ns": "start_ns",
    "value": "payload",
    "value_int": "payload_int",
    "key": "payload_int",
}
# Not every kind has these.
_SPARSE = {
    "duration_ns": "int64",
    "status": "string",
    "lanes": "int8",
    "payload": "float64",
    "payload_int": "int64",
}


def write_table(coverage: Coverage, name: str, path: Path, selection: Selection) -> int:
    """Write it a part at a time, and return how many rows it has."""
    tables, rows = Tables(coverage.survey), 0
    parts = (_with_process(tables, _plain(part)) for part in _parts(tables, name, selection))
    first = next(parts)
    schema = first.schema.with_metadata({"kerntrace": json.dumps(_about(coverage))})
    with replace_atomically(path) as file, _open_writer(file, path.suffix, schema) as writer:
        for part in filter(len, itertools.chain([first], parts)):
            is_csv, rows = path.suffix == ".csv", rows + len(part)
            writer.write_table(
                pa.table(list(map(_as_text, part.columns)), part.schema.names) if is_csv else part
            )
    return rows


def _open_writer(file: BinaryIO, suffix: str, schema: pa.Schema) -> Any:
    if suffix == ".csv":
        from pyarrow import csv

        return csv.CSVWriter(file, schema)
    from pyarrow import parquet

    return parquet.ParquetWriter(file, schema)


def _about(coverage: Coverage) -> dict[str, object]:
    survey = coverage.survey
    return {
        "unix_ns": survey.recording.unix_ns,
        "lost": survey.lost,
        "lost_is_exact": survey.recording.is_intact,
        "notes": notes_of(coverage),
    }


def _parts(tables: Tables, name: str, selection: Selection) -> Iterator[pa.Table]:
    scope = choose_scope(tables.survey, selection)[0]
    if name == "activity":
        yield tables.activity
    elif name == "launches":
        yield tables.launches.take(scope.launches)
    elif name == "losses":
        yield from tables.losses()
    elif name == "flows":
        yield from tables.of_pairs(name, Scope(scope.launches))
    elif name == "warps":
        yield from (part for _, part in tables.warps(scope))
    else:
        yield from itertools.starmap(_as_slices, tables.of_markers(list(MARKER_TABLES), scope))
        yield from (
            _as_slices("async_ranges", part) for part in tables.of_pairs("async_ranges", scope)
        )


def _as_slices(name: str, table: pa.Table) -> pa.Table:
    columns = {_RENAMED.get(each, each): table[each] for each in table.column_names}
    columns["kind"] = pa.repeat(_KINDS[name], len(table))
    return pa.table(
        {
            each: columns[each] if each in columns else pa.nulls(len(table), _SPARSE[each])
            for each in _SLICE_COLUMNS
        }
    )


def _with_process(tables: Tables, table: pa.Table) -> pa.Table:
    if "pid" in table.column_names:
        return table
    whose = tables.launches.select(_OF_THE_PROCESS).take(table["launch"])
    return pa.table([*table.columns, *whose.columns], [*table.column_names, *_OF_THE_PROCESS])


def _plain(table: pa.Table) -> pa.Table:
    columns = (
        each.cast(pa.string()) if pa.types.is_dictionary(each.type) else each
        for each in table.columns
    )
    return pa.table(list(columns), table.column_names)


def _as_text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """A spreadsheet would run a name that looks like a formula."""
    if not pa.types.is_string(column.type):
        return column
    return pc.replace_substring_regex(column, r"^(\s*[=+@-]|[\t\r])", r"'\1")
