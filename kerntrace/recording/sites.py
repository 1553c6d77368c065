"""Sites: the places in a compiled kernel that record, whichever route put the probes there."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

MAX_NAME_BYTES = 255
CLOSED_PREFIX = "closed: "  # and then the library, as the reason why a kernel has no sites


class Kind(str, Enum):
    BEGIN = "begin"
    END = "end"
    MARK = "mark"
    ASYNC_BEGIN = "async_begin"  # the payload of this and the next three is their key
    ASYNC_END = "async_end"
    FLOW_OUT = "flow_out"
    FLOW_IN = "flow_in"
    COUNTER = "counter"
    ROLE = "role"
    WAIT = "wait"  # this and the next come from --auto, and not from markers
    RESUME = "resume"

    @property
    def has_key(self) -> bool:
        return self in (Kind.ASYNC_BEGIN, Kind.ASYNC_END, Kind.FLOW_OUT, Kind.FLOW_IN)


class PayloadType(str, Enum):
    BOOL = "bool"
    S32 = "s32"
    U32 = "u32"
    F32 = "f32"
    S64 = "s64"
    U64 = "u64"
    F64 = "f64"

    @property
    def records(self) -> int:
        return 2 if self.value.endswith("64") else 1


class PipelineSide(str, Enum):
    """Of a pipeline, for a wait at an mbarrier."""

    PRODUCER = "producer"
    CONSUMER = "consumer"

    @property
    def awaits(self) -> str:
        return "room" if self is PipelineSide.PRODUCER else "data"


class CodePlace(NamedTuple):
    """An instruction in a kernel's machine code. Without a line table, its line is 0."""

    file: str
    line: int
    offset: int


@dataclass(frozen=True)
class Site:
    """A marker or a wait in a module. Its number is FIRST_SITE plus its index in the site table."""

    kind: Kind
    name: str
    file: str
    line: int
    payload: PayloadType | None = None
    offset: int | None = None  # in its kernel's machine code, where the route knows it
    callers: tuple[tuple[str, int], ...] = ()  # the lines that it was inlined at, innermost first
    load: CodePlace | None = None  # what a stall for a load waits for
    # An index knows its recording by the sites' repr, and the scan has no use for this.
    side: PipelineSide | None = field(default=None, repr=False)

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> Site:
        """The reverse of `dataclasses.asdict`, after a trip through JSON."""
        payload = PayloadType(fields["payload"]) if fields["payload"] else None
        name, file = str(fields["name"]), str(fields["file"])
        offset = None if fields.get("offset") is None else int(fields["offset"])
        callers = tuple((str(path), int(line)) for path, line in fields.get("callers", ()))
        load = None
        if fields.get("load"):
            path, line, at = fields["load"]
            load = CodePlace(str(path), int(line), int(at))
        kind, line = Kind(fields["kind"]), int(fields["line"])
        side = PipelineSide(fields["side"]) if fields.get("side") else None
        return cls(kind, name, file, line, payload, offset, callers, load, side)


RESUME = Site(Kind.RESUME, "", "", 0)
