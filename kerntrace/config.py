"""What the user has asked for: what to probe, how to run, and what to draw. Quick to import."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

from kerntrace.common.spans import Spans, format_spans
from kerntrace.errors import KerntraceError

DEFAULT_MAX_SLICES, FEWEST_SLICES = 1_000_000, 100
DEFAULT_CAP = 1 << 30
DEFAULT_BUDGET_PERCENT = 2.0
TIMED_OUT = 124  # the exit status at --timeout, as for timeout(1)


class Auto(str, Enum):
    """What every kernel records, with or without markers."""

    OFF = ""
    WARPS = "warps"
    WAITS = "waits"

    @classmethod
    def parse(cls, given: bool | str) -> Auto:
        """Read what a user gave to `--auto` or to `auto=`. Past that point, only this travels."""
        if given not in (True, False, *cls):
            raise KerntraceError(f"auto is True, False, 'waits' or 'warps', and not {given!r}")
        if isinstance(given, str):
            return cls(given)
        return cls.WAITS if given else cls.OFF


class Route(str, Enum):
    """Where probes go. Left to choose, kerntrace takes machine code wherever it can."""

    ANY = ""
    PTX = "ptx"
    MACHINE_CODE = "machine-code"

    @classmethod
    def parse(cls, given: str) -> Route:
        if given not in list(cls):
            raise KerntraceError(f"a route is 'machine-code' or 'ptx', and not {given!r}")
        return cls(given)


@dataclass(frozen=True)
class ProbeConfig:
    """Which warps record, and what. It is compiled into the probes, so the default costs least."""

    kernels: tuple[str, ...] = ()
    blocks: Spans = ()  # by linear index, x first
    sms: Spans = ()
    auto: Auto = Auto.OFF
    route: Route = Route.ANY
    takes_turns: bool = False  # see ring_layout.py; only for builds whose launches pass the gate
    reads_mbarriers: bool = False  # at each retry of a wait, for the report on a hang

    @classmethod
    def from_fields(cls, fields: Sequence[Any]) -> ProbeConfig:
        """The reverse of `as_fields`, after a trip through JSON."""
        kernels, blocks, sms, auto, route = [*fields, *cls().as_fields()[len(fields) :]]
        blocks, sms = (tuple((int(a), int(b)) for a, b in each) for each in (blocks, sms))
        return cls(tuple(map(str, kernels)), blocks, sms, Auto(auto), Route(route))

    def with_auto(self, auto: Auto) -> ProbeConfig:
        return dataclasses.replace(self, auto=auto)

    def by(self, route: Route) -> ProbeConfig:
        return dataclasses.replace(self, route=route)

    def taking_turns(self, does: bool = True) -> ProbeConfig:
        return dataclasses.replace(self, takes_turns=does)

    def as_fields(self) -> tuple[Any, ...]:
        """What the user chose."""
        return self.kernels, self.blocks, self.sms, self.auto, self.route

    @property
    def cuts_launches(self) -> bool:
        return bool(self.blocks or self.sms)

    def sms_with_rings(self, device_sms: int) -> int:
        """Those up to the last that records. Every probe checks its slot against such a limit."""
        return min(max((last + 1 for _, last in self.sms), default=device_sms), device_sms)

    def __str__(self) -> str:
        """Empty if it leaves nothing out."""
        return _as_options(self.kernels, blocks=self.blocks, sms=self.sms)


DEFAULT_CONFIG = ProbeConfig()


def parse_budget(text: str) -> float:
    is_number = re.fullmatch(r"(\d+\.?\d*|\.\d+)%?", text)
    if not is_number or not 0.001 <= float(text.rstrip("%")) <= 100:
        raise KerntraceError(f"{text!r} is not a budget; write a percentage from 0.001 to 100")
    return float(text.rstrip("%"))


@dataclass(frozen=True)
class LaunchChoice:
    """Which of each kernel's launches get their probes. It is decided as they are made."""

    skip: int = 0
    count: int | None = None
    budget_percent: float | None = None  # with one, sampling begins at once
    may_sample: bool = True

    def __str__(self) -> str:
        """Empty if it excludes nothing."""
        given = {"skip": self.skip, "count": self.count}
        return " ".join(f"--{name} {number}" for name, number in given.items() if number)


@dataclass(frozen=True)
class RunSettings:
    """The options of `kerntrace run`."""

    ring_size: int | None = None
    config: ProbeConfig = DEFAULT_CONFIG
    launches: LaunchChoice = LaunchChoice()
    paused: bool = False
    only_range: str = ""  # a pattern; the run is paused outside the host ranges that fit it
    standby: bool = False
    cupti: bool = True
    operators: bool = False
    in_process: bool = False
    max_size: int = DEFAULT_CAP
    max_slices: int = DEFAULT_MAX_SLICES
    timeout: float | None = None
    hang_after: float | None = None
    keeps_source: bool = True


@dataclass(frozen=True)
class Selection:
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


def _as_options(patterns: Sequence[str], **lists: Spans) -> str:
    options = [f"--kernel {pattern!r}" for pattern in patterns]
    options += [f"--{name} {format_spans(spans)}" for name, spans in lists.items() if spans]
    return " ".join(options)
