"""Where kerntrace's own files are, and how it writes the user's."""

from __future__ import annotations

import contextlib
import os
import struct
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from kerntrace.errors import KerntraceError, MissingToolError

PACKAGE_DIR = Path(__file__).resolve().parents[1]
# A wheel has instrument/ inside the package, and a checkout has it alongside.
INSTRUMENT_DIR = next(
    folder
    for folder in (PACKAGE_DIR / "instrument", PACKAGE_DIR.parent / "instrument")
    if folder.is_dir()
)
_ELF_SECTION_TABLE = struct.Struct("<40xQ10xHH")


def get_include() -> str:
    """Return the folder that holds `kerntrace.cuh`, for the compiler's `-I` option."""
    return str(INSTRUMENT_DIR)


def cache_folder() -> Path:
    if chosen := os.environ.get("KERNTRACE_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "kerntrace")


def short_path(path: str | Path) -> str:
    """Name a file relative to the working directory if it lies within it."""
    absolute = Path(os.path.abspath(path))
    here = Path.cwd()
    return str(absolute.relative_to(here) if absolute.is_relative_to(here) else absolute)


def check_output(output: Path, *inputs: Path) -> None:
    """Refuse, before any work is done, an output that cannot or must not be written."""
    if output.is_dir():
        raise KerntraceError(f"{output} is a folder; name a file")
    if output.exists() and any(path.exists() and output.samefile(path) for path in inputs):
        raise KerntraceError(f"the output {output} is also the input; choose another name")
    if not output.parent.is_dir():
        raise KerntraceError(f"the folder {output.parent} does not exist; create it first")
    if not os.access(output.parent, os.W_OK):
        raise KerntraceError(f"cannot write to the folder {output.parent}; choose another")


@contextlib.contextmanager
def replace_atomically(path: Path) -> Iterator[BinaryIO]:
    """Write a file that takes `path`'s place only once it is complete."""
    partial = path.with_name(f".kerntrace-{os.urandom(6).hex()}.partial")
    try:
        with partial.open("xb") as file:
            yield file
        partial.replace(path)
    except OSError as error:
        if error.filename in (None, str(partial)):
            error.filename, error.filename2 = str(path), None
        raise
    finally:
        partial.unlink(missing_ok=True)


def native_library(name: str) -> Path:
    """One that was built with the package. Loading a truncated one would end the process."""
    path = PACKAGE_DIR / name
    if not path.is_file() or (sys.platform == "linux" and not is_whole_elf(path.read_bytes())):
        raise MissingToolError(f"{path} is missing or damaged; install kerntrace again")
    return path


def is_whole_elf(data: bytes) -> bool:
    """Whether a library or a cubin reaches to the end of its section table, which comes last."""
    if len(data) < _ELF_SECTION_TABLE.size:
        return False
    table_at, entry_bytes, entries = _ELF_SECTION_TABLE.unpack_from(data)
    return bool(len(data) >= table_at + entry_bytes * entries > 0)


def write_file(path: Path, data: bytes) -> None:
    """Unlike `Path.write_bytes`, this names the file when the disk is full."""
    with replace_atomically(path) as file:
        file.write(data)
