"""See what happens inside GPU kernels, warp by warp.

The names in `__all__`, here and in `kerntrace.testing`, are the public API. So is
`kerntrace.range`, which is left out so that `import *` cannot hide the built-in. The rest is
internal.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from kerntrace.common.files import get_include
from kerntrace.errors import KerntraceError, KerntraceWarning

if TYPE_CHECKING:
    from kerntrace.api.assembly import marker_ptx
    from kerntrace.api.capturing import Capture, capture
    from kerntrace.api.host_ranges import pause, resume
    from kerntrace.api.host_ranges import range as range
    from kerntrace.api.kernel import Kernel
    from kerntrace.api.results import Events, Trace, load

__version__ = "0.1.0"
__all__ = [
    "Capture",
    "Events",
    "Kernel",
    "KerntraceError",
    "KerntraceWarning",
    "Trace",
    "capture",
    "get_include",
    "load",
    "marker_ptx",
    "pause",
    "resume",
]

# Imported on first use, so that `import kerntrace` costs next to nothing.
_HOMES = {
    "Capture": "api.capturing",
    "capture": "api.capturing",
    "Kernel": "api.kernel",
    "marker_ptx": "api.assembly",
    "pause": "api.host_ranges",
    "range": "api.host_ranges",
    "resume": "api.host_ranges",
    "Events": "api.results",
    "Trace": "api.results",
    "load": "api.results",
}


def __getattr__(name: str) -> Any:
    if name == "testing":
        return importlib.import_module("kerntrace.testing")
    if name not in _HOMES:
        raise AttributeError(f"module 'kerntrace' has no attribute {name!r}")
    home = importlib.import_module(f"kerntrace.{_HOMES[name]}")
    globals()[name] = found = getattr(home, name)
    return found


def __dir__() -> list[str]:
    return [*__all__, "range", "testing"]
