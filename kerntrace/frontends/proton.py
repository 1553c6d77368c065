"""Takes Proton's scopes in Triton and Gluon kernels for ranges, unless Proton is using them."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from kerntrace.recording.sites import Kind

LANGUAGE = "triton.profiler.language"
_PARAMETERS = ["is_start", "scope_name", "semantic"]


def obstacle() -> str:
    """Why scopes that a kernel may have are not traced, or nothing."""
    language = sys.modules.get(LANGUAGE)
    if language is None:
        return ""
    record, flags = getattr(language, "record", None), getattr(language, "flags", None)
    parameters = list(inspect.signature(record).parameters) if record else []
    if parameters != _PARAMETERS or not hasattr(flags, "instrumentation_on"):
        return "kerntrace does not understand this version of Proton; use Triton 3.6 to 3.9"
    if language.flags.instrumentation_on:
        return "Proton is recording them itself; leave out proton.start() to have them here"
    return ""


@functools.cache
def follow_scopes(emit: Callable[[Kind, Any, Any], None], on_event: Callable[[], None]) -> None:
    """From now on, `emit` gets the kind, name and semantic of each end of a scope.

    An asynchronous event has no name unless Proton is recording, so `on_event` only hears of it.
    """
    language: Any = sys.modules[LANGUAGE]
    original = language.record

    @functools.wraps(original)
    def record(is_start: bool, scope_name: Any, semantic: Any) -> Any:
        if not language.flags.instrumentation_on:
            emit(Kind.BEGIN if is_start else Kind.END, scope_name, semantic)
        return original(is_start, scope_name, semantic)

    language.record = record
    if original_event := getattr(language, "record_event", None):  # older ones have no events

        @functools.wraps(original_event)
        def record_event(*arguments: Any, **keywords: Any) -> Any:
            on_event()
            return original_event(*arguments, **keywords)

        language.record_event = record_event
