"""A decoded recording, as users see it."""

from __future__ import annotations

import functools
import html
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from kerntrace.analysis.coverage import Coverage
from kerntrace.analysis.left_out import LeftOut
from kerntrace.analysis.notes import notes_of
from kerntrace.common.files import check_output
from kerntrace.config import DEFAULT_MAX_SLICES, Selection
from kerntrace.decode import tally
from kerntrace.decode.catalog import Catalog
from kerntrace.decode.columns import MARKER_TABLES, TableMaker
from kerntrace.decode.decoder import NO_BATCH, Batch
from kerntrace.decode.survey import survey_recording
from kerntrace.decode.tables import Tables
from kerntrace.errors import KerntraceError
from kerntrace.recording.contents import Recording
from kerntrace.recording.reader import read_recording


class Counts(NamedTuple):
    events: int
    kept: int
    lost: int


class Events:
    """Decoded events, as Arrow tables. Times are nanoseconds since the recording began."""

    def __init__(
        self, make_table: Callable[[str], pa.Table], counts: Counts, recording: Recording
    ) -> None:
        self._make_table, self._counts, self._recording = make_table, counts, recording
        self._made: dict[str, pa.Table] = {}

    @property
    def ranges(self) -> pa.Table:
        """A row for each range in each warp."""
        return self._table("ranges")

    @property
    def waits(self) -> pa.Table:
        """A row for each wait that `auto` found, in each warp."""
        return self._table("waits")

    @property
    def marks(self) -> pa.Table:
        """A row for each mark in each warp."""
        return self._table("marks")

    @property
    def events(self) -> int:
        """How many markers were decoded. A range is two, and a wait one or two."""
        return self._counts.events

    @property
    def lost(self) -> int:
        """How many records were written on the GPU but are missing here."""
        return self._counts.lost

    @property
    def kept(self) -> int:
        """How many records were decoded. With `lost`, that is all that were written."""
        return self._counts.kept

    def __repr__(self) -> str:
        lost = f"{self.lost:,}" if self._recording.is_intact else f"{self.lost:,} or more"
        ranges, marks = map(self._count_rows, ("ranges", "marks"))
        counts = f"{ranges:,} ranges, {marks:,} marks, {lost} records lost"
        return f"<kerntrace.{type(self).__name__}: {counts}>"

    def _table(self, name: str) -> pa.Table:
        if name not in self._made:
            self._made[name] = self._make_table(name)
        return self._made[name]

    def _count_rows(self, table: str) -> int:
        return len(self._table(table))


def events_of(batches: list[Batch], catalog: Catalog, recording: Recording) -> Events:
    counts = Counts(
        events=sum(each.events for each in batches),
        kept=sum(each.kept for each in batches),
        lost=sum(int(each.losses["records"].sum()) for each in batches),
    )
    return Events(functools.partial(_table_of, batches, catalog), counts, recording)


def _table_of(batches: list[Batch], catalog: Catalog, name: str) -> pa.Table:
    maker = TableMaker(catalog)
    return pa.concat_tables(
        maker.markers(name, each.markers, maker.context(each.warps))
        for each in [NO_BATCH, *batches]
    )


class Trace(Events):
    """All that a recording holds. Get one from `kerntrace.load` or `kerntrace.capture`.

    Each table is decoded when it is first used.
    """

    def __init__(self, recording: Recording) -> None:
        self._survey = survey = survey_recording(recording)
        self._tables = Tables(survey)
        super().__init__(
            self._tables.whole, Counts(survey.events, survey.kept, survey.lost), recording
        )

    @property
    def async_ranges(self) -> pa.Table:
        """A row for each KT_ASYNC_BEGIN, and for each KT_ASYNC_END that has none."""
        return self._table("async_ranges")

    @property
    def flows(self) -> pa.Table:
        """A row for each arrow, and for each flow marker that has none."""
        return self._table("flows")

    @property
    def counters(self) -> pa.Table:
        """A row for each KT_COUNTER in each warp."""
        return self._table("counters")

    @property
    def activity(self) -> pa.Table:
        """A row for each thing that a stream or a host thread did."""
        return self._tables.activity

    @property
    def warps(self) -> pa.Table:
        """A row for each warp's lifetime."""
        return self._table("warps")

    @property
    def launches(self) -> pa.Table:
        """A row for each launch, from its first warp's start to its last warp's exit."""
        return self._tables.launches

    @property
    def losses(self) -> pa.Table:
        """A row for each gap in a ring: where and when records were lost."""
        return self._table("losses")

    @property
    def notes(self) -> list[str]:
        """Whatever was lost, left out or could not be traced, in words."""
        return notes_of(Coverage(self._survey))

    @property
    def left_out(self) -> int:
        """How many launches ran without probes, by sampling, `--skip` or `--count`."""
        return LeftOut(self._survey).total

    @property
    def lost_is_exact(self) -> bool:
        """False for a file that is damaged or cut short, where more may be missing than `lost`."""
        return self._survey.recording.is_intact

    @property
    def time_error_ns(self) -> int:
        """How far a time can be from the GPU's own clock: one step of its timer."""
        return self._survey.time_error_ns

    @property
    def clock_error_ns(self) -> int:
        """How far a time in `activity` can be from a warp's, besides that row's `error_ns`."""
        return self._survey.clock_error_ns

    @property
    def unix_ns(self) -> int:
        """The wall-clock time at which the recording began, and from which all times count."""
        return self._survey.recording.unix_ns

    def _count_rows(self, table: str) -> int:
        cells = self._survey.scan.cells
        is_own = np.isin(self._survey.catalog.action[cells["site"]], MARKER_TABLES[table])
        return int(cells["count"][is_own & (cells["value"] != tally.UNNESTED)].sum())

    def _repr_html_(self) -> str:
        """The summary, for a notebook."""
        from kerntrace.analysis.details import Analysis
        from kerntrace.reports.summary import show_short
        from kerntrace.reports.terminal import as_text

        analysis = Analysis(self._survey)
        text = as_text(lambda console: show_short(console, analysis))
        return f"<pre>{html.escape(text.strip())}</pre>"

    def save(self, path: str | os.PathLike[str], *, max_slices: int = DEFAULT_MAX_SLICES) -> None:
        """Write a Perfetto trace, to open at ui.perfetto.dev. It says what it had to leave out."""
        from kerntrace.perfetto.writer import write_perfetto

        output = Path(path)
        if output.suffix != ".pftrace":
            raise KerntraceError(f"a Perfetto trace's name ends in .pftrace, unlike {output}")
        check_output(output)
        write_perfetto(Coverage(self._survey), output, Selection(max_slices=max_slices))


def load(path: str | os.PathLike[str]) -> Trace:
    """Open a `.ktrace` recording. This needs neither a GPU nor CuPy."""
    return Trace(read_recording(path))
