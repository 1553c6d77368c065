"""Sizes, times, counts and names, as people write them."""

from __future__ import annotations

import re

from kerntrace.errors import KerntraceError

_UNSAFE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_SIZE = re.compile(r"(\d{1,20}(?:\.\d+)?)\s*(?:([kmgt])i?)?b?", re.IGNORECASE)


def parse_size(text: str) -> int:
    """Read `512M`, `512MiB` or `1g`. All prefixes are powers of 1024."""
    match = _SIZE.fullmatch(text.strip())
    if not match:
        raise KerntraceError(f"{text!r} is not a size; write one like 512M or 1GiB")
    power = " kmgt".index((match[2] or " ").lower())
    size = int(float(match[1]) * (1 << 10 * power))
    if not size:
        raise KerntraceError(f"{text!r} is no room at all; write a size like 512M or 1GiB")
    return size


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:.4g} GiB"


def format_time(ns: float) -> str:
    for unit in ("ns", "µs", "ms"):
        if abs(ns) < 999.5:
            return f"{ns:.3g} {unit}"
        ns /= 1000
    return f"{ns:.3g} s" if ns < 999.5 else f"{ns:.0f} s"


def counted(count: int, noun: str) -> str:
    plural = re.sub("(?<=ch)$", "e", re.sub("y$", "ie", noun)) + "s"
    return f"{count:,} {noun if count == 1 else plural}"


def shortened(name: str, room: int = 60) -> str:
    """A library kernel's name can run to thousands of characters."""
    return name if len(name) <= room else f"{name[: room - 3]}..."


def escaped(text: str) -> str:
    """Text from a source or a recording, which must not steer the terminal."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def with_role(name: str, role: str | None) -> str:
    return f"{name} ({role})" if role else name
