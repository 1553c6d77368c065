"""Gives CUPTI up when a script starts another profiler. A process can have only one."""

from __future__ import annotations

import contextlib
import functools
import os
import zlib
from types import ModuleType
from typing import Any

from kerntrace.client import cupti
from kerntrace.common.files import cache_folder


def make_way_for(tool: str) -> None:
    if cupti.is_injected():
        from kerntrace.device import driver

        driver.wait_for_gpus()
        cupti.step_aside(f"the script uses {tool}, which needs it")


def lend_to_proton(module: ModuleType) -> None:
    """Point Proton at the copy of CUPTI that is attached, since its own could not subscribe."""
    make_way_for(module.__name__)
    if file := cupti.file_in_use():
        # Proton takes a folder, and looks for a name that NVIDIA's wheels lack.
        folder = cache_folder() / f"cupti-{zlib.crc32(file):08x}"
        folder.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            os.symlink(os.path.abspath(file), folder / "libcupti.so")
        os.environ["TRITON_CUPTI_LIB_PATH"] = str(folder)


def after_import(module: ModuleType) -> None:
    """`import torch` always imports its profiler, so there it takes a call to show the need."""
    if module.__name__ != "torch.autograd.profiler":
        make_way_for(module.__name__)
    elif prepare := getattr(module, "_prepare_profiler", None):

        @functools.wraps(prepare)
        def make_way_and_prepare(*arguments: Any, **keywords: Any) -> Any:
            make_way_for("torch.profiler")
            return prepare(*arguments, **keywords)

        vars(module)["_prepare_profiler"] = make_way_and_prepare
    else:
        make_way_for("a version of PyTorch whose profiler kerntrace cannot watch")
