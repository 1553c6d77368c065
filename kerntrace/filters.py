"""Which kernels, blocks, SMs and launches the user has asked for."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from kerntrace.errors import KerntraceError
from kerntrace.symbols import demangle

Spans = tuple[tuple[int, int], ...]  # each from its first number to its last; none means all

LARGEST_NUMBER = (1 << 32) - 1
MAX_SPANS = 64
WAITS, WARPS = "waits", "warps"
DEFAULT_MAX_SLICES, FEWEST_SLICES = 1_000_000, 100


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


def read_auto(auto: bool | str) -> str:
    if auto not in (True, False, "", WAITS, WARPS):
        raise KerntraceError(f"auto is True, False, {WAITS!r} or {WARPS!r}, and not {auto!r}")
    return auto if isinstance(auto, str) else WAITS * bool(auto)


def format_spans(spans: Spans) -> str:
    return ",".join(
        str(first) if first == last else f"{first}-{'' if last == LARGEST_NUMBER else last}"
        for first, last in spans
    )


def as_spans(numbers: Iterable[int]) -> Spans:
    """For numbers in rising order."""
    spans: list[tuple[int, int]] = []
    for number in numbers:
        follows = bool(spans) and spans[-1][1] == number - 1
        spans.append((spans.pop()[0] if follows else number, number))
    return tuple(spans)


def matches(patterns: Sequence[str], *names: str) -> bool:
    """Whether a kernel fits a shell pattern, with or without its namespace and template part."""
    whole = {*names, *map(demangle, names)}
    bare = {name.partition("<")[0] for name in whole}
    spellings = whole | bare | {name.rpartition("::")[2] for name in bare}
    return not patterns or any(fnmatchcase(name, each) for name in spellings for each in patterns)


def _as_options(patterns: Sequence[str], **lists: Spans) -> str:
    options = [f"--kernel {pattern!r}" for pattern in patterns]
    options += [f"--{name} {format_spans(spans)}" for name, spans in lists.items() if spans]
    return " ".join(options)


@dataclass(frozen=True)
class Filter:
    """The warps that record. It is compiled into the probes, so no filter costs nothing."""

    kernels: tuple[str, ...] = ()
    blocks: Spans = ()  # by linear index, x first
    sms: Spans = ()
    auto: str = ""  # what every kernel records, with or without markers: WAITS or WARPS

    @classmethod
    def from_fields(cls, fields: Sequence[Any]) -> Filter:
        """The reverse of `dataclasses.astuple`, after a trip through JSON."""
        kernels, blocks, sms, auto = [*fields, *dataclasses.astuple(cls())[len(fields) :]]
        blocks, sms = (tuple((int(a), int(b)) for a, b in each) for each in (blocks, sms))
        return cls(tuple(map(str, kernels)), blocks, sms, str(auto))

    @property
    def cuts_launches(self) -> bool:
        return bool(self.blocks or self.sms)

    def __str__(self) -> str:
        """Empty if it leaves nothing out."""
        return _as_options(self.kernels, blocks=self.blocks, sms=self.sms)


EVERYTHING = Filter()


@dataclass(frozen=True)
class Wanted:
    """The warps to draw in a trace."""

    launches: Spans = ()
    kernels: tuple[str, ...] = ()
    sms: Spans = ()
    max_slices: int = DEFAULT_MAX_SLICES

    def __post_init__(self) -> None:
        if self.max_slices < FEWEST_SLICES:
            raise KerntraceError(f"a trace needs room for {FEWEST_SLICES} slices; allow that many")

    def __str__(self) -> str:
        return _as_options(self.kernels, launches=self.launches, sms=self.sms)
