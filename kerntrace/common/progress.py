"""How long work reports its steps to whoever shows them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Protocol, TypeVar

Item = TypeVar("Item")


class Progress(Protocol):
    def __call__(self, items: Iterable[Item], count: int, doing: str, /) -> Iterable[Item]: ...


def quietly(items: Iterable[Item], count: int, doing: str, /) -> Iterable[Item]:
    return items
