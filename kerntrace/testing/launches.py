"""One launch, in any library's way, as two functions: one for each build."""

from __future__ import annotations

import functools
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kerntrace.api.kernel import Kernel
from kerntrace.client.hooks import watch_imports
from kerntrace.client.recorders import recorder
from kerntrace.config import Auto
from kerntrace.errors import KerntraceError
from kerntrace.frontends import boundary, numba
from kerntrace.frontends.twins import forced
from kerntrace.testing.timing import Launch


@dataclass(frozen=True)
class Request:
    grid: Any
    block: Any
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    shared_mem: int

    def both_builds(self, kernel: Any, baseline: Any, auto: Auto) -> tuple[str, Launch, Launch]:
        """The kernel's name, its untraced launch, and its traced one."""
        library = type(kernel).__module__.partition(".")[0]
        if self.kwargs and library != "triton":
            raise TypeError("only a Triton kernel takes kwargs; put them in args")
        if isinstance(kernel, Kernel):
            with forced(auto):
                builds = baseline or kernel.untraced, kernel.traced
            shape = tuple(self.grid), tuple(self.block), self.args
            first, second = (
                functools.partial(each, *shape, shared_mem=self.shared_mem) for each in builds
            )
            return kernel.name, first, second
        if library not in ("triton", "numba", "tilelang"):
            raise TypeError(
                "only a kerntrace.Kernel, or a Triton, Numba or TileLang kernel, has both builds; "
                "use Kernel in place of RawKernel"
            )
        watch_imports()
        if library == "tilelang":
            return self._both_of_tilelang(kernel, baseline, auto)
        prepare = self._for_triton if library == "triton" else self._for_numba
        named = kernel
        while not hasattr(named, "__name__"):  # an autotuner or a heuristic
            named = named.fn
        untraced = forced(None)(prepare(baseline or kernel))
        return named.__name__, untraced, forced(auto)(prepare(kernel))

    def _both_of_tilelang(
        self, kernel: Any, baseline: Any, auto: Auto
    ) -> tuple[str, Launch, Launch]:
        from kerntrace.frontends.tilelang_checks import name_of

        if self.grid is not None or self.block is not None or self.shared_mem:
            raise TypeError("TileLang sizes its own launches; give only args")
        if not isinstance(kernel, sys.modules["tilelang"].JITKernel) or kernel.out_idx:
            raise TypeError(
                "give a compiled TileLang kernel that takes its outputs as arguments, so that they "
                "can be compared"
            )
        if not boundary.is_present() or auto is not recorder.config.auto:
            raise KerntraceError(
                "only `kerntrace run` probes a TileLang kernel, so measure it under that, with the "
                "same `auto`, as in: kerntrace run -m pytest"
            )
        untraced, traced = (
            functools.partial(each, *self.args) for each in (baseline or kernel, kernel)
        )
        return name_of(kernel), forced(None)(untraced), forced(auto)(traced)

    def _for_triton(self, kernel: Any) -> Launch:
        if self.block is not None or self.shared_mem:
            raise TypeError("Triton sizes its own blocks; pass None, and num_warps in kwargs")
        return functools.partial(kernel[self.grid], *self.args, **self.kwargs)

    def _for_numba(self, kernel: Any) -> Launch:
        import cupy

        stream = cupy.cuda.get_current_stream().ptr
        return numba.launcher_for(kernel, self.grid, self.block, self.args, stream, self.shared_mem)


def bytes_at(address: int, size: int, owner: Any) -> Any:
    import cupy

    memory = cupy.cuda.UnownedMemory(address, size, owner)
    return cupy.ndarray(size, "u1", cupy.cuda.MemoryPointer(memory, 0))


def device_arrays(label: str, values: Sequence[Any] | Mapping[str, Any]) -> dict[str, Any]:
    import cupy

    arrays, tensor = {}, getattr(sys.modules.get("torch"), "Tensor", ())
    for key, value in values.items() if isinstance(values, Mapping) else enumerate(values):
        if isinstance(value, tensor):  # CuPy lacks some of PyTorch's types
            if value.is_cuda and (storage := value.untyped_storage()).nbytes():
                arrays[f"{label}[{key!r}]"] = bytes_at(storage.data_ptr(), storage.nbytes(), value)
        elif hasattr(value, "__cuda_array_interface__"):
            arrays[f"{label}[{key!r}]"] = cupy.asarray(value)
    return arrays


def on_stream_of(kernel: Any) -> Any:
    """Make CuPy, which does the timing, use the stream that the kernel is launched on."""
    import cupy

    if type(kernel).__module__.startswith(("triton.", "tilelang.")):
        stream = sys.modules["torch"].cuda.current_stream()
        return (
            cupy.cuda.Stream.from_external(stream) if stream.cuda_stream else cupy.cuda.Stream.null
        )
    return cupy.cuda.get_current_stream()
