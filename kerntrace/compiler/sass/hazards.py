"""Looks for any way in which a run of added instructions could disturb the kernel, or itself."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from kerntrace.compiler.sass.encoding import (
    RESULT,
    SCOREBOARDS,
    SOURCES,
    STALL,
    WAITS,
)
from kerntrace.compiler.sass.flow import conditions_of
from kerntrace.compiler.sass.latency import (
    CYCLES_TO_RAISE,
    LONGEST_IN_PROBES,
    cycles_between,
    cycles_to_settle,
    needs_scoreboard,
    read_late,
)
from kerntrace.compiler.sass.listing import Instruction
from kerntrace.compiler.sass.loans import TURNS
from kerntrace.compiler.sass.operands import FIXED_LATENCY, Meaning, registers, spelled
from kerntrace.compiler.sass.usage import RegisterUsage

_UNIFORMS = registers("UR") | registers("UP")


def find_hazard(
    path: Sequence[Instruction],
    usage: RegisterUsage,
    at: int,
    kernels_own: int,
    ahead: Iterable[tuple[Instruction, bool]] | None,
) -> str | None:
    """The path leads to the kernel's instruction `at`, unless nothing is ahead, and the warp ends.

    `ahead` has what follows in the copy, and whether each is the kernel's own.
    """
    is_last = ahead is None
    return (
        _too_soon(path, is_last)
        or _unawaited(path, ahead)
        or _in_use(path, usage, at, kernels_own)
        or (None if is_last else _lost_values(path, usage.live[at], usage.code[at].meaning))
    )


def _too_soon(path: Sequence[Instruction], is_last: bool) -> str | None:
    now, recent = 0, list[tuple[int, Meaning]]()
    for each in path:
        recent = [(at, earlier) for at, earlier in recent if now - at < LONGEST_IN_PROBES]
        if any(now - at < cycles_between(earlier, each.meaning) for at, earlier in recent):
            return f"`{each.text}` comes too soon"
        is_fixed = each.meaning.operation in FIXED_LATENCY
        recent.append((now, each.meaning if is_fixed else each.meaning._replace(writes=0)))
        now += STALL.of(each.word)
    if not is_last and any(now - at < cycles_to_settle(earlier) for at, earlier in recent):
        return "the kernel goes on too soon"
    return None


def _unawaited(
    path: Sequence[Instruction], ahead: Iterable[tuple[Instruction, bool]] | None
) -> str | None:
    now, under_way = 0, list[tuple[int, int, Meaning]]()
    for each in path:
        meaning, waits = each.meaning, WAITS.of(each.word)
        under_way = [
            (at, board, earlier)
            for at, board, earlier in under_way
            if not (waits >> board & 1 and now - at >= CYCLES_TO_RAISE)
        ]
        for _, _, earlier in under_way:
            if (
                earlier.writes & meaning.reads
                or (read_late(earlier) | earlier.writes) & meaning.writes
            ):
                return f"`{each.text}` does not wait for a scoreboard"
        if needs_scoreboard(meaning):
            board = (RESULT if meaning.writes else SOURCES).of(each.word)
            under_way.append((now, min(board, SCOREBOARDS), meaning))
        now += STALL.of(each.word)
    if ahead is None:
        return None
    # A store may go on reading its registers until something writes them, within a straight line.
    for each, is_own in ahead if under_way else ():
        waits = WAITS.of(each.word)
        under_way = [
            (at, board, earlier)
            for at, board, earlier in under_way
            if not (waits >> board & 1 and now - at >= CYCLES_TO_RAISE)
        ]
        is_in_the_way = any(
            earlier.writes or earlier.reads & each.meaning.writes for _, _, earlier in under_way
        )
        is_harmless = is_own or each.text == "NOP"
        if not (under_way and is_harmless) or is_in_the_way or each.meaning.operation in TURNS:
            break
        now += STALL.of(each.word)
    return "the kernel goes on with a probe under way" if under_way else None


def _in_use(
    path: Sequence[Instruction], usage: RegisterUsage, at: int, kernels_own: int
) -> str | None:
    now = awaited = 0
    own_waits, own_reads = WAITS.of(usage.code[at].word), usage.code[at].meaning.reads
    for each in path:
        meaning, waits = each.meaning, WAITS.of(each.word)
        awaited |= waits
        if clash := meaning.writes & _UNIFORMS & kernels_own:
            return f"`{each.text}` takes the kernel's {spelled(clash)}"
        # The kernel's instruction reads its own conditions and operands at this very point.
        is_as_ready = not own_waits & ~awaited
        readable = own_reads & ~meaning.writes if is_as_ready else 0
        touched = (meaning.reads | meaning.writes) & ~_UNIFORMS
        if now < usage.unsettled_cycles(at, meaning.reads | meaning.writes, waits):
            return f"`{each.text}` comes before the kernel's results have settled"
        if touched and (clash := touched & usage.held(at, awaited) & ~readable):
            return f"`{each.text}` touches {spelled(clash)}, which is in use or absent"
        now += STALL.of(each.word)
    return None


def _lost_values(path: Sequence[Instruction], live: int, following: Meaning) -> str | None:
    """A register may lend its place if a MOV puts its value back, or if its lanes now exit."""
    exiting = conditions_of(following) if following.operation == "EXIT" else []
    holds: dict[int, int] = {}  # for each register that has changed, whose value it has, if any
    for meaning in (each.meaning for each in path):
        if [meaning.guard] == exiting and not meaning.writes & following.reads:
            continue
        is_copy = meaning.operation == "MOV" and not meaning.guard
        value = holds.get(meaning.reads, meaning.reads) if is_copy else 0
        written = meaning.writes
        while written:
            holds[written & -written], written = value, written & written - 1
    lost = sum(register for register, value in holds.items() if value != register) & live
    return f"it overwrites {spelled(lost)}, which is live" if lost else None
