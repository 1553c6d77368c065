"""Gives front ends' markers the form that kerntrace.cuh makes under plain nvcc."""

from __future__ import annotations

from kerntrace.common.text import encode
from kerntrace.compiler.ptx.markers import Operand, read_markers
from kerntrace.compiler.ptx.reader import Edit, Module, apply_edits
from kerntrace.compiler.sass.markers import CARRIER, FRONT_END_SITE, KEEP, TYPES, pieces_of
from kerntrace.recording.sites import PayloadType, Site

_DECLARATIONS = (
    "\n.reg .b32 kt_zero, kt_nought, kt_at, kt_payload<2>, kt_kept<2>; .reg .pred kt_never;\n"
)
_STORE = (
    "mov.u32 kt_zero, %nsmid; and.b32 kt_nought, kt_zero, 0xffff0000; "
    "and.b32 kt_zero, kt_zero, 0xfffe0000; xor.b32 kt_at, {word}, kt_zero; "
    "setp.lt.u32 kt_never, kt_at, kt_nought; @kt_never st.volatile.shared.u32 [kt_at+{offset}], 0; "
)


def with_pmevents(module: Module) -> str:
    """A module without markers stays as it is."""
    edits, described = [], dict[bytes, None]()
    for function in module.functions:
        if markers := read_markers(module, function):
            edits.append(Edit(function.open_brace + 1, function.open_brace + 1, _DECLARATIONS))
        for index, marker in markers.items():
            if isinstance(marker, Site):
                described[description_of(marker)] = None
                code = _pieces(marker)
            elif marker.is_payload:
                code = _hold(marker, "kt_payload")
            else:
                code = _hold(marker, "kt_kept") + _stores("kt_kept", marker.type, KEEP)
            statement = function.statements[index]
            edits.append(Edit(statement.start, statement.end, code))
    if data := b"".join(described):
        variable = f"\n.visible .global .b8 kerntrace_sites[] = {_initialiser(data)};\n"
        edits.append(Edit(module.header_end, module.header_end, variable))
    return apply_edits(module.text, edits)


def inline_marker(site: Site, operand: str = "") -> str:
    """The PTX for one marker. Some variable of its module must hold `description_of(site)`."""
    if not site.payload:
        return _pieces(site)
    payload = _hold(Operand(True, site.payload, operand), "kt_payload")
    return f"{{{_DECLARATIONS}{payload}{_pieces(site)} }}"


def described_marker(site: Site) -> str:
    """The PTX for a marker with no payload, which declares its own description."""
    variable = f".global .b8 {FRONT_END_SITE}[] = {_initialiser(description_of(site))};"
    return f"{{ {variable} {_pieces(site)} }}"


def description_of(site: Site) -> bytes:
    plus = "+" if site.payload else ""
    return encode(f"\1kerntrace {site.kind.value}{plus} {site.line}\0{site.name}\0{site.file}\0")


def _initialiser(data: bytes) -> str:
    return f"{{{', '.join(map(str, data))}}}"


def _pieces(site: Site) -> str:
    first, second = pieces_of(description_of(site))
    return f"pmevent.mask {first}; {_carry(site.payload)}pmevent.mask {second};"


def _hold(operand: Operand, name: str) -> str:
    into = f"b64 {{{name}0, {name}1}}" if operand.type.records == 2 else f"b32 {name}0"
    return f"mov.{into}, {operand.register}; "


def _carry(payload: PayloadType | None) -> str:
    return _stores("kt_payload", payload, CARRIER + 4 * TYPES.index(payload)) if payload else ""


def _stores(name: str, kind: PayloadType, offset: int) -> str:
    return "".join(_STORE.format(word=f"{name}{at}", offset=offset) for at in range(kind.records))
