"""Sends CuPy's kernels through the pass. No traced cubin enters CuPy's own cache."""

from __future__ import annotations

import gc
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from kerntrace.common.files import get_include
from kerntrace.common.host_clock import host_clock_ns
from kerntrace.compiler.cache import cached_build
from kerntrace.compiler.includes import scan_headers, scan_own_headers
from kerntrace.compiler.module import UNNAMED_SOURCE, InstrumentedModule
from kerntrace.compiler.nvcc.build import build_text
from kerntrace.compiler.origin import Origin, user_files
from kerntrace.compiler.ptx.build import Source
from kerntrace.config import Auto, ProbeConfig
from kerntrace.errors import CompileError, InstrumentError, KerntraceError, explain
from kerntrace.frontends import boundary, gate
from kerntrace.frontends.cupy_launches import behind_the_gate
from kerntrace.frontends.linking import Recorder, link_build, report_omissions, warn_untraced
from kerntrace.recording.format import OwnWork

COMPILER_MODULE = "cupy.cuda.compiler"
# Options that choose one build, whether or not anything is being recorded. The macros are unused.
TRACED, UNTRACED = "-DKERNTRACE_CHOOSE_TRACED", "-DKERNTRACE_CHOOSE_UNTRACED"
AUTO, GATED = "-DKERNTRACE_CHOOSE_AUTO=", "-DKERNTRACE_CHOOSE_GATED="
_ENTRY_POINT = "_compile_module_with_cache"
_UNKNOWN_VERSION = "kerntrace does not understand this version of CuPy; use CuPy 14.0 to 14.3"
# From 14.3 on, CuPy asks for its include folders by keyword, and adds them in this order.
_FOLDER_ADDERS = {
    "use_toolkit_headers": "add_runtime_include_dirs",
    "use_bundled_headers": "add_cupy_include_dirs",
}
_KEYWORDS = {
    *("arch", "cache_dir", "extra_source", "backend", "enable_cooperative_groups"),
    *("name_expressions", "log_stream", "jitify", "to_ltoir"),
    *_FOLDER_ADDERS,
}


@dataclass(frozen=True)
class Loaded:
    """A module with probes, and the means to load its untraced twin."""

    build: InstrumentedModule
    traced: Any
    first_kernel_id: int
    load_untraced: Callable[[], Any]


class Hook:
    """Stands in for the one function through which CuPy compiles everything."""

    def __init__(self, compiler: Any, recorder: Recorder) -> None:
        self.recorder = recorder
        self.choose: Callable[[Loaded], Any] = self._gated_if_asked
        self.traces_everything = False
        self._compiler, self._original = compiler, getattr(compiler, _ENTRY_POINT)
        self._parameters = list(inspect.signature(self._original).parameters)
        self._variables: dict[int, dict[str, str]] = {}  # of each module seen here, by its handle
        self._originals: list[Any] = []  # modules that only the boundary uses

    @property
    def is_tracing(self) -> bool:
        return self.recorder.is_recording or self.traces_everything

    def __call__(self, source: str, options: tuple[str, ...] = (), *more: Any, **named: Any) -> Any:
        keywords = dict(zip(self._parameters[2:], more, strict=False)) | named
        choice = {TRACED, UNTRACED}.intersection(options)
        modes = [Auto(option.removeprefix(AUTO)) for option in options if option.startswith(AUTO)]
        config = self.recorder.config.with_auto(modes[-1]) if modes else self.recorder.config
        config = config.taking_turns(gate.gives_turns() and boundary.is_present())
        headers = scan_own_headers(source, options) if choice or self.is_tracing else None
        if headers is None or not (choice or config.auto or headers.may_have_markers):
            return self._original(source, options, **keywords)
        origin = Origin(source, user_files())
        options = tuple(each for each in options if not each.startswith("-DKERNTRACE_CHOOSE_"))

        def load_untraced() -> Any:
            return self._load_untraced(source, options, keywords, origin)

        if UNTRACED in choice:
            with boundary.hands_off(boundary.MODULES):
                return load_untraced()
        if keywords.get("to_ltoir"):  # no module, but bytes for a library to link
            if headers.mention_kerntrace:
                reason = "LTO cannot be traced; turn it off"
                warn_untraced(self.recorder, _label(source, keywords), reason)
            return load_untraced()
        reason, began_ns = "", host_clock_ns()
        try:
            build = self._build(source, options, keywords, config)
            report_omissions(self.recorder, build)
            if build.kernels:
                traced, first_id = self._load(build, origin, keywords)
                self.recorder.show_own_work(OwnWork.SET_UP, began_ns)
                return self.choose(Loaded(build, traced, first_id, load_untraced))
            if config.auto is not Auto.OFF or not headers.mention_kerntrace:
                return load_untraced()
            if not (build.left_out or build.declined):
                reason = "no marker is left in its kernels; check that no #if leaves them out"
        except CompileError as error:
            reason = f"kerntrace could not compile it:\n{origin.translate_log(str(error))}"
        except (KerntraceError, OSError) as error:
            reason = origin.translate_log(explain(error))
        except Exception as error:  # CuPy's own too: the untraced build still works
            reason = repr(error)
        module = load_untraced()  # which raises instead, if the source is at fault
        self._variables[module.ptr] = {}
        if reason:
            warn_untraced(self.recorder, _label(source, keywords), reason)
        return module

    def variables_of(self, kernel: Any) -> dict[str, str]:
        """The variables in a RawKernel's module, if that has probes."""
        return self._variables.get(kernel.kernel.module.ptr, {})

    def compiled_too_early(self) -> list[str]:
        """Name the sources to be traced that CuPy has loaded untraced, and will not load again."""
        return [
            _label(arguments[0], {})
            for arguments, module in _memoised_modules()
            if isinstance(arguments[0], str)
            and (self.recorder.config.auto or "kerntrace.cuh" in arguments[0])
            and not {TRACED, UNTRACED}.intersection(arguments[2])
            and module.ptr not in self._variables
        ]

    def _gated_if_asked(self, loaded: Loaded) -> Any:
        """Where there is no boundary to do it, that takes some Python at each launch."""
        if boundary.is_present() or not gate.was_asked_for() or _keeps_to_one_build(loaded.build):
            return loaded.traced
        with boundary.hands_off(boundary.MODULES):
            untraced = loaded.load_untraced()
        ids = _ids(loaded.build, loaded.first_kernel_id)
        stand_in = behind_the_gate(loaded.traced, untraced, ids)
        self._variables[stand_in.ptr] = {}
        return stand_in

    def _build(
        self, text: str, options: tuple[str, ...], keywords: dict[str, Any], config: ProbeConfig
    ) -> InstrumentedModule:
        if not keywords.keys() <= _KEYWORDS:
            raise InstrumentError(_UNKNOWN_VERSION)
        if keywords.get("jitify") or "-DCUPY_USE_JITIFY" in options:
            raise InstrumentError("jitify cannot be traced; turn it off")
        # What CuPy itself would add.
        for keyword, adder in _FOLDER_ADDERS.items():
            if keywords.get(keyword):
                options = getattr(sys.modules["cupy._core.core"], adder)(options)
        options += ("-ftz=true",)
        if os.environ.get("CUPY_CUDA_COMPILE_WITH_DEBUG") == "1":
            options += ("--device-debug",)
        arch = keywords.get("arch") or self._compiler._get_arch()
        cooperative = bool(keywords.get("enable_cooperative_groups"))
        if keywords.get("backend") == "nvcc":
            if not (nvcc := sys.modules["cupy.cuda"].get_nvcc_path()):
                raise InstrumentError("CuPy has found no nvcc")
            options = (f"-gencode=arch=compute_{arch},code=sm_{arch}", *options)
            return build_text(nvcc.split(), text, options, config, cooperative=cooperative)
        options += ("--device-as-default-execution-space",)
        names = tuple(keywords.get("name_expressions") or ())
        return cached_build(
            Source(text, f"sm_{arch}", options, names, cooperative=cooperative, config=config)
        )

    def _load(
        self, build: InstrumentedModule, origin: Origin, keywords: dict[str, Any]
    ) -> tuple[Any, int]:
        device = self._compiler.runtime.getDevice()
        module = self._compiler.function.Module()
        with boundary.hands_off(boundary.MODULES):
            cubin, first_id, control = link_build(self.recorder, build, origin, device)
            module.load(cubin)
            if boundary.is_present() and gate.may_leave_out():
                self._hand_to_the_boundary(module, build, first_id, control)
        module._set_mapping(build.lowered_names or None)
        self._variables[module.ptr] = build.variables
        if keywords.get("log_stream"):
            keywords["log_stream"].write(origin.translate_log(build.log))
        return module, first_id

    def _hand_to_the_boundary(
        self, module: Any, build: InstrumentedModule, first_id: int, control: int
    ) -> None:
        """If it must keep to one build, its launches only take turns."""
        untraced = None
        if not _keeps_to_one_build(build):
            self._originals.append(untraced := self._compiler.function.Module())
            untraced.load(build.untraced.cubin)
        for symbol, kernel_id in _ids(build, first_id).items():
            original = untraced and untraced.get_function(symbol).ptr
            boundary.adopt(module.ptr, symbol, kernel_id, control, original)

    def _load_untraced(
        self, source: str, options: tuple[str, ...], keywords: dict[str, Any], origin: Origin
    ) -> Any:
        options += (f"-I{get_include()}",)
        try:
            return self._original(source, (*options, headers_option(source, options)), **keywords)
        except self._compiler.CompileException as error:
            log = error.get_message()
            log = origin.translate_log(
                log.replace(error.name, UNNAMED_SOURCE) if error.name else log
            )
            raise type(error)(log, error.source, error.name, error.options, error.backend) from None


def install(recorder: Recorder) -> Hook:
    """Hook CuPy, whose compiler module must have been imported. Doing so again changes nothing."""
    compiler = sys.modules[COMPILER_MODULE]
    if not hasattr(compiler, _ENTRY_POINT):
        raise InstrumentError(_UNKNOWN_VERSION)
    hook = getattr(compiler, _ENTRY_POINT)
    if not isinstance(hook, Hook):
        hook = Hook(compiler, recorder)
        setattr(compiler, _ENTRY_POINT, hook)
    return hook


def headers_option(source: str, options: tuple[str, ...]) -> str:
    """CuPy reuses a module with the same source and options, whatever its headers now say."""
    return f"-DKERNTRACE_HEADERS_{scan_headers(source, options).digest}"


def _keeps_to_one_build(build: InstrumentedModule) -> bool:
    """A second module would have its own variables, and its functions other addresses."""
    return bool(build.variables) or ".callprototype" in build.untraced.ptx


def _ids(build: InstrumentedModule, first_id: int) -> dict[str, int]:
    return {each.symbol: at for at, each in enumerate(build.kernels, first_id)}


def _memoised_modules() -> Iterator[tuple[tuple[Any, ...], Any]]:
    """What RawKernel and RawModule have loaded, from the closure that memoises them."""
    loader = getattr(sys.modules.get("cupy._core.raw"), "_get_raw_module", None)
    for scope in gc.get_referents(loader):
        for memo in gc.get_referents(scope) if not isinstance(scope, dict) else ():
            for key, module in list(memo.items()) if isinstance(memo, dict) else ():
                if isinstance(key, tuple) and len(key) >= 2 and hasattr(module, "get_global_var"):
                    yield key[1], module


def _label(source: str, keywords: dict[str, Any]) -> str:
    bounds = r"\s+(?:__\w+__\s*\([^)]*\)\s*)*"
    declared = rf"__global__{bounds}void{bounds}(\w+)\s*\("
    names = list(keywords.get("name_expressions") or re.findall(declared, source))
    return ", ".join(names[:3]) + (" and others" if names[3:] else "") or "a module"
