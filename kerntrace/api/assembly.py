"""A marker for any kernel language that has inline assembly."""

from __future__ import annotations

import functools
import os
import sys

from kerntrace.client import state
from kerntrace.compiler.ptx.markers import check_name
from kerntrace.compiler.sass.marking import described_marker
from kerntrace.errors import InstrumentError
from kerntrace.frontends import boundary
from kerntrace.protocol import MARKERS_VARIABLE
from kerntrace.recording.sites import Kind, Site

_KINDS = ("begin", "end", "mark")


def marker_ptx(kind: str, name: str) -> str:
    """Give the PTX of a `"begin"`, `"end"` or `"mark"` marker, placed at the caller's line.

    Put it in a kernel as inline assembly with side effects and no operands, and trace with
    `kerntrace run --auto=warps`. In any other run, the text is empty.
    """
    if kind not in _KINDS:
        raise InstrumentError(f"a marker's kind is 'begin', 'end' or 'mark', and not {kind!r}")
    check_name(name)
    if boundary.probes_all() or os.environ.get(MARKERS_VARIABLE) == "1":
        caller = sys._getframe(1)
        return described_marker(Site(Kind(kind), name, caller.f_code.co_filename, caller.f_lineno))
    if state.is_recording:
        _warn_once()
    return ""


@functools.cache
def _warn_once() -> None:
    from kerntrace.client.recorders import recorder

    recorder.warn(
        "the markers of kerntrace.marker_ptx are not traced: they need `kerntrace run "
        "--auto=warps` on a GPU, without --route ptx or --in-process"
    )
