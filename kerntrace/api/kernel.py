"""A CuPy kernel with both its builds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from kerntrace.client.recorders import cupy_hook, recorder
from kerntrace.config import Auto
from kerntrace.frontends import gate
from kerntrace.frontends.cupy import AUTO, GATED, TRACED, UNTRACED, headers_option
from kerntrace.frontends.twins import current_mode

_SETTABLE = ("max_dynamic_shared_size_bytes", "preferred_shared_memory_carveout")
_NO_MODE = Auto.OFF, False


def _mode() -> tuple[Auto, bool]:
    """What a traced build would record now, and whether it would have to ask the gate."""
    return current_mode(recorder) or Auto.OFF, gate.was_asked_for()


class Kernel:
    """Like `cupy.RawKernel`, but traced inside a capture or a run, and untraced outside.

    `name` may be a template, such as `"gemm<float>"`. RawKernel's attributes can be read and set.
    """

    def __init__(
        self,
        source: str,
        name: str,
        options: Sequence[str] = (),
        *,
        enable_cooperative_groups: bool = False,
    ) -> None:
        if isinstance(options, str):
            raise TypeError(f"options is a sequence of strings; write ({options!r},)")
        self.code, self.name, self.options = source, name, tuple(options)
        self.enable_cooperative_groups = enable_cooperative_groups
        self._builds: dict[tuple[int, str, Auto, bool], Any] = {}
        self._settings: dict[str, int] = {}
        self._has_state: bool | None = None
        self._first_mode = _NO_MODE

    @property
    def untraced(self) -> Any:
        """The `cupy.RawKernel` that CuPy builds by itself, with the markers compiled out."""
        return self._build(UNTRACED)

    @property
    def traced(self) -> Any:
        """The `cupy.RawKernel` with probes. Outside a capture or a run it records nothing."""
        return self._build(TRACED)

    def __call__(self, grid: Any, block: Any, args: Any, **keywords: Any) -> None:
        self._current()(grid, block, args, **keywords)

    def compile(self) -> None:
        """Build both for the current device now, rather than at the first launch."""
        self._build(UNTRACED)
        self._build(TRACED)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("traced", "untraced"):
            raise AttributeError(name)
        return getattr(self._current(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in _SETTABLE:
            super().__setattr__(name, value)
            return
        self.compile()
        for kernel in self._builds.values():
            setattr(kernel, name, value)
        self._settings[name] = value

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_builds": {}}

    def _current(self) -> Any:
        if self._has_state is None:
            self._first_mode = _mode()
            self._has_state = "global" in cupy_hook().variables_of(self.traced).values()
        # Each build has its own __device__ variables, so a kernel with any keeps to one build.
        return self._build(TRACED if self._has_state or cupy_hook().is_tracing else UNTRACED)

    def _build(self, choice: str) -> Any:
        import cupy

        mode = self._first_mode if self._has_state else _mode()
        auto, is_gated = mode if choice == TRACED else _NO_MODE
        key = cupy.cuda.runtime.getDevice(), choice, auto, is_gated
        if key not in self._builds:
            cupy_hook()
            headers = headers_option(self.code, self.options)
            module = cupy.RawModule(
                code=self.code,
                options=(*self.options, choice, AUTO + auto.value, f"{GATED}{is_gated:d}", headers),
                name_expressions=None if self.name.startswith("_Z") else [self.name],
                enable_cooperative_groups=self.enable_cooperative_groups,
            )
            kernel = module.get_function(self.name)
            for name, value in self._settings.items():
                setattr(kernel, name, value)
            self._builds[key] = kernel
        return self._builds[key]
