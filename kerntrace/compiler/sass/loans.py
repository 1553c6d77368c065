"""Chooses the registers and the scoreboard that a probe borrows from its kernel."""

from __future__ import annotations

from collections.abc import Iterable

from kerntrace.compiler.sass.encoding import ALL_SCOREBOARDS, RESULT, SCOREBOARDS, SOURCES
from kerntrace.compiler.sass.operands import numbers_in, operations, registers
from kerntrace.compiler.sass.probe_text import Loan, WarpState
from kerntrace.compiler.sass.probes import AMPLE_EXIT_PAIRS, ExitLoan
from kerntrace.compiler.sass.usage import RegisterUsage
from kerntrace.errors import DeclinedError

# After one of these may come another instruction than the next, other lanes, or fewer registers.
TURNS = operations("BPT BRA BREAK BRX BSYNC CALL EXIT NANOSLEEP RET USETMAXREG WARPSYNC YIELD")
_EVEN = int("01" * 127, 2)
_STORE_REACH = 16  # instructions, by when a probe's store has as a rule read its registers


def choose_state(taken: int) -> WarpState:
    """From the top, among uniform registers that nothing names. ptxas always leaves five.

    One that is merely dead would not do, since the parts of a split warp share them.
    """
    free = list(numbers_in("UR", ~taken))[::-1]
    pairs = [each for each in free if each % 2 == 0 and each + 1 in free]
    singles = [each for each in free if each & ~1 not in pairs[:2]]
    if len(pairs) >= 2 and len(singles) >= 4:
        return WarpState(pairs[0], singles[0], singles[1], singles[2], pairs[1], singles[3], False)
    singles = [each for each in free if each & ~1 not in pairs[:1]][:3]
    if not pairs or len(singles) < 3:
        raise DeclinedError("it leaves too few uniform registers for the probes")
    used = {each & ~1 for each in (pairs[0], *singles)}
    row, mask, *_ = (each for each in numbers_in("UR", -1) if each % 2 == 0 and each not in used)
    return WarpState(pairs[0], singles[0], singles[1], singles[2], row, mask, True)


def _lowest_pair(among: int) -> int | None:
    return next(numbers_in("R", among & among >> 1 & _EVEN), None)


def borrow(usage: RegisterUsage, at: int, slow: int, awaited: int = 0) -> Loan | None:
    """A probe waits for its scoreboard. So it takes none of the `slow` ones, unless the kernel is
    about to wait for that anyway: it would be timing a load of the kernel's."""
    boards = [each for each in range(SCOREBOARDS) if (~slow | awaited) >> each & 1]
    if not boards:
        return None
    # One that holds no register is most likely down already.
    soon_written, soon_raised = 0, set[int]()
    for instruction in usage.code[at : at + _STORE_REACH]:
        soon_written |= instruction.meaning.writes
        soon_raised |= {RESULT.of(instruction.word), SOURCES.of(instruction.word)}
    held = usage.held(at)
    board = min(boards, key=lambda each: (usage.held(at, 1 << each) != held, each in soon_raised))
    for waits in (0, ALL_SCOREBOARDS & ~slow):
        still = registers("R") & ~usage.held(at, waits)
        free = still & ~usage.live[at]
        for among in (free & ~usage.unsettled(at) & ~soon_written, free & ~soon_written, free):
            if (pair := _lowest_pair(among)) is not None:
                third = next(numbers_in("R", among & ~registers("R", pair, 2)), None)
                return Loan(pair, board, waits=waits, third=third)
        # Otherwise, a pair's live values make way, into free registers elsewhere.
        half_free = still & ((free & _EVEN) << 1 | free >> 1 & _EVEN)
        pair = _lowest_pair(free | half_free) if half_free else _lowest_pair(still)
        if pair is not None:
            both = registers("R", pair, 2)
            live, spares = list(numbers_in("R", both & ~free)), list(numbers_in("R", free & ~both))
            if len(spares) >= len(live):
                return Loan(pair, board, tuple(zip(live, spares, strict=False)), waits)
    single = next(numbers_in("R", free), None)
    return None if single is None else Loan(single, board, waits=waits, is_single=True)


def with_third(usage: RegisterUsage, at: int, loan: Loan) -> Loan | None:
    """The same pair and one more register, if all three are free."""
    taken = usage.held(at, loan.waits) | usage.live[at] | registers("R", loan.pair, 2)
    third = next(numbers_in("R", ~taken), None) if loan.third is None else loan.third
    return None if third is None or loan.saved or loan.is_single else loan._replace(third=third)


def free_at_exits(usage: RegisterUsage, exits: Iterable[int]) -> ExitLoan:
    """The last lanes' values are all dead, and their probe waits for every scoreboard."""
    free = registers("R") | registers("P")
    for at in exits:
        free &= ~usage.held(at, ALL_SCOREBOARDS)
    pairs = tuple(numbers_in("R", free & free >> 1 & _EVEN))
    return ExitLoan(pairs[:AMPLE_EXIT_PAIRS], tuple(numbers_in("P", free))[:2])


def borrow_at_exit(
    usage: RegisterUsage, at: int, conditions: list[str], shared: ExitLoan
) -> tuple[ExitLoan, int]:
    """And a predicate to branch by. Exits that take the `shared` loan share one probe."""
    loan = shared if shared.is_ample else free_at_exits(usage, [at])
    needed = usage.live[at] if len(conditions) > 1 else usage.code[at].meaning.reads
    predicate = next(numbers_in("P", ~usage.held(at) & ~needed), None)
    if not loan.pairs or predicate is None:
        raise DeclinedError("no register or predicate is free at one of its exits")
    return loan, predicate
