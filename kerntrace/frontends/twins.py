"""For libraries that let kerntrace choose a build at each launch. Their own is the untraced one."""

from __future__ import annotations

import contextlib
import functools
import operator
import re
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, Generic, TypeVar

from kerntrace.common.host_clock import host_clock_ns
from kerntrace.config import Auto, ProbeConfig, Route
from kerntrace.errors import InstrumentError, KerntraceError
from kerntrace.frontends import boundary, gate
from kerntrace.frontends.linking import Linked, Recorder, warn_untraced
from kerntrace.recording.format import OwnWork

Twin = TypeVar("Twin")

_forced: ContextVar[tuple[Auto | None] | None] = ContextVar("kerntrace_forced", default=None)


@contextlib.contextmanager
def forced(auto: Auto | None) -> Iterator[None]:
    """Launch this thread's kernels traced in this mode or, given nothing, untraced."""
    token = _forced.set((auto,))
    try:
        with boundary.hands_off(boundary.LAUNCHES if auto is None else 0):
            yield
    finally:
        _forced.reset(token)


def current_mode(recorder: Recorder) -> Auto | None:
    if choice := _forced.get():
        return choice[0]
    return recorder.config.auto if recorder.is_recording else None


def put_behind_the_gate(twin: Any, linked: Linked, original: int | None) -> None:
    """For one that has been loaded. In a graph, the function `original` can take its place."""
    twin.kerntrace_gate = place = linked.first_kernel_id, linked.control
    boundary.adopt_in_graphs(twin.function, *place, original)


def is_left_out(twin: Any, arguments: tuple[Any, ...]) -> bool:
    """Whether the run wants no probes in this launch. Its grid and its stream come first."""
    try:
        x, y, z, stream = map(operator.index, arguments[:4])
    except (TypeError, ValueError):  # the library will say what is wrong with them
        return False
    kernel_id, control = twin.kerntrace_gate
    return not (_forced.get() or gate.admits(kernel_id, x * y * z, stream, control))


def keep_untraced(recorder: Recorder, owner: Any, method: str) -> None:
    """An autotuner must time the untraced builds, or it could choose, and keep, another one."""
    original = getattr(owner, method)

    @functools.wraps(original)
    def untraced(*arguments: Any, **keywords: Any) -> Any:
        began_ns, was_tracing = host_clock_ns(), current_mode(recorder) is not None
        try:
            with forced(None):
                return original(*arguments, **keywords)
        finally:
            if was_tracing:  # so that these launches are not taken for lost ones
                recorder.show_own_work(OwnWork.TUNING, began_ns)

    setattr(owner, method, untraced)


def plain_copy(original: Any) -> Any:
    """`copy.copy` would go the way of pickling, which leaves things out."""
    copy = object.__new__(type(original))
    vars(copy).update(vars(original))
    return copy


def unloaded_copy(kernel: Any, **changes: Any) -> Any:
    """A copy that shares no loaded module, which the library would unload along with it."""
    copy = plain_copy(kernel)
    handles: dict[str, Any] = {"module": None, "function": None, "modules": {}, "functions": {}}
    vars(copy).update({name: handles[name] for name in handles if name in vars(copy)}, **changes)
    return copy


def require(library: str, tested: str, *needs: tuple[Any, str]) -> None:
    """Check, before anything is changed, that each object has an attribute."""
    if not all(hasattr(owner, name) for owner, name in needs):
        raise unknown_version(library, tested)


def is_older(version: str, than: str) -> bool:
    """By their numbers alone, so that a build before a release counts as that release."""
    own, other = ([*map(int, re.findall(r"\d+", each))] for each in (version, than))
    return own[: len(other)] < other


def unknown_version(library: str, tested: str) -> InstrumentError:
    return InstrumentError(
        f"kerntrace does not understand this version of {library}, so its kernels run "
        f"untraced; use {library} {tested}"
    )


class Twins(Generic[Twin]):
    """One kernel's traced builds, each made at its first launch."""

    def __init__(self, recorder: Recorder, name: str, make: Callable[[ProbeConfig], Twin | None]):
        self._recorder, self._name, self._make = recorder, name, make
        self._made: dict[tuple[Auto, Route], Twin | None] = {}
        self._lock = threading.Lock()

    def current(self) -> Twin | None:
        """The build to launch now, or nothing for the untraced one."""
        auto = current_mode(self._recorder)
        if auto is None:
            return None
        if (key := (auto, self._recorder.config.route)) not in self._made:
            with self._lock:
                if key not in self._made:
                    config = self._recorder.config.with_auto(auto)
                    self._made[key] = self._try(config.taking_turns(gate.gives_turns()))
        return self._made[key]

    def _try(self, config: ProbeConfig) -> Twin | None:
        began_ns = host_clock_ns()
        try:
            with boundary.hands_off(boundary.MODULES):
                twin = self._make(config)
        except Exception as error:  # the library's own too: the untraced build still works
            reason = error if isinstance(error, KerntraceError) else repr(error)
            warn_untraced(self._recorder, self._name, reason)
            return None
        if twin is not None:
            self._recorder.show_own_work(OwnWork.SET_UP, began_ns)
        return twin
