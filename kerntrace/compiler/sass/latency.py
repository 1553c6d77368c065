"""How many cycles must lie between instructions of fixed latency and those that depend on them.

NVIDIA does not publish these. The figures for probes' instructions are no shorter than distances at
which ptxas itself puts such pairs, and a test holds them to that.
"""

from __future__ import annotations

from kerntrace.compiler.sass.operands import FIXED_LATENCY, Meaning, registers

CYCLES_TO_RAISE = 2  # before a scoreboard can be waited for
CYCLES_TO_BLOCK = 6  # before a barrier stops its warp
LONGEST_IN_PROBES = 13

_ORDINARY, _CLOCK, _ACROSS_UNITS = 5, 8, LONGEST_IN_PROBES
_TO_UNIFORM, _TO_ORDINARY, _TO_MEMORY = 4, 6, 9  # from the uniform unit
_READS_OPERANDS = 2
# The uniform unit reads its operands late, and these write into its registers early.
_EARLY_WRITERS, _READS_UNIFORMS, _WRITES_UNIFORMS = ("R2UR", "S2UR", "ULDC", "VOTEU"), 5, 10
# Of the kernel's own instructions.
_LONGEST, _LONGEST_MATRIX = 15, 48
_PREDICATES, _UNIFORMS = registers("P") | registers("UP"), registers("UR")


def cycles_between(earlier: Meaning, later: Meaning) -> int:
    """For a probe's instruction, and any that follows it."""
    is_early = later.operation in _EARLY_WRITERS
    cycles = _READS_OPERANDS if earlier.reads & later.writes else 0
    if is_early and earlier.reads & later.writes & _UNIFORMS:
        cycles = _READS_UNIFORMS
    if is_early and earlier.writes & later.writes:
        cycles = _WRITES_UNIFORMS
    if earlier.writes & (later.reads | later.writes):
        cycles = max(cycles, _latency(earlier, later))
    if earlier.operation.startswith("U") and later.operation.startswith("U"):
        cycles = max(cycles, _READS_OPERANDS)
    return cycles


def _latency(earlier: Meaning, later: Meaning | None) -> int:
    if earlier.writes & _PREDICATES or earlier.operation in ("R2UR", "UBMSK", "UPOPC"):
        return _ACROSS_UNITS
    if earlier.writes & _UNIFORMS:
        if later is None:
            return _WRITES_UNIFORMS
        if later.operation not in FIXED_LATENCY:
            return _ACROSS_UNITS if earlier.operation == "UIMAD" else _TO_MEMORY
        return _TO_UNIFORM if later.operation.startswith("U") else _TO_ORDINARY
    if earlier.operation == "CS2R":
        return _CLOCK
    is_overwritten = later is None or earlier.writes & later.writes & ~later.reads
    return _ORDINARY + bool(is_overwritten or (later and later.operation == "R2UR"))


def cycles_to_settle(meaning: Meaning) -> int:
    """After a probe's instruction, until any other may follow."""
    if meaning.writes:
        return _latency(meaning, None)
    return _READS_UNIFORMS if meaning.reads & _UNIFORMS else 0


def longest_latency(meaning: Meaning) -> int:
    """After any instruction, until it is done with its registers, or a scoreboard takes over."""
    is_matrix = meaning.operation.endswith("MMA") and meaning.operation in FIXED_LATENCY
    if is_matrix:
        return _LONGEST_MATRIX
    return _LONGEST if meaning.writes and meaning.operation in FIXED_LATENCY else _READS_OPERANDS
