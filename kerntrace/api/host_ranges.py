"""What a script's Python code can say to kerntrace. With no run or capture, it does nothing."""

from __future__ import annotations

import functools
import sys
from _thread import get_ident
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar, cast

from kerntrace.client import state

if TYPE_CHECKING:
    from kerntrace.client.host_log import OpenRange

Function = TypeVar("Function", bound=Callable[..., Any])


class range:
    """Marks host code on its thread's track, and the work that it queues on the current stream's.

    Use it in a `with` statement, or as a decorator. It never waits for the GPU.
    """

    __slots__ = ("_name", "_open", "_place")

    def __init__(self, name: str) -> None:
        if not isinstance(name, str):
            raise TypeError('a range has a name; write kerntrace.range("name")')
        self._name = name
        self._open: list[tuple[int, OpenRange]] = []  # each with its thread
        self._place: tuple[str, int] | None = None

    def __enter__(self) -> None:
        if state.is_recording and not state.is_paused:
            from kerntrace.client.recorders import host_log

            caller = sys._getframe(1)
            place = self._place or (caller.f_code.co_filename, caller.f_lineno)
            self._open.append((get_ident(), host_log.begin(self._name, *place)))

    def __exit__(self, *_: object) -> None:
        if self._open:
            from kerntrace.client.recorders import host_log

            every = self._open.copy()
            latest = ([each for each in every if each[0] == get_ident()] or every)[-1]
            self._open.remove(latest)
            host_log.end(latest[1])

    def __call__(self, function: Function) -> Function:
        import inspect

        caller = sys._getframe(1)
        place = caller.f_code.co_filename, caller.f_lineno

        def fresh() -> range:
            copy = range(self._name)
            copy._place = place
            return copy

        def plain(*arguments: Any, **keywords: Any) -> Any:
            with fresh():
                return function(*arguments, **keywords)

        def generator(*arguments: Any, **keywords: Any) -> Any:
            with fresh():
                return (yield from function(*arguments, **keywords))

        async def coroutine(*arguments: Any, **keywords: Any) -> Any:
            with fresh():
                return await function(*arguments, **keywords)

        if inspect.isasyncgenfunction(function):
            raise TypeError("an async generator cannot be decorated; use `with` inside it")
        wrapper = generator if inspect.isgeneratorfunction(function) else plain
        wrapper = coroutine if inspect.iscoroutinefunction(function) else wrapper
        return cast(Function, functools.wraps(function)(wrapper))


def pause() -> None:
    """Record nothing more of this process until `resume`. It waits for the GPU first."""
    _set_paused(True)


def resume() -> None:
    """Record again, after `pause` or `kerntrace run --paused`. It waits for the GPU first."""
    _set_paused(False)


def _set_paused(paused: bool) -> None:
    if state.is_recording and state.is_paused != paused:
        from kerntrace.client.recorders import set_paused

        set_paused(paused)
