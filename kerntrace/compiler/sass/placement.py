"""Turns a kernel's plan into code, to stand between its instructions."""

from __future__ import annotations

import itertools
from collections import defaultdict
from dataclasses import dataclass, field

from kerntrace.compiler.sass import loans, probes
from kerntrace.compiler.sass.assembler import Added, idle
from kerntrace.compiler.sass.encoding import RESULT, SOURCES, STALL, WAITS
from kerntrace.compiler.sass.flow import ControlFlow, conditions_of
from kerntrace.compiler.sass.latency import CYCLES_TO_BLOCK
from kerntrace.compiler.sass.operands import registers, understand
from kerntrace.compiler.sass.planning import Plan, Way
from kerntrace.compiler.sass.probe_text import Loan, WarpState
from kerntrace.compiler.sass.probes import ExitLoan, Prologue
from kerntrace.compiler.sass.usage import RegisterUsage
from kerntrace.compiler.sass.waits import Blocking, blocking_kind


@dataclass
class Placement:
    start: list[Added]
    probes: dict[Way, list[Added]] = field(default_factory=lambda: defaultdict(list))
    exits: dict[int, tuple[ExitLoan, str]] = field(default_factory=dict)  # and the branch to it
    # Scoreboards of probes' stores, for the kernel's own instructions to wait for.
    waits: dict[int, int] = field(default_factory=dict)
    blocking: set[int] = field(default_factory=set)  # the instructions of waits that are timed


def place_probes(
    flow: ControlFlow, usage: RegisterUsage, state: WarpState, plan: Plan, entry: Prologue
) -> Placement:
    placement = Placement(probes.start(state, entry))
    blocking = (each.within for each in plan.timed if isinstance(each, Blocking))
    placement.blocking.update(*blocking)
    if len(plan.timed) < len(plan.sites):  # a marker after a barrier must not run ahead of it
        placement.blocking.update(
            at for at, each in enumerate(flow.code) if blocking_kind(each.meaning)
        )
    exits = [
        at
        for at, each in enumerate(flow.code)
        if each.meaning.operation == "EXIT" and flow.reachable[at]
    ]
    ways = {way for way, steps in plan.steps.items() if steps} | {(at, None) for at in exits}
    open_stores = []
    for (at, source), steps in plan.steps.items():
        groups = [list(each) for _, each in itertools.groupby(steps, lambda step: step.loan)]
        is_last = source is None or (source == at - 1 and (at, None) not in ways)
        for group in groups:
            loan = group[0].loan
            leaves = is_last and group is groups[-1] and at not in exits and not loan.saved
            placement.probes[at, source] += probes.record(state, group, leaves_a_store=leaves)
            open_stores += [(at, loan)] if leaves else []
    shared = loans.free_at_exits(usage, exits)
    for at in exits:
        _add_exit(placement, usage, state, at, shared)
    for at, loan in open_stores:
        _await_store(placement, flow, at, loan)
    for (at, _), code in placement.probes.items():
        code[:0] = idle(_cycles_too_soon(code, usage, at, _cycles_to_block(placement, flow, at)))
    return placement


def _add_exit(
    placement: Placement, usage: RegisterUsage, state: WarpState, at: int, shared: ExitLoan
) -> None:
    instruction = usage.code[at]
    conditions = conditions_of(instruction.meaning)
    loan, predicate = loans.borrow_at_exit(usage, at, conditions, shared)
    is_plain = len(conditions) == 1
    placement.exits[at] = (
        loan,
        f"@{conditions[0]} BRA P{predicate}" if is_plain else f"@P{predicate} BRA",
    )
    # Its own waits may be for its conditions. Its last lanes may then take any register.
    placement.probes[at, None] += idle(usage.unsettled_cycles(at)) + idle(
        0, WAITS.of(instruction.word)
    )
    placement.probes[at, None] += probes.leave(state, conditions, predicate)


def _await_store(placement: Placement, flow: ControlFlow, start: int, loan: Loan) -> None:
    """A store takes some twenty cycles to read its registers, and the kernel goes on meanwhile."""
    board, borrowed = 1 << loan.scoreboard, registers("R", loan.pair, 2)
    borrowed |= 0 if loan.third is None else registers("R", loan.third, 1)
    for at in range(start, len(flow.code)):
        ways = [(at, at - 1), (at, None)] if at > start else []
        if code := next(filter(None, map(placement.probes.get, ways)), None):
            code[0] = code[0]._replace(word=WAITS.put(code[0].word, WAITS.of(code[0].word) | board))
            return
        word, meaning = flow.code[at].word, flow.code[at].meaning
        # Once the kernel has raised that scoreboard too, the wait would be for the kernel's work.
        is_raised = loan.scoreboard in (RESULT.of(word), SOURCES.of(word))
        if is_raised or meaning.writes & borrowed or meaning.operation in loans.TURNS:
            placement.waits[at] = board
            return


def _cycles_to_block(placement: Placement, flow: ControlFlow, at: int) -> int:
    """Until a barrier just before has stopped the warp."""
    cycles = CYCLES_TO_BLOCK
    while cycles > 0 and (at := at - 1) >= 0:
        cycles -= max(STALL.of(flow.code[at].word), 1)
        if at in placement.blocking:
            return cycles
    return 0


def _cycles_too_soon(code: list[Added], usage: RegisterUsage, at: int, to_block: int) -> int:
    """A probe waits only for those of the kernel's instructions that it would clash with."""
    now = needed = 0
    for each in code:
        meaning = understand(each.text)
        touched = meaning.reads | meaning.writes
        needed = max(needed, usage.unsettled_cycles(at, touched, waits=WAITS.of(each.word)) - now)
        if meaning.operation == "CS2R":
            needed = max(needed, to_block - now)
        now += STALL.of(each.word)
    return needed
