"""Builds the C library that `kerntrace run` lends to the processes that it traces."""

from __future__ import annotations

import ctypes
import hashlib
import os
import shutil
import subprocess
from pathlib import Path

from kerntrace.common.files import cache_folder
from kerntrace.errors import KerntraceError

PATH_VARIABLE = "KERNTRACE_HELPER"
_SOURCES = [Path(__file__).with_name(name) for name in ("activity.c", "attach.c")]
_PREFIX = "kerntrace-activity-"


def build(spare_folder: Path) -> Path:
    """Return the library, or raise an error that says why there is none."""
    system = f"{os.uname().machine} {os.confstr('CS_GNU_LIBC_VERSION')}"
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, _SOURCES)) + system.encode())
    name, folder = f"{_PREFIX}{digest.hexdigest()[:16]}.so", cache_folder().absolute()
    if loads(folder / name):
        return folder / name
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError:
        folder = spare_folder
    return _compile((folder if os.access(folder, os.W_OK) else spare_folder) / name)


def _compile(library: Path) -> Path:
    compiler = next(filter(None, map(shutil.which, ("cc", "gcc", "clang"))), None)
    if not compiler:
        raise KerntraceError("its helper needs a C compiler; install gcc")
    partial = library.with_suffix(f".{os.getpid()}.partial")
    command = [compiler, "-shared", "-fPIC", "-pthread", *_SOURCES, "-ldl", "-o", partial]
    done = subprocess.run(list(map(str, command)), stdin=subprocess.DEVNULL, capture_output=True)
    if done.returncode:
        complaint = done.stderr.decode(errors="replace").strip().partition("\n")[0]
        raise KerntraceError(f"its helper does not compile ({complaint})")
    partial.replace(library)
    if not loads(library):
        raise KerntraceError(f"no library loads from {library.parent}; set KERNTRACE_CACHE_DIR")
    return library


def loads(library: Path) -> bool:
    try:
        return hasattr(ctypes.CDLL(str(library)), "InitializeInjection")
    except OSError:
        return False


def is_ours(path: str) -> bool:
    return os.path.basename(path).startswith(_PREFIX)
