"""The Perfetto trace that a report's page carries."""

from __future__ import annotations

import tempfile
from pathlib import Path

from kerntrace.analysis.coverage import Coverage
from kerntrace.cli.serving import link_to
from kerntrace.common.spans import as_spans
from kerntrace.common.units import format_size
from kerntrace.config import FEWEST_SLICES, Selection
from kerntrace.perfetto.view import View
from kerntrace.perfetto.writer import write_perfetto
from kerntrace.reports.page.contents import EmbeddedTrace
from kerntrace.reports.page.picture import Picture

MOST_SLICES, MOST_BYTES = 200_000, 3 << 20


def embed_trace(coverage: Coverage, ui: str, pictures: list[Picture]) -> EmbeddedTrace:
    """It has the pictures' launches: whole if they fit, and otherwise on the pictures' SMs."""
    launches, numbers = coverage.survey.launches, sorted(each.launch for each in pictures)
    bounds = launches["start_ns"].min(initial=1 << 62), launches["end_ns"].max(initial=0)
    links = {}
    for each in pictures:
        start_ns, end_ns = launches[each.launch][["start_ns", "end_ns"]].tolist()
        margin = (end_ns - start_ns) // 30  # the UI ignores a view that reaches outside the trace
        span = max(start_ns - margin, int(bounds[0])), min(end_ns + margin, int(bounds[1]))
        links[each.launch] = link_to(ui, View(*span, (each.sm,)))

    room = MOST_SLICES
    with tempfile.TemporaryDirectory(prefix="kerntrace-") as folder:
        while room >= FEWEST_SLICES:
            fits = launches["slices"][numbers].sum() <= room // 2
            sms = () if fits else as_spans(sorted({each.sm for each in pictures}))
            selection = Selection(as_spans(numbers), (), sms, room)
            notes = write_perfetto(coverage, path := Path(folder, "page.pftrace"), selection)
            if (size := path.stat().st_size) <= MOST_BYTES:
                return EmbeddedTrace(path.read_bytes(), link_to(ui, None), links, notes)
            room = room * MOST_BYTES // (2 * size)
    reason = f"no trace fits into {format_size(MOST_BYTES)}; run `kerntrace export` for one"
    return EmbeddedTrace(b"", "", {}, [reason])
