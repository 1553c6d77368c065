"""Finds the kernels whose blocks may wait for each other, so that all must fit on the GPU at once.

Such a block spins: in a loop, it reads memory that another block can write, and branches on what
it read. This looks for that, and errs towards finding it, which at worst costs some spills.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable

from kerntrace.compiler.ptx.calls import CallGraph
from kerntrace.compiler.ptx.flow import Flow
from kerntrace.compiler.ptx.reader import Function, Module, Statement

_READ = re.compile(r"(?:ld|atom|multimem\.ld_reduce)\b")
_OWN_MEMORY = re.compile(r"\.(?:shared|local|param|const|nc)\b")
# A plain load would be served from L1 for ever, unless one of the second kind comes between.
_COHERENT = re.compile(r"^(?:atom|multimem)\b|\.(?:volatile|relaxed|acquire|mmio|cg|cv)\b")
_REFRESHES = re.compile(r"(?:membar|nanosleep|fence\.(?!proxy|mbarrier_init))")
_WORD = re.compile(r"(?<![\w$.])[%A-Za-z_$][\w$]*")
_MEMORY = "[memory]"  # stands for all of the block's own, through which a value can travel too


def kernels_that_spin(module: Module) -> set[str]:
    calls = CallGraph(module)
    polling = calls.with_callers(
        {each.name for each in module.functions if any(map(_is_poll, each.instructions))}
    )

    def calls_a_poll(statement: Statement) -> bool:
        return statement.operation == "call" and not polling.isdisjoint(calls.callees(statement))

    return calls.with_callers(
        {each.name for each in module.functions if _spins(each, calls_a_poll)}
    )


def _reads_others(statement: Statement) -> bool:
    return bool(_READ.match(statement.opcode)) and not _OWN_MEMORY.search(statement.opcode)


def _is_poll(statement: Statement) -> bool:
    return _reads_others(statement) and bool(_COHERENT.search(statement.opcode))


def _spins(function: Function, calls_a_poll: Callable[[Statement], bool]) -> bool:
    for body in Flow(function).outer_loops():
        loop = [each for each in function.statements[body.start : body.stop] if each.opcode]
        if any(map(calls_a_poll, loop)):
            return True
        is_refreshed = any(_REFRESHES.match(each.opcode) for each in loop)
        polls = list(filter(_reads_others if is_refreshed else _is_poll, loop))
        if polls and _decide_a_branch(polls, loop):
            return True
    return False


def _decide_a_branch(polls: list[Statement], loop: list[Statement]) -> bool:
    users = defaultdict(list)
    for statement in loop:
        for name in _sides(statement)[1]:
            users[name].append(statement)
    waiting = [name for poll in polls for name in _sides(poll)[0]]
    while waiting:
        for user in users.pop(waiting.pop(), ()):
            if user.operation in ("bra", "brx", "call", "ret", "exit"):
                return True
            waiting += _sides(user)[0]
    return False


def _sides(statement: Statement) -> tuple[list[str], list[str]]:
    """The names that an instruction writes, and those that it reads."""
    first, *rest = re.split(r",(?![^{]*\})", statement.text, maxsplit=1)
    inputs = _WORD.findall(f"{statement.guard} {' '.join(rest)}")
    is_own_memory = ".global" not in statement.opcode and ".param" not in statement.opcode
    if statement.operation in ("brx", "call"):
        return [], inputs + _WORD.findall(first)
    if first.startswith("["):
        return [_MEMORY] if is_own_memory else [], inputs
    if statement.operation in ("ld", "atom") and is_own_memory:
        inputs.append(_MEMORY)
    return _WORD.findall(first), inputs
