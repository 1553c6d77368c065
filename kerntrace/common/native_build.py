"""How the C loops over records are compiled: for a wheel, and by the tests with sanitizers.

The build runs this file before kerntrace is installed, so it imports nothing of it.
"""

from __future__ import annotations

import runpy
from pathlib import Path

LIBRARY = "libkerntrace_records.so"
_PACKAGE = Path(__file__).parents[1]
_SOURCES = "decode/native/*.c", "recording/*.c", "perfetto/*.c", "device/*.c"


def compiler_arguments() -> list[str]:
    layout = runpy.run_path(str(_PACKAGE / "ring_layout.py"))
    numbers = {name: value for name, value in layout.items() if type(value) is int}
    numbers |= {f"TAG_{tag.name}": tag.value for tag in layout["Tag"]}
    return [
        # Without contraction, every machine rounds the times alike.
        *(
            "-std=gnu11",
            "-ffp-contract=off",
            "-fno-trapping-math",
            "-fvisibility=hidden",
            "-flto",
            "-pthread",
        ),
        *(f"-D{name}={value}" for name, value in numbers.items()),
        *(str(path) for pattern in _SOURCES for path in sorted(_PACKAGE.glob(pattern))),
    ]
