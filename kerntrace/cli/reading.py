"""How the commands open recordings."""

from __future__ import annotations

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
