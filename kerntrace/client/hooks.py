"""Starts each part of kerntrace that works with a library, as soon as that has been imported."""

from __future__ import annotations

import functools
import importlib
import os
from collections.abc import Callable
from types import ModuleType

from wrapt import register_post_import_hook

from kerntrace.common.messages import tell
from kerntrace.protocol import CHILD_VARIABLE, OPERATORS_VARIABLE, SOCKET_VARIABLE

_FRONT_ENDS = {
    "cupy.cuda.compiler": "cupy",
    "triton": "triton",
    "torch._inductor.runtime.triton_heuristics": "inductor",
    "torch.utils.cpp_extension": "extensions",
    "numba.cuda.dispatcher": "numba",
    "cutlass.cute": "cute",
    "jax.experimental.mosaic.gpu": "pallas",
    "tilelang": "tilelang",
}
# These matter only where CUPTI is in use, which is under `kerntrace run`.
_AROUND_CUPTI = {
    "torch.autograd.profiler": ("profilers", "after_import"),
    "triton.profiler": ("profilers", "lend_to_proton"),
    "cupti": ("profilers", "after_import"),
    "multiprocessing.util": ("workers", "finish_at_exit"),
    "multiprocessing.connection": ("workers", "flush_before_results"),
}


@functools.cache
def watch_imports() -> None:
    """Hook the libraries that have been imported, and the others when they are."""
    starter = os.environ.get(CHILD_VARIABLE, "kerntrace.client.recorders")
    for library, front_end in _FRONT_ENDS.items():
        register_post_import_hook(_calling(starter, "start_in_child", front_end), library)
    if SOCKET_VARIABLE in os.environ:
        for library, (module, function) in _AROUND_CUPTI.items():
            register_post_import_hook(_calling(f"kerntrace.client.{module}", function), library)
    if OPERATORS_VARIABLE in os.environ:
        register_post_import_hook(
            _calling("kerntrace.client.operators", "report_operators"), "torch"
        )


def _calling(module: str, function: str, argument: str = "") -> Callable[[ModuleType], None]:
    def call(library: ModuleType) -> None:
        try:
            getattr(importlib.import_module(module), function)(argument or library)
        except Exception as error:  # the library's import must succeed all the same
            tell(f"cannot work with {library.__name__}: {error}")

    return call
