"""What a script's Python code can say to kerntrace. With no run or capture, it does nothing."""

from __future__ import annotations

import functools
import sys
from _thread import get_ident
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar, cast

from kerntrace.client import state

if TYPE_CHECKING:
    from kerntrace.client.host_log import HostLog, OpenRange
    from kerntrace.client.range_switch import RangeSwitch

Function = TypeVar("Function", bound=Callable[..., Any])


class range:
    """Marks host code on its thread's track, and the work that it queues on the streams' tracks.

    Use it in a `with` statement, or as a decorator. It never waits for the GPU.
    """

    __slots__ = ("_name", "_open", "_place")

    def __init__(self, name: str) -> None:
        if not isinstance(name, str):
            raise TypeError('a range has a name; write kerntrace.range("name")')
        self._name = name
        self._open: list[OpenRange] = []
        self._place: tuple[str, str, int] | None = None

    def __enter__(self) -> None:
        if state.is_recording:
            if _switch:
                _switch.enter(self._name)
            if not state.is_paused:
                caller = sys._getframe(1)
                place = self._place or (self._name, caller.f_code.co_filename, caller.f_lineno)
                self._open.append(_host_log().begin(place))

    def __exit__(self, *_: object) -> None:
        if self._open:
            _host_log().end(self._take_latest())
        if _switch:
            _switch.leave(self._name)

    def _take_latest(self) -> OpenRange:
        """This thread's, if it has one: a generator may end on another thread than it began on."""
        latest, thread = self._open[-1], get_ident()
        if latest.thread.ident != thread:
            every = self._open.copy()
            latest = ([each for each in every if each.thread.ident == thread] or every)[-1]
        self._open.remove(latest)
        return latest

    def __call__(self, function: Function) -> Function:
        import inspect

        caller = sys._getframe(1)
        place = self._name, caller.f_code.co_filename, caller.f_lineno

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
    if not _switch or _switch.is_open:
        _set_paused(False)


def _set_paused(paused: bool) -> None:
    if state.is_recording and state.is_paused != paused:
        from kerntrace.client.recorders import set_paused

        set_paused(paused)


@functools.cache
def _host_log() -> HostLog:
    from kerntrace.client.recorders import host_log  # which loads NumPy

    return host_log


def _make_switch() -> RangeSwitch:
    from kerntrace.client.range_switch import RangeSwitch

    return RangeSwitch(state.range_pattern, resume, pause)


_switch = _make_switch() if state.range_pattern else None
