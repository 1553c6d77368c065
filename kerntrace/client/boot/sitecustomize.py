"""Starts kerntrace in each Python process under `kerntrace run`, which puts it on PYTHONPATH.

The script is run by plain `python`. Nothing more is loaded until it imports a library below.
"""

from __future__ import annotations

import atexit
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))
FRONT_ENDS = {
    "cupy.cuda.compiler": "cupy",
    "triton": "triton",
    "torch._inductor.runtime.triton_heuristics": "inductor",
    "torch.utils.cpp_extension": "extensions",
    "numba.cuda.dispatcher": "numba",
}
_PROFILERS = ("torch.autograd.profiler", "triton.profiler", "cupti")


def _after_import(module: Any) -> None:
    import importlib.util

    try:
        if importlib.util.find_spec("kerntrace") is None:
            sys.path.append(os.path.dirname(os.path.dirname(os.path.dirname(_HERE))))
        if module.__name__ in FRONT_ENDS:
            starter = os.environ.get("KERNTRACE_CHILD", "kerntrace.client.recorders")
            importlib.import_module(starter).start_in_child(FRONT_ENDS[module.__name__])
        else:
            importlib.import_module("kerntrace.client.profilers").after_import(module)
    except Exception as error:
        print(f"kerntrace: cannot work with {module.__name__}: {error}", file=sys.stderr)


class Watcher:
    """An import hook that finds nothing itself."""

    def __init__(self, modules: Iterable[str]) -> None:
        self._awaited = set(modules)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self._awaited:
            return None
        import importlib.util

        self._awaited.remove(name)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._awaited.add(name)  # this may be no import, only a look at whether it exists
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_tell(module: Any) -> None:
                execute(module)
                if module.__name__ == name:
                    _after_import(module)

            spec.loader.exec_module = execute_and_tell
        return spec


def _at_exit() -> None:
    """Registered first, so that it runs after all the script's own handlers."""
    recorder: Any = getattr(sys.modules.get("kerntrace.client.recorders"), "recorder", None)
    if hasattr(recorder, "at_exit"):
        recorder.at_exit()


def _hand_over_to_the_users_own() -> None:
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    this_module = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this_module)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, Watcher([*FRONT_ENDS, *_PROFILERS]))
    atexit.register(_at_exit)
    _hand_over_to_the_users_own()
