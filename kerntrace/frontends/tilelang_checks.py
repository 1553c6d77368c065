"""Finds out, with no GPU, what its markers do to a TileLang kernel."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

import tilelang

from kerntrace.common.files import short_path
from kerntrace.common.text import decode, encode
from kerntrace.compiler import cache, options, tools
from kerntrace.compiler.module import InstrumentedModule
from kerntrace.compiler.ptx.build import PtxSource
from kerntrace.compiler.sass.encoding import is_understood_arch
from kerntrace.compiler.sass.from_ptx import build_by_best_route
from kerntrace.config import ProbeConfig, Route
from kerntrace.errors import CompileError, DeclinedError, InstrumentError
from kerntrace.frontends.tilelang_lowering import TileLowering
from kerntrace.frontends.tilelang_markers import TirMarker, check_version, nodes_in, switched_on

_KERNEL = re.compile(r'^extern "C" __global__ .*\{\n(?:(?!\}\n).*\n)*', re.MULTILINE)
_ROW = re.compile(r'^(?:#line (\d+) "(.*)"\n)?[ \t]*([^#\s].*)', re.MULTILINE)
_NAMES = re.compile(r"^(?:#line | *KT_).*", re.MULTILINE)
# What markers may add: a value that only a payload uses, or a second `if` where they split one.
_HARMLESS = re.compile(r"\w+ \w+ = |if \(|\} else")


class CheckedKernel(NamedTuple):
    build: InstrumentedModule
    warnings: list[str]  # apart from the side effects that the build reports


def as_kernel(given: Any, arch: str) -> Any:
    """Take a `JITKernel`, or make one that is not compiled from a `PrimFunc`."""
    check_version()
    if isinstance(given, tilelang.JITKernel):
        return given
    if not isinstance(given, tilelang.tvm.tirx.PrimFunc):
        raise TypeError("give a compiled TileLang kernel or a PrimFunc, as from its .compile(...)")
    from tilelang.jit import _merge_func_compile_args

    _, configs, flags = _merge_func_compile_args(given, None, None, None)
    target = {"kind": "cuda", "arch": arch}
    return tilelang.JITKernel(
        given, target=target, pass_configs=configs, compile_flags=flags, from_database=True
    )


def name_of(kernel: Any) -> str:
    return str(kernel.prim_func.attrs["global_symbol"])


def why_not_probed(kernel: Any) -> str:
    if kernel.execution_backend not in ("tvm_ffi", "nvrtc", "cython"):
        return f"TileLang's {kernel.execution_backend} backend cannot be traced; use tvm_ffi"
    if not is_understood_arch(arch := _arch_of(kernel)):
        return f"TileLang kernels can be traced only on sm_90, and this one is for {arch}"
    return ""


def _arch_of(kernel: Any) -> str:
    return str(kernel.target.attrs.get("arch", kernel.target.kind.name))


def plain_cuda(kernel: Any) -> str:
    """The program's own code with lines added. A twin is sound only if that can be made again."""
    code = TileLowering(kernel, kernel.prim_func).cuda()
    if kernel.adapter is not None:
        own = [_statements(each) for each in _KERNEL.findall(kernel.kernel_source)]
        if any(_statements(each) not in own for each in _KERNEL.findall(code)):
            raise InstrumentError(
                "TileLang now generates other code for it than the program has; keep any "
                "callback that edits the code registered, or clear TileLang's cache"
            )
    return code


def both_sources(kernel: Any) -> tuple[str, str, TileLowering]:
    """Its CUDA without and with markers. Any other difference could be in its results too."""
    function = switched_on(kernel.prim_func)
    plain, lowering = plain_cuda(kernel), TileLowering(kernel, function)
    try:
        marked = lowering.cuda()
    except Exception as error:  # TileLang has many kinds
        reason = str(error).strip().partition("\n")[0]
        raise DeclinedError(f"TileLang builds it only without its markers: {reason}") from error
    if place := _first_difference(plain, marked, function):
        raise DeclinedError(
            f"with its markers, TileLang would generate other code for {place}; move them out of "
            "the loop there, or inside its `if`"
        )
    return plain, marked, lowering


def check(kernel: Any, config: ProbeConfig) -> CheckedKernel:
    """Build it without and with markers, and probe it as the driver's boundary will."""
    if obstacle := why_not_probed(kernel):
        raise InstrumentError(obstacle)
    plain, marked, lowering = both_sources(kernel)
    warnings = [
        f"the range {each} is empty, as TileLang has moved its work elsewhere; put it round the "
        "whole step, or give it no payload but the loop's variable"
        for each in sorted(lowering.emptied)
    ]
    build = _probed(lowering, plain, marked, config)
    if build.declined:
        raise DeclinedError("; ".join(build.declined.values()))
    return CheckedKernel(build, warnings)


def _rows(code: str) -> list[tuple[str, str]]:
    """The place and the text of each line of code, less the numbers that tell variables apart."""
    return [
        (f"{file}:{line}", re.sub(r"(?<=\w)_\d+\b", "", text))
        for line, file, text in _ROW.findall(code)
        if not re.match(r'[{}]$|TL_IKET_EVENT|extern "C"', text)
    ]


def _statements(code: str) -> list[str]:
    return [text for _, text in _rows(code)]


def _first_difference(plain: str, marked: str, function: Any) -> str:
    """The first place at which the two differ by more than the markers, or nothing."""
    markers = map(TirMarker.read, nodes_in(function.body, tilelang.tvm.tirx.Evaluate))
    ignored = {":", *("{}:{}".format(*each.place) for each in markers if each)}
    before, after = (
        [row for row in _rows(code) if row[0] not in ignored] for code in (plain, marked)
    )
    for place, text in after:
        if before and text == before[0][1]:
            before.pop(0)
        elif not _HARMLESS.match(text):
            return short_path(place)
    return short_path(before[0][0]) if before else ""


def _probed(
    lowering: TileLowering, plain: str, marked: str, config: ProbeConfig
) -> InstrumentedModule:
    """By way of PTX, so that the machine-code route can compare rounding and registers."""
    kernel, shared = lowering.kernel, min(lowering.dynamic_shared, default=0)
    compiler, flags = _compiler_of(kernel)
    arch, config = _arch_of(kernel), config.by(Route.MACHINE_CODE)
    inputs = ascii((plain, marked, flags, shared, compiler.toolchain_stamp(), tilelang.__version__))
    key = cache.twin_key(encode(inputs), arch, config)
    if build := cache.recall(key):
        return build

    def to_ptx(code: str) -> str:
        # A marker becomes a comment with its name and its file, and ptxas accepts only ASCII.
        code = _NAMES.sub(lambda row: row[0].encode("ascii", "replace").decode(), code)
        try:
            with kernel.target:
                return decode(
                    bytes(compiler.compile_cuda(code, "ptx", None, [*flags, "-w"]))
                ).rstrip("\0")
        except RuntimeError as error:
            raise CompileError(str(error).rpartition(code)[2].strip()) from None

    before = to_ptx(plain)
    after = before if marked == plain else to_ptx(f"#define KERNTRACE_ENABLED\n{marked}")
    release = re.search(r"release (\d+)\.(\d+)", before)
    ptxas = tools.find_ptxas((int(release[1]), int(release[2])) if release else None)
    source = PtxSource(
        before,
        after,
        arch,
        ptxas,
        tuple(options.for_ptxas(flags)),
        config=config,
        dynamic_shared=shared,
    )
    try:
        build = build_by_best_route(source)
    except DeclinedError as error:  # which offers the PTX route, and TileLang has none
        raise DeclinedError(
            f"{error.__context__}; move its markers, or drop their payloads"
        ) from None
    cache.keep(key, build)
    cache.make_room()
    return build


def _compiler_of(kernel: Any) -> tuple[Any, list[str]]:
    """Each backend takes other options from the pass configuration."""
    from tilelang.cuda.backend import _cuda_compiler_module

    backend, configs = kernel.execution_backend, kernel.pass_configs
    compiler = _cuda_compiler_module(backend, configs)
    given = configs.get("tl.device_compile_flags", []) if backend == "tvm_ffi" else []
    given = [given] if isinstance(given, str) else list(map(str, given))
    flags = compiler.default_compile_options([*given, *(kernel.compile_flags or ())])
    if backend != "nvrtc":
        if configs.get("tl.enable_fast_math"):
            flags.append("--use_fast_math")
        if (level := configs.get("tl.ptxas_register_usage_level")) is not None:
            flags.append(f"--ptxas-options=--register-usage-level={int(level)}")
    return compiler, flags
