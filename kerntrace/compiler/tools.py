"""Finds and runs NVIDIA's tools: NVRTC, ptxas and nvdisasm."""

from __future__ import annotations

import functools
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cuda.pathfinder import find_nvidia_binary_utility, find_nvidia_header_directory

from kerntrace.common.files import is_whole_elf, write_file
from kerntrace.common.text import decode, encode
from kerntrace.errors import (
    INSTALL_HINT,
    CompileError,
    KerntraceError,
    MissingToolError,
    UnreadableCubinError,
)

_FILE_NAME = re.compile(r'^\s*\.file\s.*(?="$)', re.MULTILINE)
_PTX_VERSION = re.compile(r"^\.version (\d+)\.(\d+)", re.MULTILINE)
_BARE_SM90 = "--binary", "SM90a", "--no-dataflow"


@dataclass(frozen=True)
class Ptx:
    text: str
    log: str
    lowered_names: dict[str, str]


@dataclass(frozen=True)
class Cubin:
    image: bytes
    log: str


@functools.cache
def _nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        raise MissingToolError(f"NVRTC was not found; {INSTALL_HINT}") from error
    return nvrtc


def nvrtc_version() -> tuple[int, int]:
    _, major, minor = _nvrtc().nvrtcVersion()
    return major, minor


def compile_to_ptx(
    source: str,
    file_name: str,
    options: Sequence[str],
    name_expressions: Sequence[str] = (),
    headers: Mapping[str, bytes] = {},
) -> Ptx:
    """`headers` take the place of the files that are included under those names."""
    nvrtc = _nvrtc()
    _, program = nvrtc.nvrtcCreateProgram(
        encode(source),
        os.fsencode(file_name),
        len(headers),
        list(headers.values()),
        list(map(os.fsencode, headers)),
    )

    def read(what: str) -> str:
        _, size = getattr(nvrtc, f"nvrtcGet{what}Size")(program)
        buffer = bytearray(size)
        getattr(nvrtc, f"nvrtcGet{what}")(program, buffer)
        return decode(bytes(buffer).rstrip(b"\0"))

    try:
        for expression in name_expressions:
            nvrtc.nvrtcAddNameExpression(program, encode(expression))
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), list(map(encode, options)))
        log = read("ProgramLog")
        if status != 0:
            raise CompileError(log.strip() or f"NVRTC failed with {status.name}")
        lowered = {
            expression: nvrtc.nvrtcGetLoweredName(program, encode(expression))[1].decode()
            for expression in name_expressions
        }
        # ptxas cannot read the escape that NVRTC writes for a quote in a file's name.
        ptx = _FILE_NAME.sub(lambda name: name[0].replace('\\"', "\\042"), read("PTX"))
        return Ptx(ptx, log, lowered)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def toolkit_includes() -> list[str]:
    """The options that let NVRTC find CUDA's own headers, such as cuda_fp16.h."""
    folders = map(find_nvidia_header_directory, ("cudart", "cccl"))
    return [f"-I{folder}" for folder in dict.fromkeys(folders) if folder]


def _candidates(tool: str) -> list[str]:
    if chosen := os.environ.get(f"KERNTRACE_{tool.upper()}"):
        return [chosen]
    on_path, in_toolkit = (shutil.which(tool, path=each) for each in (None, "/usr/local/cuda/bin"))
    found = find_nvidia_binary_utility(tool), on_path, in_toolkit
    return list(dict.fromkeys(filter(None, found)))


def _run(command: Sequence[str], folder: str | None = None) -> tuple[bool, str]:
    try:
        done = subprocess.run(
            command,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
    except OSError as error:
        raise MissingToolError(f"cannot run {command[0]}: {error.strerror}") from error
    return done.returncode == 0, done.stdout.decode(errors="replace")


@dataclass(frozen=True)
class Ptxas:
    path: str
    version: tuple[int, ...]

    def knows(self, arch: str) -> bool:
        return f"'{arch}'" in _run([self.path, "--help"])[1]

    def within_version(self, ptx: str) -> str:
        """Lower the version that PTX declares to the newest that this ptxas reads.

        pip may install a newer nvJitLink beside it, which stamps its own version on all its PTX.
        An instruction that really is newer still fails to assemble.
        """
        declared = _PTX_VERSION.search(ptx)
        newest = _newest_ptx(self.path)
        if not declared or not newest or (int(declared[1]), int(declared[2])) <= newest:
            return ptx
        return _PTX_VERSION.sub(".version {}.{}".format(*newest), ptx, count=1)

    def assemble(self, ptx: str, arch: str, options: Sequence[str]) -> Cubin:
        with tempfile.TemporaryDirectory(prefix="kerntrace-") as folder:
            # ptxas accepts only ASCII, even in comments.
            write_file(Path(folder, "module.ptx"), ptx.encode("ascii", errors="replace"))
            arguments = ["-v", f"-arch={arch}", *options, "module.ptx", "-o", "module.cubin"]
            succeeded, log = _run([self.path, *arguments], folder)
            if not succeeded:
                lines = (line for line in log.splitlines() if not line.startswith("ptxas info"))
                if complaint := "\n".join(lines).strip():
                    raise CompileError(complaint)
                raise KerntraceError(
                    f"ptxas failed without a word; check for free memory, and for room in "
                    f"{tempfile.gettempdir()}"
                )
            if not is_whole_elf(image := Path(folder, "module.cubin").read_bytes()):
                raise KerntraceError(
                    f"ptxas could not write all its output; make room in {tempfile.gettempdir()}"
                )
            return Cubin(image, log)


@functools.cache
def _newest_ptx(ptxas: str) -> tuple[int, int] | None:
    known = re.findall(r"^(\d+)\.(\d+)$", _run([ptxas, "--list-version"])[1], re.MULTILINE)
    return max(((int(major), int(minor)) for major, minor in known), default=None)


@functools.cache
def ptxas_at(path: str) -> Ptxas | None:
    version = re.search(r", V(\d+)\.(\d+)\.(\d+)", _run([path, "--version"])[1])
    return Ptxas(os.path.abspath(path), tuple(map(int, version.groups()))) if version else None


@functools.cache
def find_ptxas(match: tuple[int, int] | None = None) -> Ptxas:
    """Find the ptxas closest to an NVRTC version: an older one cannot read its PTX."""
    found = list(filter(None, map(ptxas_at, _candidates("ptxas"))))
    if match:
        found = [each for each in found if match <= each.version[:2] < (match[0] + 1, 0)]
        found.sort(key=lambda each: each.version[:2])
    if not found:
        wanted = f" for CUDA {match[0]}.{match[1]}" if match else ""
        raise MissingToolError(
            f"ptxas{wanted} was not found; {INSTALL_HINT}, or name one in KERNTRACE_PTXAS"
        )
    return found[0]


def _nvdisasms() -> list[str]:
    if not (paths := _candidates("nvdisasm")):
        raise MissingToolError(f"nvdisasm was not found; {INSTALL_HINT}")
    return paths


def _run_nvdisasm(image: bytes, options: Sequence[str]) -> tuple[str | None, str]:
    """Return the output of the first nvdisasm that succeeds, or else the last that was tried."""
    paths = _nvdisasms()
    with tempfile.TemporaryDirectory(prefix="kerntrace-") as folder:
        write_file(file := Path(folder, "module.cubin"), image)
        for path in paths:
            succeeded, output = _run([path, *options, str(file)])
            if succeeded:
                return output, path
    return None, paths[-1]


def disassemble(cubin: bytes, options: Sequence[str] = ("--print-line-info",)) -> str:
    """Return a cubin's machine code, by default with the source line of each instruction."""
    output, path = _run_nvdisasm(cubin, ["--print-code", *options])
    if output is None:
        raise UnreadableCubinError(f"{path} cannot read this cubin; {INSTALL_HINT}")
    return output


def disassemble_sm90(code: bytes) -> str:
    """Read bare instructions. If any is not valid, the answer is empty."""
    return _run_nvdisasm(code, _BARE_SM90)[0] or ""


def command_for_sm90(file: str) -> list[str]:
    return [_nvdisasms()[0], *_BARE_SM90, file]
