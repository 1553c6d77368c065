"""How many cycles must lie between instructions of fixed latency and those that depend on them.

NVIDIA does not publish these. benchmarks/hazards.py measures them for probes' instructions, and a
test holds these figures to what it found.
"""

from __future__ import annotations

from kerntrace.compiler.sass.operands import FIXED_LATENCY, Meaning, registers

CYCLES_TO_RAISE = 2  # before a scoreboard can be waited for
CYCLES_TO_BLOCK = 6  # before a barrier stops its warp
LONGEST_IN_PROBES = 13

_ORDINARY, _CLOCK, _ACROSS_UNITS = 5, 7, LONGEST_IN_PROBES
_TO_UNIFORM, _TO_ORDINARY, _TO_MEMORY = 4, 6, 9  # from the uniform unit
_READS_OPERANDS = 2
# The uniform unit reads and writes its registers late, and these write into them at once.
_EARLY_WRITERS, _READS_UNIFORMS, _WRITES_UNIFORMS = ("ULDC", "UMOV", "VOTEU"), 4, 7
# Of the kernel's own instructions.
_LONGEST, LONGEST_MATRIX = 15, 48
_PREDICATES, _UNIFORMS = registers("P") | registers("UP"), registers("UR")


def cycles_between(earlier: Meaning, later: Meaning) -> int:
    """For a probe's instruction, and any that follows it."""
    if earlier.operation == "BAR":
        return CYCLES_TO_BLOCK
    is_early = later.operation in _EARLY_WRITERS
    if not earlier.writes & (later.reads | later.writes):
        if not earlier.reads & later.writes:
            return 0
        return _READS_UNIFORMS if is_early else _READS_OPERANDS
    if earlier.writes & _PREDICATES or earlier.operation == "R2UR":
        return _ACROSS_UNITS
    if not earlier.writes & _UNIFORMS:
        return _CLOCK if earlier.operation == "CS2R" else _ORDINARY
    if later.operation not in FIXED_LATENCY:
        return _TO_MEMORY
    if is_early:
        return _WRITES_UNIFORMS
    return _TO_UNIFORM if later.operation.startswith("U") else _TO_ORDINARY


def cycles_to_settle(meaning: Meaning) -> int:
    """After a probe's instruction, until any other may follow."""
    if meaning.writes & _PREDICATES or meaning.operation == "R2UR":
        return _ACROSS_UNITS
    if meaning.writes & _UNIFORMS:
        return _TO_MEMORY
    return _CLOCK if meaning.operation == "CS2R" else _ORDINARY + 1 if meaning.writes else 0


def needs_scoreboard(meaning: Meaning) -> bool:
    """For a probe's instruction. As in ptxas's code, a barrier has none."""
    return meaning.operation not in FIXED_LATENCY and meaning.operation != "BAR"


def read_late(meaning: Meaning) -> int:
    """What a probe's load or store may read long after it is issued: not its uniform address."""
    return meaning.reads & ~_UNIFORMS


def busy_cycles(meaning: Meaning) -> list[tuple[int, int]]:
    """For any instruction: how long it may use which registers, unless a scoreboard takes over."""
    if meaning.operation not in FIXED_LATENCY:
        return [(_READS_OPERANDS, meaning.reads | meaning.writes)]
    if meaning.operation.endswith("MMA"):
        return [(LONGEST_MATRIX, meaning.reads | meaning.writes)]
    return [(_LONGEST, meaning.writes), (_READS_UNIFORMS, meaning.reads)]
