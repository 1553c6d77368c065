"""Stands between a CuPy module and its launches. CuPy itself gives no say after compiling."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Mapping
from typing import Any

from kerntrace.frontends import gate

# Of CUfunction_attribute: dynamic shared memory, its carve-out, and all that concerns clusters.
_SETTABLE = 8, 9, 14, 11, 12, 13, 15


def intercept_launches(module: Any, before_launch: Callable[..., None]) -> Any:
    """Return a stand-in for a module, which calls `before_launch(symbol, grid, block, ...)`."""

    class HookedFunction(_classes().Function):  # type: ignore[misc]
        def __init__(self, symbol: str) -> None:
            super().__init__(module, symbol)
            self.symbol = symbol

        def __call__(self, *arguments: Any, **keywords: Any) -> None:
            before_launch(self.symbol, *arguments, **keywords)
            super().__call__(*arguments, **keywords)

    return _stand_in_for(module, HookedFunction)


def behind_the_gate(traced: Any, untraced: Any, kernel_ids: Mapping[str, int]) -> Any:
    """Return a stand-in for `traced`, whose launches go to `untraced` if the run leaves them out.

    The two must have no variables, as each would have its own.
    """
    plain = _classes().Function

    class GatedFunction(plain):  # type: ignore[misc,valid-type]
        def __init__(self, symbol: str) -> None:
            super().__init__(traced, symbol)
            # Loaded now, since loading may wait for the GPU.
            self._id, self._untraced = kernel_ids.get(symbol), untraced.get_function(symbol)
            self._settings: list[int] = []

        def __call__(
            self,
            grid: Any,
            block: Any,
            args: Any,
            shared_mem: int = 0,
            stream: Any = None,
            **more: Any,
        ) -> None:
            chosen = self._choose(math.prod(max(int(each), 1) for each in grid), stream)
            plain.__call__(chosen, grid, block, args, shared_mem, stream, **more)

        def linear_launch(
            self,
            size: int,
            args: Any,
            shared_mem: int = 0,
            block_max_size: int = 128,
            stream: Any = None,
            *rest: Any,
            **more: Any,
        ) -> None:
            chosen = self._choose(min(-(-size // block_max_size), (1 << 31) - 1), stream)
            plain.linear_launch(
                chosen, size, args, shared_mem, block_max_size, stream, *rest, **more
            )

        def _choose(self, blocks: int, stream: Any) -> Any:
            cuda = sys.modules["cupy"].cuda
            stream = cuda.get_current_stream() if stream is None else stream
            if self._id is None or gate.admits(self._id, blocks, stream.ptr):
                return self
            try:
                self._settings = copy_settings(self.ptr, self._untraced.ptr, self._settings)
            except cuda.driver.CUDADriverError:
                return self
            return self._untraced

    return _stand_in_for(traced, GatedFunction)


def copy_settings(source: int, target: int, known: list[int] | None = None) -> list[int]:
    """The program sets a function's attributes through the only handle that it has."""
    driver = sys.modules["cupy"].cuda.driver
    values = [driver.funcGetAttribute(which, source) for which in _SETTABLE]
    for which, value in zip(_SETTABLE, values, strict=True) if values != known else ():
        if driver.funcGetAttribute(which, target) != value:
            driver.funcSetAttribute(target, which, value)
    return values


def _stand_in_for(module: Any, get_function: Callable[[str], Any]) -> Any:
    class HookedModule(_classes().Module):  # type: ignore[misc]
        def get_function(self, name: str) -> Any:
            return get_function(name)

        def get_global_var(self, name: str) -> Any:
            return module.get_global_var(name)

    stand_in = HookedModule()
    stand_in._set_mapping(module.mapping)
    return stand_in


def _classes() -> Any:
    return sys.modules["cupy.cuda.compiler"].function
