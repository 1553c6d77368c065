"""Finds where a marker may have kept a multiply from being fused into its add.

ptxas fuses the two across a marker, but not across a branch. And it keeps a branch round a marker
that it would otherwise have dropped. Where there is no build without markers to compare with, this
pattern is the only sign of that.
"""

from __future__ import annotations

from collections.abc import Sequence

from kerntrace.compiler.sass.flow import ControlFlow, spread
from kerntrace.compiler.sass.markers import Marker
from kerntrace.compiler.sass.operands import REGISTER_BITS, Meaning
from kerntrace.recording.sites import Site

# A state is three sets of registers: products, those that passed a marker, and those a branch.
_PAST_MARKER, _PAST_BRANCH = REGISTER_BITS, 2 * REGISTER_BITS
_PRODUCTS = (1 << REGISTER_BITS) - 1
_IN_EACH_SET = 1 | 1 << _PAST_MARKER | 1 << _PAST_BRANCH


def marker_that_may_unfuse(flow: ControlFlow, markers: Sequence[Marker]) -> Site | None:
    """The last marker before the first add whose product has passed a marker and a branch."""
    sites = {each.within.start: each.site for each in markers}
    if not sites:
        return None

    def across(at: int, state: int) -> int:
        meaning = flow.code[at].meaning
        state &= ~(meaning.overwrites * _IN_EACH_SET)
        if meaning.operation in ("FMUL", "DMUL", "HMUL2"):
            state |= meaning.writes
        if at in sites:
            state |= (state & _PRODUCTS) << _PAST_MARKER
        onward = flow.successors[at]
        if len(onward) > 1 or any(len(flow.predecessors[each]) > 1 for each in onward):
            state |= (state & _PRODUCTS) << _PAST_BRANCH
        return state

    for at, state in enumerate(spread({0: 0}, flow.successors, across)):
        meaning = flow.code[at].meaning
        if _is_add(meaning) and meaning.sources & state >> _PAST_MARKER & state >> _PAST_BRANCH:
            return sites[max((each for each in sites if each < at), default=max(sites))]
    return None


def _is_add(meaning: Meaning) -> bool:
    """With a zero, it is a move, a negation or a conversion."""
    return meaning.operation in ("FADD", "DADD", "HADD2") and "-RZ" not in meaning.operands
