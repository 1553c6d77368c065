"""Lists of numbers as users write them, such as `0-3,8,100-`."""

from __future__ import annotations

import re
from collections.abc import Iterable

from kerntrace.errors import KerntraceError

Spans = tuple[tuple[int, int], ...]  # each from its first number to its last; none means all

LARGEST_NUMBER = (1 << 32) - 1
MAX_SPANS = 64


def parse_spans(text: str) -> Spans:
    """Read `0-3,8,100-`."""
    spans = []
    for part in text.split(","):
        match = re.fullmatch(r"\s*([0-9]{1,10})\s*(-\s*([0-9]{1,10})?\s*)?", part)
        if not match:
            raise KerntraceError(f"{text!r} is not a list of numbers; write one like 0-3,8,100-")
        first = int(match[1])
        last = int(match[3] or LARGEST_NUMBER) if match[2] else first
        if not first <= last <= LARGEST_NUMBER:
            raise KerntraceError(
                f"{part.strip()!r} is not a span; write the lower number first, and none above "
                f"{LARGEST_NUMBER}"
            )
        spans.append((first, last))
    if len(spans) > MAX_SPANS:
        raise KerntraceError(f"a list has at most {MAX_SPANS} parts; join some, as in 0-99")
    return tuple(spans)


def format_spans(spans: Spans) -> str:
    return ",".join(
        str(first) if first == last else f"{first}-{'' if last == LARGEST_NUMBER else last}"
        for first, last in spans
    )


def as_spans(numbers: Iterable[int]) -> Spans:
    """Join rising numbers into spans of consecutive ones."""
    spans: list[tuple[int, int]] = []
    for number in numbers:
        follows = bool(spans) and spans[-1][1] == number - 1
        spans.append((spans.pop()[0] if follows else number, number))
    return tuple(spans)
