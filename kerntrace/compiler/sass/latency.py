"""How many cycles must lie between instructions of fixed latency and those that depend on them.

NVIDIA does not publish these. The figures for probes' instructions are no shorter than distances at
which ptxas itself puts such pairs, and a test holds them to that.
"""

from __future__ import annotations

from kerntrace.compiler.sass.operands import FIXED_LATENCY, Meaning, registers

CYCLES_TO_RAISE = 2  # before a scoreboard can be waited for
LONGEST_IN_PROBES = 13

_ORDINARY, _CLOCK, _ACROSS_UNITS, _UNIFORM = 6, 8, LONGEST_IN_PROBES, 7
_READS_OPERANDS = 2
# Of the kernel's own instructions.
_LONGEST, _LONGEST_MATRIX = 15, 48
_PREDICATES, _UNIFORMS = registers("P") | registers("UP"), registers("UR")


def cycles_between(earlier: Meaning, later: Meaning) -> int:
    """For a probe's instruction, and any that follows it."""
    shared = earlier.writes & (later.reads | later.writes)
    if not shared:
        return _READS_OPERANDS if earlier.reads & later.writes else 0
    if shared & _UNIFORMS and later.operation not in FIXED_LATENCY:
        return _ACROSS_UNITS
    return _latency(earlier)


def _latency(meaning: Meaning) -> int:
    if meaning.writes & _PREDICATES or meaning.operation in ("R2UR", "UBMSK", "UPOPC", "VOTEU"):
        return _ACROSS_UNITS
    if meaning.writes & _UNIFORMS:
        return _UNIFORM
    return _CLOCK if meaning.operation == "CS2R" else _ORDINARY


def cycles_to_settle(meaning: Meaning) -> int:
    """After a probe's instruction, until any other may follow."""
    if meaning.writes & _UNIFORMS:
        return _ACROSS_UNITS
    return _latency(meaning) if meaning.writes else 0


def longest_latency(meaning: Meaning) -> int:
    """After any instruction, until it is done with its registers, or a scoreboard takes over."""
    is_matrix = meaning.operation.endswith("MMA") and meaning.operation in FIXED_LATENCY
    if is_matrix:
        return _LONGEST_MATRIX
    return _LONGEST if meaning.writes and meaning.operation in FIXED_LATENCY else _READS_OPERANDS
