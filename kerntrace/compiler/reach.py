"""Walks a kernel's control flow, on either route. Instructions go by their indices."""

from __future__ import annotations

from collections.abc import Callable, Iterable


def reach(
    start: Iterable[int], neighbours: Callable[[int], Iterable[int]], allowed: Callable[[int], bool]
) -> set[int]:
    """All that one step or more lead to."""
    waiting, reached = list(start), set[int]()
    while waiting:
        more = {each for each in neighbours(waiting.pop()) if allowed(each)} - reached
        reached |= more
        waiting += more
    return reached
