"""Writes a table as Parquet or CSV. docs/analysis.md lists the columns."""

from __future__ import annotations

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kerntrace.analysis.notes import notes_of
from kerntrace.analysis.selection import is_asked_for
from kerntrace.common.files import replace_atomically
from kerntrace.config import Selection
from kerntrace.decode.tables import Tables

_OF_THE_PROCESS = ("host", "rank", "pid", "device")
_SLICE_COLUMNS = (
    *("kind", "name", "start_ns", "duration_ns", "status", "kernel", "launch"),
    *("block_x", "block_y", "block_z", "warp", "role", "sm", "warp_id", "lanes"),
    *("payload", "payload_int", "file", "line"),
)


def write_table(tables: Tables, name: str, path: Path, selection: Selection) -> int:
    """Return how many rows were written."""
    table = _slices(tables) if name == "slices" else _plain(getattr(tables, name))
    if str(selection):
        is_asked = is_asked_for(tables.survey, selection)
        launches = np.unique(tables.survey.launch_of_warp[is_asked])
        for column, values in (("warp_id", np.flatnonzero(is_asked)), ("launch", launches)):
            if column in table.column_names:
                table = table.filter(pc.is_in(table[column], pa.array(values)))
                break
    if "pid" not in table.column_names:
        whose = tables.launches.select(_OF_THE_PROCESS).take(table["launch"])
        table = pa.table([*table.columns, *whose.columns], [*table.column_names, *_OF_THE_PROCESS])
    with replace_atomically(path) as file:
        if path.suffix == ".csv":
            from pyarrow import csv

            csv.write_csv(pa.table(list(map(_as_text, table.columns)), table.column_names), file)
        else:
            from pyarrow import parquet

            survey = tables.survey
            about = {
                "unix_ns": survey.recording.unix_ns,
                "lost": survey.lost,
                "lost_is_exact": survey.recording.is_intact,
                "notes": notes_of(survey),
            }
            parquet.write_table(
                table.replace_schema_metadata({"kerntrace": json.dumps(about)}), file
            )
    return len(table)


def _slices(tables: Tables) -> pa.Table:
    counter = {"time_ns": "start_ns", "value": "payload", "value_int": "payload_int"}
    kinds = {
        "range": (tables.ranges, {}),
        "wait": (tables.waits.drop_columns("kind"), {}),
        "async": (tables.async_ranges, {"key": "payload_int"}),
        "mark": (tables.marks, {"time_ns": "start_ns"}),
        "counter": (tables.counters, counter),
    }
    parts = []
    for kind, (table, renamed) in kinds.items():
        table = table.rename_columns([renamed.get(each, each) for each in table.column_names])
        parts.append(_plain(table.append_column("kind", pa.repeat(kind, len(table)))))
    return pa.concat_tables(parts, promote_options="permissive").select(_SLICE_COLUMNS)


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
