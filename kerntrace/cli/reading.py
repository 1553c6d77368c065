"""How the commands open recordings."""

from __future__ import annotations

import atexit
import gc
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kerntrace.decode.survey import Survey


def open_survey(paths: Sequence[Path], *, checks_all: bool = True) -> Survey:
    """Several are merged. Unless it `checks_all`, one with an index is read only where needed."""
    from kerntrace.decode.survey import survey_recording
    from kerntrace.recording.merge import read_recordings
    from kerntrace.reports.terminal import with_progress

    return survey_recording(read_recordings(paths), with_progress, checks_all=checks_all)


def start_lean() -> None:
    """Spare a command that only reads the start and the end of things it has no use for.

    NumPy's linear algebra keeps idle threads spinning, and most of what the collector would go
    through is modules.
    """
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
