"""The PTX comments that markers leave, in any language.

// kerntrace begin 12 "load" @gemm.cu;      its kind; line; C string literal; file
// kerntrace payload s32 %r4                the payload of the next marker with a `+`
// kerntrace mark+ 14 "stored" @gemm.cu;
// kerntrace keep f32 %f1

The file may be a literal too. On line 0, a marker stands where the PTX's own line table says.
"""

from __future__ import annotations

import re
import unicodedata
from dataclasses import dataclass

from kerntrace.common.text import decode, encode
from kerntrace.compiler.ptx.flow import Flow
from kerntrace.compiler.ptx.reader import Function, Module, StatementKind
from kerntrace.errors import InstrumentError
from kerntrace.recording.sites import MAX_NAME_BYTES, Kind, PayloadType, Site

_LITERAL = (
    r'(?:u8)?(?:R"(?P<fence>[^()\s]*)\((?P<raw>.*?)\)(?P=fence)"|"(?P<text>(?:[^"\\]|\\.)*)")'
)
_KINDS = "|".join(kind.value for kind in Kind if kind not in (Kind.WAIT, Kind.RESUME))
_MARKER = re.compile(
    rf"// kerntrace (?P<kind>{_KINDS})(?P<plus>\+?) (?P<line>\d{{1,9}}) "
    rf"(?P<name>(?:{_LITERAL} ?)+) @(?P<file>.*);\s*"
)
_OPERAND = re.compile(r"// kerntrace (payload|keep) (bool|[suf]32|[suf]64) (\S+)\s*")
_CLAIMED = re.compile(rf"// kerntrace ({_KINDS}|payload|keep)\b")
_ESCAPE = re.compile(rb"\\(?:([0-7]{1,3})|x([0-9a-fA-F]+)|u(.{4})|U(.{8})|(.))")
_CONTROL_ESCAPES = dict(zip(b"abefnrtv", b"\a\b\x1b\f\n\r\t\v", strict=True))


@dataclass(frozen=True)
class Operand:
    """A value that a marker records, or that KT_KEEP waits for."""

    is_payload: bool
    type: PayloadType
    register: str


def read_markers(module: Module, function: Function) -> dict[int, Site | Operand]:
    """Return the function's markers, by their index among its statements."""
    comments = {
        index: statement.text
        for index, statement in enumerate(function.statements)
        if statement.part is StatementKind.COMMENT and _CLAIMED.match(statement.text)
    }
    operands = {
        index: Operand(match[1] == "payload", PayloadType(match[2]), match[3])
        for index, comment in comments.items()
        if (match := _OPERAND.fullmatch(comment))
    }
    payloads = {index: operand.type for index, operand in operands.items() if operand.is_payload}
    flow = Flow(function)
    markers: dict[int, Site | Operand] = {}
    for index, comment in comments.items():
        if index in operands:
            markers[index] = operands[index]
            continue
        match = _MARKER.fullmatch(comment)
        if not match:
            raise InstrumentError(f"cannot read the marker {comment!r} in {function.name}")
        file, line = match["file"], int(match["line"])
        if not line:
            number, line = function.statements[index].loc
            file = module.files.get(number, "")
        if re.fullmatch(_LITERAL, file):
            file = decode(unquote(file))
        place = f"{file}:{line}"
        payload = None
        if match["plus"]:
            # It is usually just above, but the compiler hoists one that two branches share.
            types = {payloads.get(at) for at in flow.nearest_before(index, payloads.__contains__)}
            if None in types or len(types) != 1:
                raise InstrumentError(
                    f"the compiler has separated the marker at {place} from its payload"
                )
            (payload,) = types
        name = _read_name(match["name"], place)
        markers[index] = Site(Kind(match["kind"]), name, file, line, payload)
    return markers


def check_name(name: object) -> None:
    if not isinstance(name, str) or not _is_good_name(name):
        raise InstrumentError(
            f"a marker's name is a printable string literal of 1 to {MAX_NAME_BYTES} bytes"
        )


def constraint_for(payload_type: str) -> str:
    return {"s64": "l", "u64": "l", "f32": "f", "f64": "d"}.get(payload_type, "r")


def write_marker(kind: Kind, name: str, file: str, line: int, payload: str = "") -> str:
    """Inline assembly for LLVM. `payload` is its type and its operand, as in `s32 $1`."""
    site = f"{line} {_quote(name)} @{_quote(file)};"
    if payload:
        return f"// kerntrace payload {payload}\n// kerntrace {kind.value}+ {site}"
    return f"// kerntrace {kind.value} {site}"


def _quote(text: str) -> str:
    """LLVM gives `$`, `{`, `|` and more a meaning, so all but plain characters are escaped."""
    escaped = re.sub(rb"[^\w ./-]", lambda match: b"\\%03o" % match[0][0], encode(text))
    return f'"{escaped.decode()}"'


def unquote(literals: str) -> bytes:
    """Return the bytes that a sequence of C string literals stands for."""
    return b"".join(
        encode(match["raw"])
        if match["raw"] is not None
        else _ESCAPE.sub(_unescape, encode(match["text"]))
        for match in re.finditer(_LITERAL, literals)
    )


def _unescape(match: re.Match[bytes]) -> bytes:
    octal, hexadecimal, short, long, single = match.groups()
    if single:
        return bytes([_CONTROL_ESCAPES.get(single[0], single[0])])
    if short or long:
        return chr(int(short or long, 16)).encode()
    return bytes([(int(octal, 8) if octal else int(hexadecimal, 16)) & 0xFF])


def _read_name(literals: str, place: str) -> str:
    try:
        name = unquote(literals).decode()
    except (ValueError, OverflowError):
        raise InstrumentError(f"the name of the marker at {place} is not UTF-8") from None
    if not _is_good_name(name):
        raise InstrumentError(
            f"the marker at {place} needs a printable name of 1 to {MAX_NAME_BYTES} bytes"
        )
    return name


def _is_good_name(name: str) -> bool:
    is_printable = {"Cc", "Cs"}.isdisjoint(map(unicodedata.category, name))
    return is_printable and 0 < len(name.encode()) <= MAX_NAME_BYTES
