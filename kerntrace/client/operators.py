"""`--operators`: has PyTorch report its operators through NVTX, which helper/operators.c reads.

`emit_nvtx` does the same, but it starts CUDA, which a script may put off until it has forked or
chosen its GPU. `record_function` cannot be wrapped instead, as TorchScript compiles its source.
"""

from __future__ import annotations

import atexit
import ctypes
import functools
import glob
import os
import threading
from collections.abc import Callable
from typing import Any

from kerntrace.client import cupti
from kerntrace.client.recorders import recorder
from kerntrace.common.labels import INDUCTOR_FILE

_SCOPES = "FUNCTION", "BACKWARD_FUNCTION", "USER_SCOPE"
# A thread has one profiler at most. Each of these starts one, from a module of torch.autograd.
_STARTS = (
    ("profiler", "_prepare_profiler"),
    ("profiler", "_enable_profiler"),
    ("profiler_legacy", "_enable_profiler_legacy"),
)


class OperatorFeed:
    """It covers the thread that imports PyTorch, and the threads that run its backward passes."""

    def __init__(self, torch: Any) -> None:
        self._torch, self._thread = torch, threading.current_thread()
        own_files = os.path.join(glob.escape(torch.__path__[0]), "*")
        patterns = [own_files, "<*", f"*/{INDUCTOR_FILE}"]
        self._patterns = (ctypes.c_char_p * (len(patterns) + 1))(*map(os.fsencode, patterns))
        self._is_on = False

    def start(self) -> None:
        autograd, native = self._torch.autograd, self._torch._C._profiler
        __import__("torch.autograd.profiler_legacy")
        for module, name in _STARTS:
            owner = getattr(autograd, module)
            setattr(owner, name, self._stopping_first(getattr(owner, name)))
        state, extras = native.ProfilerState.NVTX, native._ExperimentalConfig()
        config = native.ProfilerConfig(state, False, False, False, False, False, extras)
        scopes = {getattr(native.RecordScope, each) for each in _SCOPES}
        autograd._enable_profiler(config, set(), scopes)
        self._is_on = True
        atexit.register(self._stop)
        if not cupti.find_lines(self._patterns):
            recorder.warn("operators have no lines, as this Python hides its C functions")

    def _stop(self) -> bool:
        if not self._is_on or threading.current_thread() is not self._thread:
            return False
        self._torch.autograd._disable_profiler()
        self._is_on = False
        return True

    def _stopping_first(self, start: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(start)
        def stop_and_start(*arguments: Any, **keywords: Any) -> Any:
            if self._stop():
                recorder.warn("--operators ends where the script starts a profiler of PyTorch's")
            return start(*arguments, **keywords)

        return stop_and_start


def report_operators(torch: Any) -> None:
    if not torch.version.cuda:
        recorder.warn("--operators needs a build of PyTorch with CUDA")
        return
    try:
        OperatorFeed(torch).start()
    except (AttributeError, ImportError, RuntimeError, TypeError) as error:
        recorder.warn(f"--operators does not work with PyTorch {torch.__version__}: {error}")
