"""Makes ranges of Mosaic GPU's named regions, which is what Pallas lowers `jax.named_scope` to."""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from kerntrace.compiler.ptx.markers import check_name
from kerntrace.errors import InstrumentError
from kerntrace.frontends.linking import Recorder
from kerntrace.frontends.mlir import MarkerWriter, why_no_markers
from kerntrace.recording.sites import Kind, Site

_MOSAIC, _SOURCE_INFO = "jax.experimental.mosaic.gpu", "jax._src.source_info_util"
_UNKNOWN = "kerntrace does not understand this version of JAX; use JAX 0.10"


def install(recorder: Recorder) -> None:
    context: Any = getattr(sys.modules[_MOSAIC], "LaunchContext", None)
    if not hasattr(context, "named_region"):
        raise InstrumentError(f"named scopes in kernels are not traced: {_UNKNOWN}")
    original = context.named_region

    @functools.wraps(original)
    def named_region(launch: Any, *arguments: Any, **keywords: Any) -> Any:
        region = original(launch, *arguments, **keywords)
        # Mosaic GPU gives every kernel a region of its own, which is no reason to change them all.
        is_built_in = sys._getframe(1).f_globals.get("__name__") == f"{_MOSAIC}.core"
        if is_built_in or not recorder.is_recording:
            return region
        try:
            writer, site = _begin_range(launch, *arguments, **keywords)
        except Exception as error:  # JAX's own too: the kernel must compile all the same
            reason = error if isinstance(error, InstrumentError) else f"{_UNKNOWN} ({error!r})"
            recorder.warn(f"a named scope in a kernel is not traced: {reason}")
            return region
        return _ending_range(region, writer, site)

    context.named_region = named_region


def _begin_range(launch: Any, name: str) -> tuple[MarkerWriter, Site]:
    module = launch.module.operation
    major, minor = (module.attributes[f"mosaic_gpu.arch_{at}"].value for at in ("major", "minor"))
    if obstacle := why_no_markers(f"sm_{major}{minor}"):
        raise InstrumentError(obstacle)
    check_name(name)
    # JAX keeps no line for a scope. Under Pallas, this is that of the first operation in it.
    source_info = sys.modules[_SOURCE_INFO]
    frames = source_info.user_frames(source_info.current().traceback)
    frame = next((each for each in frames if each.file_name != __file__), None)
    site = Site(Kind.BEGIN, name, *((frame.file_name, frame.start_line) if frame else ("", 0)))
    ir, llvm = (importlib.import_module(f"jaxlib.mlir.{each}") for each in ("ir", "dialects.llvm"))
    writer = MarkerWriter(ir, llvm, module)
    writer.write(site)
    return writer, site


@contextlib.contextmanager
def _ending_range(region: Any, writer: MarkerWriter, site: Site) -> Iterator[Any]:
    with region as value:
        yield value
    writer.write(replace(site, kind=Kind.END))
