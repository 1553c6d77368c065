"""Which registers an instruction reads and writes, worked out from nvdisasm's text.

A set of registers is an integer with a bit for each. The tests compare these sets with the ones in
nvdisasm's own life ranges, which are far too slow to print for a real kernel.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

from kerntrace.errors import DeclinedError

_FILES = {"R": (0, 255), "UR": (256, 63), "P": (320, 7), "UP": (328, 7)}  # first bit, registers
REGISTER_BITS = 336

_REGISTER = re.compile(r"(?<![\w.])(U?[RP])(\d+)(\.64|\.U32)?")
_PREDICATE = re.compile(r"!?U?P[\dT]$")
_SHAPE = re.compile(r"(\d+)x(\d+)x(\d+)")


def operations(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These take a fixed number of cycles. Any other may use its registers long after it is issued.
FIXED_LATENCY = operations(
    """BMSK CS2R DADD DFMA DMUL DSETP ELECT F2FP F2IP FADD FFMA FMNMX FMUL FSEL FSET FSETP FSWZADD
    HADD2 HFMA2 HMNMX2 HMUL2 HSET2 HSETP2 I2FP I2I I2IP IABS IADD3 IDP IMAD IMNMX ISETP LEA LEPC
    LOP3 MOV P2R PLOP3 PRMT R2P R2UR SEL SGXT SHF VABSDIFF VABSDIFF4 VIADD VIADDMNMX VIMNMX VIMNMX3
    VOTE BMMA HMMA IMMA
    UBMSK UBREV UFLO UIADD3 UIMAD UISETP ULDC ULEA ULOP3 UMOV UP2UR UPLOP3 UPOPC UPRMT UR2UP USEL
    USGXT USHF VOTEU
    BPT BRA BREAK BRX BSSY BSYNC CALL ENDCOLLECTIVE EXIT NOP PMTRIG RET WARPSYNC YIELD"""
)
WARPGROUP_MMA = operations("BGMMA HGMMA IGMMA QGMMA")
_GIVES_NOTHING = operations(
    """ACQBULK ARRIVES BAR BPT BRA BREAK BRX BSSY BSYNC CALL CCTL CGAERRBAR DEPBAR ENDCOLLECTIVE
    ERRBAR EXIT FENCE LDGDEPBAR LDGSTS MEMBAR NANOSLEEP NOP PMTRIG PREEXIT RED REDAS REDG RET ST
    STAS STG STL STS STSM UBLKCP UBLKPF UBLKRED UCGABAR_ARV UCGABAR_WAIT UTMACCTL UTMACMDFLUSH
    UTMALDG UTMAPF UTMAREDG UTMASTG WARPGROUP WARPSYNC YIELD"""
)
_GIVES_TWO_PREDICATES = operations("DSETP FSETP HSETP2 ISETP PLOP3 UISETP UPLOP3")
_GIVES_ALL_BUT_THE_LAST = operations("ELECT VOTE VOTEU USETMAXREG")
_GIVES_THE_FIRST = operations("BMOV FCHK R2P SYNCS UR2UP")
_MOVES_DATA = operations(
    """ATOM ATOMG ATOMS LD LDC LDG LDGMC LDL LDS RED REDAS REDG ST STAS STG STL STS ULDC"""
)
# Their operands' widths are not worked out: each is taken to be as wide as any can be.
TEXTURES = operations("SUATOM SULD SURED SUST TEX TLD TLD4 TMML TXD TXQ")
_KNOWN = (
    FIXED_LATENCY
    | TEXTURES
    | WARPGROUP_MMA
    | _GIVES_NOTHING
    | _GIVES_ALL_BUT_THE_LAST
    | _GIVES_THE_FIRST
    | _MOVES_DATA
    | operations(
        "B2R BREV DMMA F2F F2I FLO FRND I2F LDSM MATCH MOVM MUFU POPC QSPC REDUX S2R S2UR SHFL"
    )
)


def registers(file: str, first: int = 0, count: int | None = None) -> int:
    """A run of one file's registers; by default, to its end."""
    bit, size = _FILES[file]
    last = size if count is None else min(first + count, size)
    return (1 << max(last - first, 0)) - 1 << bit + first


def numbers_in(file: str, chosen: int) -> Iterator[int]:
    bit, size = _FILES[file]
    return (number for number in range(size) if chosen >> bit + number & 1)


def spelled(chosen: int) -> str:
    return ", ".join(f"{file}{number}" for file in _FILES for number in numbers_in(file, chosen))


class Meaning(NamedTuple):
    guard: str  # such as `!P0`, or empty
    operation: str
    modifiers: tuple[str, ...]
    operands: tuple[str, ...]
    sources: int  # what its operands read
    reads: int  # and its guard too, which is read at once
    writes: int
    overwrites: int  # those of `writes` of whose old value nothing is left


@functools.lru_cache(maxsize=1 << 16)
def understand(text: str) -> Meaning:
    guard, rest = text[1:].split(None, 1) if text.startswith("@") else ("", text)
    opcode, _, rest = rest.partition(" ")
    operation, *modifiers = opcode.split(".")
    if operation not in _KNOWN:
        raise DeclinedError(f"kerntrace does not know the instruction {opcode}")
    operands = [each.strip() for each in rest.split(",") if each]
    if operation in TEXTURES:
        named = 0
        for each in operands:
            named |= _named_in(each, 1 if _PREDICATE.match(each) else 4)
        return Meaning(
            guard,
            operation,
            tuple(modifiers),
            tuple(operands),
            named,
            named | _named_in(guard, 1),
            named,
            0,
        )
    outputs = _count_outputs(operation, operands)
    widths = iter(_widths(operation, modifiers, operands))
    sources = writes = 0
    for place, operand in enumerate(operands):
        if _PREDICATE.match(operand):
            named = _named_in(operand, 1)
        elif operand in ("PR", "UPR"):
            named = _chosen_predicates(operand[:-1], operands[-1])
        elif "[" in operand:
            named = _in_address(operand, operation, modifiers, place)
        else:
            named = _named_in(operand, next(widths, 1))
        if place < outputs:
            writes |= named
        else:
            sources |= named
    is_partial = guard or operation in ("R2P", "UR2UP") or operation in WARPGROUP_MMA
    overwrites = 0 if is_partial else writes
    reads = sources | _named_in(guard, 1)
    return Meaning(
        guard, operation, tuple(modifiers), tuple(operands), sources, reads, writes, overwrites
    )


def _named_in(operand: str, width: int) -> int:
    named = 0
    for file, number, _ in _REGISTER.findall(operand):
        named |= registers(file, int(number), width)
    return named


def _chosen_predicates(file: str, mask: str) -> int:
    chosen = int(mask, 16) if mask.startswith("0x") else -1
    return registers(file) & chosen << _FILES[file][0]


def _count_outputs(operation: str, operands: list[str]) -> int:
    if operation in _GIVES_NOTHING:
        return 0
    if operation in _GIVES_TWO_PREDICATES:
        return 2
    if operation in _GIVES_THE_FIRST:
        return 1
    if operation in _GIVES_ALL_BUT_THE_LAST:
        return len(operands) - 1
    # One value, with any predicates on either side of it.
    values = [place for place, each in enumerate(operands) if not _PREDICATE.match(each)]
    return values[1] if len(values) > 1 else len(operands)


def _in_address(operand: str, operation: str, modifiers: list[str], place: int) -> int:
    named = 0
    for prefix, inside in re.findall(r"(\w*)\[([^]]*)\]", operand):
        for file, number, suffix in _REGISTER.findall(inside):
            if prefix == "gdesc":
                width = 4
            elif operation.startswith(("UTMA", "UBLK")) and not prefix:
                width = _bulk_width(operation, modifiers, place)
            elif suffix:
                width = 2 if suffix == ".64" else 1
            else:
                is_shared = operation == "LDGSTS" and not place
                is_wide = "E" in modifiers or operation in ("STAS", "REDAS")
                width = 2 if prefix == "desc" or (is_wide and not is_shared) else 1
            named |= registers(file, int(number), width)
    return named


def _bulk_width(operation: str, modifiers: list[str], place: int) -> int:
    """A tensor's first operand has the place in shared memory, the barrier and the coordinates."""
    dimensions = [int(each[0]) for each in modifiers if re.fullmatch(r"\dD", each)]
    if place or not dimensions:
        return 2
    return dimensions[0] + (1 if operation in ("UTMASTG", "UTMAREDG") else 2)


def _widths(operation: str, modifiers: list[str], operands: list[str]) -> list[int]:
    """How many registers each operand takes, of those that are neither predicate nor address."""
    if operation in _MOVES_DATA:
        return [_data_width(modifiers)] * 3
    if operation in ("DADD", "DFMA", "DMUL", "DSETP", "LEPC", "CALL", "RET", "BRX"):
        return [2] * 4
    if operation in ("IMAD", "UIMAD"):
        return [2, 1, 1, 2] if "WIDE" in modifiers else [1, 1, 1, 2 if "HI" in modifiers else 1]
    if operation in ("F2F", "F2I", "I2F", "FRND"):
        return _conversion_widths(operation, modifiers)
    if operation in ("LDSM", "STSM"):
        return [int(modifiers[-1]) if modifiers[-1] in ("2", "4") else 1]
    if operation == "CS2R":
        return [1 if "32" in modifiers else 2]
    if operation == "MATCH":
        return [1, 2 if "U64" in modifiers else 1]
    if operation == "SYNCS":
        return _mbarrier_widths(modifiers)
    if (operation == "BMOV" and "32" not in modifiers) or (operation, modifiers) == (
        "UIADD3",
        ["64"],
    ):
        return [2] * 4
    if operation.endswith("MMA"):
        return _matrix_widths(operation, modifiers, operands)
    if {"64", "128", "WIDE"} & set(modifiers) and operation != "LDGSTS":
        raise DeclinedError(f"kerntrace does not know the widths of {operation}.{modifiers[0]}")
    return []


def _data_width(modifiers: list[str]) -> int:
    for each in modifiers:
        if found := re.fullmatch(r"(?:B?[FSU])?(16|32|64|128)(?:x(\d))?", each):
            return max(int(found[1]) * int(found[2] or 1) // 32, 1)
    return 1


def _conversion_widths(operation: str, modifiers: list[str]) -> list[int]:
    floats = [2 if each == "F64" else 1 for each in modifiers if re.fullmatch(r"B?F\d+", each)]
    real, whole = (floats or [1])[0], 2 if {"S64", "U64"} & set(modifiers) else 1
    if operation == "F2F":
        return [real, (floats or [1])[-1]]
    return {"F2I": [whole, real], "I2F": [real, whole], "FRND": [real, real]}[operation]


def _mbarrier_widths(modifiers: list[str]) -> list[int]:
    if "EXCH" in modifiers:
        return [2, 2]
    return [1] if "PHASECHK" in modifiers else [2, 1]


def _matrix_widths(operation: str, modifiers: list[str], operands: list[str]) -> list[int]:
    """The result, the factors that are in registers, and the addend."""
    kinds = [each for each in modifiers if re.fullmatch(r"[BT]?F\d+|[SU]\d+|E\dM\d", each)]
    is_half = kinds[:1] == ["F16"]
    shape = next((each for each in modifiers if each[0].isdecimal()), "")
    if operation in WARPGROUP_MMA and (sizes := _SHAPE.fullmatch(shape)):
        result = int(sizes[2]) // (4 if is_half else 2)
        return [result, result] if "[" in operands[1] else [result, 4, result]
    if not (sizes := re.fullmatch(r"(8|16)x?8x?(\d+)", shape)):
        raise DeclinedError(f"kerntrace does not know the shape of {operation}.{shape}")
    rows, depth = int(sizes[1]), int(sizes[2])
    narrow = 4 if {"S4", "U4"} & set(kinds) else 8
    bits = {"DMMA": 64, "BMMA": 1, "IMMA": narrow}.get(operation, 32 if "TF32" in kinds else 16)
    result = rows * 8 * (64 if operation == "DMMA" else 16 if is_half else 32) // 1024
    first = rows * depth * bits // (2048 if "SP" in modifiers else 1024)
    return [result, first, depth * 8 * bits // 1024, result]
