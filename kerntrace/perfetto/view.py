"""Where a trace is best first looked at. It ends the file, as text that nothing draws."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path

_TEXT = re.compile(rb"kerntrace view: (-?\d{1,19}) to (-?\d{1,19}) ns, SMs ([\d ]*);")
_TAIL_BYTES = 512
MOST_SMS = 2


@dataclass(frozen=True)
class View:
    start_ns: int
    end_ns: int
    sms: tuple[int, ...]

    def __str__(self) -> str:
        sms = " ".join(map(str, self.sms))
        return f"kerntrace view: {self.start_ns} to {self.end_ns} ns, SMs {sms};"


def read_view(trace: Path) -> View | None:
    with trace.open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
        match = _TEXT.search(file.read())
    return View(int(match[1]), int(match[2]), tuple(map(int, match[3].split()))) if match else None
