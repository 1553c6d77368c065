"""Reads the files in instrument/ that hold a route's probes."""

from __future__ import annotations

import functools
import re
from string import Template

from kerntrace.common.files import INSTRUMENT_DIR


@functools.cache
def read_sequences(file: str) -> dict[str, Template]:
    """A line `== name` starts a sequence. Comments and empty lines are left out."""
    text = re.sub(r" *//.*", "", (INSTRUMENT_DIR / file).read_text())
    _, *parts = re.split(r"^== (\w+)$", text, flags=re.MULTILINE)
    return {
        name: Template("".join(f"\t{line}\n" for line in body.splitlines() if line))
        for name, body in zip(parts[::2], parts[1::2], strict=True)
    }
