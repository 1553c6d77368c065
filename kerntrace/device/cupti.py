"""Where CUPTI is, and whether another tool has it or NVTX."""

from __future__ import annotations

import functools
import os

from kerntrace.protocol import INJECTION_VARIABLE, is_helper


def why_taken(variable: str = INJECTION_VARIABLE) -> str:
    taken = os.environ.get(variable)
    if taken and not is_helper(taken):
        return f"another tool has it, through {variable}"
    return ""


@functools.cache
def find_library() -> str:
    """Where CUPTI is, or nothing."""
    from cuda.pathfinder import load_nvidia_dynamic_lib  # not before the script has started

    try:
        return str(load_nvidia_dynamic_lib("cupti").abs_path or "")
    except (RuntimeError, OSError):
        return ""
