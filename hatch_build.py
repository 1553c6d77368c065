"""Compiles kerntrace's native libraries when a wheel is built.

They are plain shared libraries, loaded with ctypes, so one wheel serves every Python version. They
take only headers from NVIDIA, and link to nothing of CUDA.
"""

import importlib.metadata
import os
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

LIBRARIES = {
    "kerntrace/client/helper/libkerntrace_helper.so": ("CC", "cc", "*.c", ["-pthread", "-ldl"]),
    "kerntrace/compiler/libkerntrace_occupancy.so": ("CXX", "c++", "*.cpp", ["-std=c++17"]),
}


def nvidia_headers() -> Path:
    files = importlib.metadata.files("nvidia-cuda-cupti")
    return next(Path(each.locate()).parent for each in files if each.name == "cupti.h")


class NativeLibraries(BuildHookInterface):
    def initialize(self, version, build_data):
        if sys.platform != "linux":  # elsewhere, kerntrace only reads recordings
            return
        includes = "-isystem", nvidia_headers(), "-isystem", nvidia_headers() / "cccl"
        for name, (variable, default, pattern, flags) in LIBRARIES.items():
            library = Path(self.root, name)
            partial = library.with_suffix(f".{os.getpid()}.so")  # a run may have the old one mapped
            compiler = shlex.split(os.environ.get(variable, default))
            sources = sorted(library.parent.glob(pattern))
            options = (
                "-shared",
                "-fPIC",
                "-O2",
                "-Wall",
                "-Wl,--as-needed,--no-undefined",
                *includes,
            )
            try:
                subprocess.run([*compiler, *options, *sources, *flags, "-o", partial], check=True)
            except FileNotFoundError:
                sys.exit(f"Building kerntrace needs {compiler[0]}: install gcc and g++.")
            partial.replace(library)
        platform = sysconfig.get_platform().replace("-", "_")
        build_data.update(pure_python=False, tag=f"py3-none-{platform}")
        build_data["artifacts"] += LIBRARIES
