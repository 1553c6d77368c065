"""Finds the places at which a warp waits, for `--auto`."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from kerntrace.compiler.ptx.flow import Flow, falls_through
from kerntrace.compiler.ptx.lines import UserLines
from kerntrace.compiler.ptx.reader import Function, Module, Statement, StatementKind
from kerntrace.compiler.reach import reach
from kerntrace.compiler.sides import Access, side_of
from kerntrace.recording.sites import Site

_KINDS = {
    "barrier": r"(?:bar|barrier)(?:\.cta)?\.(?:sync|red)",
    "cluster barrier": r"barrier\.cluster\.wait",
    "mbarrier": r"mbarrier\.(?:try|test)_wait",
    "async copy": r"cp\.async\.wait_(?:group|all)",
    "bulk copy": r"cp\.async\.bulk\.wait_group",
    "wgmma": r"wgmma\.wait_group",
    "tensor memory": r"tcgen05\.wait",
    "fabric": r"fabric\.wait",
    "earlier grid": r"griddepcontrol\.wait",
}
_WAIT = re.compile("|".join(rf"({pattern})\b" for pattern in _KINDS.values()))
_INTEGER_WORK = re.compile(
    r"(?:mov|setp|selp|add|sub|mul|mad|div|rem|min|max|abs|neg|and|or|xor|not|lop3|shl|shr|shf|bfe"
    r"|bfi|prmt|cvt|cvta|mapa)(?:\.(?!b?f\d|tf32)[\w:]+)*"
)
# All else that a spin loop may do: back off, agree, and look at a flag or a parameter.
_SPINNING = re.compile(
    r"(?:bra|nanosleep|vote|fence|membar|ld\.(?:volatile|relaxed|acquire|param|const))\b"
)
# A copy names where it goes to, and then where it comes from.
_SHARED = {
    Access.AWAITS: re.compile(_KINDS["mbarrier"]),
    Access.READS: re.compile(
        r"ld\.\S*shared|ldmatrix|wgmma\.mma_async|tcgen05\.mma|cp\.\S*global\.shared"
    ),
    Access.WRITES: re.compile(r"st\.\S*shared|stmatrix|cp\.async\S*\.shared\S*\.global"),
}


class Edge(NamedTuple):
    """The jump that a statement makes, or else the step into it from the one before."""

    statement: int
    is_jump: bool


@dataclass
class Waits:
    """A straight wait has one way in and one out, even if it is a loop. The others have edges."""

    straight: dict[int, tuple[Site, int]] = field(default_factory=dict)  # first: site and last
    entries: dict[Edge, Site] = field(default_factory=dict)
    exits: set[Edge] = field(default_factory=set)

    @property
    def sites(self) -> list[Site]:
        return [*(site for site, _ in self.straight.values()), *self.entries.values()]


def kind_of_wait(statement: Statement) -> str | None:
    match = _WAIT.match(statement.opcode)
    if not match:
        return None
    kind = list(_KINDS)[(match.lastindex or 1) - 1]
    if kind == "barrier":
        number = statement.operands[".red" in statement.opcode :][:1]
        if number != ["0"]:
            return "named barrier" + "".join(f" {each}" for each in number if each.isdecimal())
    return kind


def is_integer_work(statement: Statement) -> bool:
    return bool(_INTEGER_WORK.fullmatch(statement.opcode))


def find_waits(module: Module, function: Function, markers: Collection[int]) -> Waits:
    statements = function.statements
    kinds = {index: kind for index, each in enumerate(statements) if (kind := kind_of_wait(each))}
    if not kinds:
        return Waits()
    idle = {index for index, each in enumerate(statements) if _is_idle(each)} - set(markers)
    busy = (each for index, each in enumerate(statements) if not (index in idle or index in kinds))
    lines, waits = UserLines(module, busy), Waits()
    polls: dict[Site, set[int]] = defaultdict(set)
    for index, kind in kinds.items():
        site = lines.wait_site(kind, statements[index])
        if kind == "mbarrier":
            polls[site].add(index)
        else:
            waits.straight[index] = site, index
    flow = Flow(function)
    loads = {index for index, each in enumerate(statements) if each.operation == "ld"}
    for place, indices in polls.items():
        side = side_of(indices, flow.successors, lambda at: _shared_access(statements[at]))
        site = replace(place, side=side)
        # Loads may be the work of an outer loop, so they count only if there is no inner one.
        loops = [each for each in _spin_loops(flow, indices, idle) if _has_cycle(flow, each)]
        taken = set().union(*loops)
        for loop in (*loops, *_spin_loops(flow, indices - taken, (idle | loads) - taken)):
            if len(loop) == 1 or not _add_loop(waits, site, loop, statements, flow):
                # By itself, only a try_wait can hold a warp up.
                blocking = (at for at in loop & indices if "try_wait" in statements[at].opcode)
                waits.straight |= {at: (site, at) for at in blocking}
            idle -= loop
    return waits


def _shared_access(statement: Statement) -> Access | None:
    found = (access for access, pattern in _SHARED.items() if pattern.match(statement.opcode))
    return next(found, None)


def _is_idle(statement: Statement) -> bool:
    return (
        statement.part is not StatementKind.INSTRUCTION
        or is_integer_work(statement)
        or bool(_SPINNING.match(statement.opcode))
    )


def _spin_loops(flow: Flow, polls: set[int], idle: set[int]) -> Iterator[set[int]]:
    """Find each spin loop: all on an idle path between polls, so a peeled first try is in it."""
    after = polls | reach(polls, flow.successors, idle.__contains__)
    between = polls | reach(polls, flow.predecessors, after.__contains__)
    while between:
        loop = {min(between)}
        loop |= reach(
            loop,
            lambda index: flow.successors(index) + flow.predecessors(index),
            between.__contains__,
        )
        between -= loop
        yield loop


def _has_cycle(flow: Flow, loop: set[int]) -> bool:
    return any(label < at and label in loop for at in loop for label in flow.targets.get(at, ()))


def _add_loop(
    waits: Waits, site: Site, loop: set[int], statements: list[Statement], flow: Flow
) -> bool:
    """Return whether it can be timed as a whole."""
    first, last = min(loop), max(loop)
    for index in range(last + 1, len(statements)):  # a label that only the loop leads to
        is_own = loop.issuperset(flow.jumps_to.get(index, ()))
        if statements[index].part is StatementKind.INSTRUCTION or not is_own:
            break
        if (
            statements[index].part is StatementKind.COMMENT
            and "kerntrace" in statements[index].text
        ):
            break
        last = index if index in flow.jumps_to else last
    loop = loop | set(range(max(loop), last + 1))

    jumps_in = {jump for at in loop for jump in flow.jumps_to.get(at, ()) if jump not in loop}
    jumps_out = {at for at in loop if not loop.issuperset(flow.targets.get(at, ()))}
    if any(statements[jump].operation == "brx" for jump in jumps_in):
        return False
    if not jumps_in and not jumps_out and len(loop) == last - first + 1:
        waits.straight[first] = site, last
        return True
    for index in loop:
        if index - 1 not in loop and (not index or falls_through(statements[index - 1])):
            waits.entries[Edge(index, False)] = site
        if index + 1 not in loop and falls_through(statements[index]):
            waits.exits.add(Edge(index + 1, False))
    waits.entries |= {Edge(jump, True): site for jump in jumps_in}
    waits.exits |= {Edge(jump, True) for jump in jumps_out}
    return True
