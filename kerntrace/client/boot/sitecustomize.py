"""Starts kerntrace in each Python process under `kerntrace run`, which puts it on PYTHONPATH.

The script is run by plain `python`. Nothing more is loaded until it asks for a GPU library, since
a module that is loaded early would hide one of the same name beside the script.
"""

from __future__ import annotations

import atexit
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))
_LIBRARIES = {"cupy", "cupti", "cutlass", "jax", "numba", "tilelang", "torch", "triton"}


class _FirstLibrary:
    """An import hook that finds nothing itself, and acts once."""

    has_acted = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if self.has_acted or name not in _LIBRARIES:
            return None
        self.has_acted = True
        import importlib.util

        try:
            if importlib.util.find_spec("kerntrace") is None:
                sys.path.append(os.path.dirname(os.path.dirname(os.path.dirname(_HERE))))
            importlib.import_module("kerntrace.client.hooks").watch_imports()
        except Exception as error:
            print(f"kerntrace: cannot work with {name}: {error}", file=sys.stderr)
        return importlib.util.find_spec(name)  # now through the hooks


def _at_exit() -> None:
    """Registered first, so that it runs after all the script's own handlers."""
    if recorders := sys.modules.get("kerntrace.client.recorders"):
        recorders.at_exit()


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
    sys.meta_path.insert(0, _FirstLibrary())
    atexit.register(_at_exit)
    _hand_over_to_the_users_own()
