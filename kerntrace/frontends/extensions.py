"""Has `kerntrace nvcc` build PyTorch's just-in-time extensions, in folders of their own."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import inspect
import os
import shlex
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from kerntrace.common.files import cache_folder, get_include
from kerntrace.common.text import decode
from kerntrace.compiler.cache import evict, own_digest
from kerntrace.compiler.includes import scan_own_headers
from kerntrace.compiler.nvcc.steps import NVCC_VARIABLE
from kerntrace.frontends.linking import Recorder
from kerntrace.frontends.twins import require

_BUILD_SECONDS = 3600  # in a folder used more recently, another process may still be building


def install(recorder: Recorder) -> None:
    module: Any = sys.modules["torch.utils.cpp_extension"]
    require(
        "PyTorch", "2.11 to 2.16", (module, "load"), (module, "load_inline"), (module, "CUDA_HOME")
    )
    for name in ("load", "load_inline"):
        setattr(module, name, _traced(getattr(module, name), module, recorder))


def _traced(load: Callable[..., Any], module: Any, recorder: Recorder) -> Callable[..., Any]:
    @functools.wraps(load)
    def load_traced(*arguments: Any, **keywords: Any) -> Any:
        given = inspect.signature(load).bind(*arguments, **keywords).arguments
        if not module.CUDA_HOME or not _is_to_be_traced(given, recorder):
            return load(*arguments, **keywords)
        if not recorder.takes_built_modules:
            if recorder.is_recording:
                recorder.warn(f"{given['name']} runs untraced: an extension needs `kerntrace run`")
            return load(*arguments, **keywords)
        torch, folder = sys.modules["torch"], given.get("build_directory")
        kind = (
            sys.version,
            torch.__version__,
            recorder.config,
            own_digest(),
            folder and os.path.abspath(folder),
        )
        digest = hashlib.sha256(ascii(kind).encode()).hexdigest()[:16]
        own = cache_folder().absolute() / "extensions" / f"{given['name']}-{digest}"
        claim_folder(own)
        given["build_directory"] = str(own)
        given["extra_include_paths"] = [*(given.get("extra_include_paths") or ()), get_include()]
        real = os.environ.get("PYTORCH_NVCC", "").rpartition(" ")[2]  # perhaps after ccache
        if not real or real.endswith("kerntrace-nvcc"):
            real = os.environ.get(NVCC_VARIABLE) or f"{module.CUDA_HOME}/bin/nvcc"
        ours = f"{shlex.quote(sys.executable)} -m kerntrace nvcc"
        with _variables({"PYTORCH_NVCC": ours, NVCC_VARIABLE: real}):
            return load(**given)

    return load_traced


def claim_folder(own: Path) -> None:
    """Make it, and remove the siblings used longest ago until the rest fit the cache's size."""
    own.mkdir(parents=True, exist_ok=True)
    os.utime(own)
    evict(own.parent.glob(f"*-{'[0-9a-f]' * 16}"), spare_seconds=_BUILD_SECONDS)


def _is_to_be_traced(given: Mapping[str, Any], recorder: Recorder) -> bool:
    def listed(name: str) -> list[Any]:
        value = given.get(name) or []
        return [value] if isinstance(value, str | os.PathLike) else list(value)

    files = [Path(each) for each in listed("sources") if str(each).endswith((".cu", ".cuh"))]
    texts: list[tuple[str, str | None]] = [(text, None) for text in listed("cuda_sources")]
    texts += [(decode(file.read_bytes()), str(file.parent)) for file in files if file.exists()]
    flags = [*listed("extra_cuda_cflags"), *(f"-I{each}" for each in listed("extra_include_paths"))]
    return any(
        recorder.config.auto or scan_own_headers(text, flags, folder).may_have_markers
        for text, folder in texts
    )


@contextlib.contextmanager
def _variables(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update(before)
