"""Gives CUPTI up when a script starts another profiler. A process can have only one."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

from kerntrace.client import cupti


def make_way_for(tool: str) -> None:
    if cupti.is_injected():
        from kerntrace.device import driver

        driver.wait_for_gpus()
        cupti.step_aside(f"the script uses {tool}, which needs it")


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
