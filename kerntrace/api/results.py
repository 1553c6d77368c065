"""A decoded recording, as users see it."""

from __future__ import annotations

import html
import os
from pathlib import Path

import pyarrow as pa

from kerntrace.analysis.notes import notes_of
from kerntrace.common.files import check_output
from kerntrace.config import DEFAULT_MAX_SLICES, Selection
from kerntrace.decode.tables import Tables, decode_tables
from kerntrace.errors import KerntraceError
from kerntrace.recording.contents import Recording
from kerntrace.recording.reader import read_recording


class Events:
    """Decoded events, as Arrow tables. Times are nanoseconds since the recording began."""

    def __init__(self, tables: Tables) -> None:
        self._tables = tables

    @property
    def ranges(self) -> pa.Table:
        """A row for each range in each warp."""
        return self._tables.ranges

    @property
    def waits(self) -> pa.Table:
        """A row for each wait that `auto` found, in each warp."""
        return self._tables.waits

    @property
    def marks(self) -> pa.Table:
        """A row for each mark in each warp."""
        return self._tables.marks

    @property
    def events(self) -> int:
        """How many markers were decoded. A range is two, and a wait one or two."""
        return self._tables.survey.events

    @property
    def lost(self) -> int:
        """How many records were written on the GPU but are missing here."""
        return self._tables.survey.lost

    @property
    def kept(self) -> int:
        """How many records were decoded. With `lost`, that is all that were written."""
        return self._tables.survey.kept

    def __repr__(self) -> str:
        lost = (
            f"{self.lost:,}"
            if self._tables.survey.recording.is_intact
            else f"{self.lost:,} or more"
        )
        counts = f"{len(self.ranges):,} ranges, {len(self.marks):,} marks, {lost} records lost"
        return f"<kerntrace.{type(self).__name__}: {counts}>"


class Trace(Events):
    """All that a recording holds. Get one from `kerntrace.load` or `kerntrace.capture`."""

    def __init__(self, recording: Recording) -> None:
        super().__init__(decode_tables(recording))

    @property
    def async_ranges(self) -> pa.Table:
        """A row for each KT_ASYNC_BEGIN, and for each KT_ASYNC_END that has none."""
        return self._tables.async_ranges

    @property
    def flows(self) -> pa.Table:
        """A row for each arrow, and for each flow marker that has none."""
        return self._tables.flows

    @property
    def counters(self) -> pa.Table:
        """A row for each KT_COUNTER in each warp."""
        return self._tables.counters

    @property
    def activity(self) -> pa.Table:
        """A row for each thing that a stream or a host thread did."""
        return self._tables.activity

    @property
    def warps(self) -> pa.Table:
        """A row for each warp's lifetime."""
        return self._tables.warps

    @property
    def launches(self) -> pa.Table:
        """A row for each launch, from its first warp's start to its last warp's exit."""
        return self._tables.launches

    @property
    def losses(self) -> pa.Table:
        """A row for each gap in a ring: where and when records were lost."""
        return self._tables.losses

    @property
    def notes(self) -> list[str]:
        """Whatever was lost, left out or could not be traced, in words."""
        return notes_of(self._tables.survey)

    @property
    def lost_is_exact(self) -> bool:
        """False for a file that is damaged or cut short, where more may be missing than `lost`."""
        return self._tables.survey.recording.is_intact

    @property
    def time_error_ns(self) -> int:
        """How far a time can be from the GPU's own clock: one step of its timer."""
        return self._tables.survey.time_error_ns

    @property
    def clock_error_ns(self) -> int:
        """How far a time in `activity` can be from a warp's, besides that row's `error_ns`."""
        return self._tables.survey.clock_error_ns

    @property
    def unix_ns(self) -> int:
        """The wall-clock time at which the recording began, and from which all times count."""
        return self._tables.survey.recording.unix_ns

    def _repr_html_(self) -> str:
        """The summary, for a notebook."""
        from kerntrace.analysis.figures import Figures, durations_of
        from kerntrace.reports.summary import show_short
        from kerntrace.reports.terminal import as_text

        survey = self._tables.survey
        figures = Figures(
            survey, [durations_of(part, survey.catalog) for part in self._tables.parts]
        )
        text = as_text(lambda console: show_short(console, figures))
        return f"<pre>{html.escape(text.strip())}</pre>"

    def save(self, path: str | os.PathLike[str], *, max_slices: int = DEFAULT_MAX_SLICES) -> None:
        """Write a Perfetto trace, to open at ui.perfetto.dev. It says what it had to leave out."""
        from kerntrace.perfetto.writer import write_perfetto

        output = Path(path)
        if output.suffix != ".pftrace":
            raise KerntraceError(f"a Perfetto trace's name ends in .pftrace, unlike {output}")
        check_output(output)
        write_perfetto(self._tables.survey.recording, output, Selection(max_slices=max_slices))


def load(path: str | os.PathLike[str]) -> Trace:
    """Decode a `.ktrace` recording. This needs neither a GPU nor CuPy."""
    return Trace(read_recording(path))
