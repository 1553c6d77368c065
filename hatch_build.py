"""Compiles kerntrace's native libraries when a wheel is built.

They are plain shared libraries, loaded with ctypes, so one wheel serves every Python version. They
take only headers from NVIDIA, and link to nothing of CUDA.
"""

import importlib.metadata
import os
import runpy
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PACKAGE = Path(__file__).with_name("kerntrace")


def nvidia_headers():
    files = importlib.metadata.files("nvidia-cuda-cupti")
    folder = next(Path(each.locate()).parent for each in files if each.name == "cupti.h")
    return "-isystem", folder, "-isystem", folder / "cccl"


def libraries(scratch):
    """Each one's name, its compiler's variable and default, and that compiler's arguments."""
    recipe = runpy.run_path(str(PACKAGE / "common" / "native_build.py"))
    yield recipe["LIBRARY"], "CC", "cc", ["-O3", *recipe["compiler_arguments"]()]
    if sys.platform == "linux":  # elsewhere, kerntrace only reads recordings
        common = "-O2", "-Wl,--as-needed,--no-undefined", *nvidia_headers()
        helper = *common, *sorted(PACKAGE.glob("client/helper/*.c")), "-pthread", "-ldl"
        yield "client/helper/libkerntrace_helper.so", "CC", "cc", helper
        # The boundary depends on the real driver by a name that `kerntrace run` gives it, so that
        # a look-up of anything that it lacks goes on there.
        stub = Path(scratch, "libkerntrace_driver.so")
        yield stub, "CC", "cc", ("-xc", os.devnull, f"-Wl,-soname,{stub.name}")
        names = "gate.c", "protocol.c", "requests.c"
        shared = (PACKAGE / "client" / "helper" / name for name in names)
        boundary = (
            *common,
            *sorted(PACKAGE.glob("client/boundary/*.c")),
            *shared,
            "-pthread",
            "-ldl",
        )
        boundary += "-Wl,-soname,libcuda.so.1,-Bsymbolic,--no-as-needed,-z,nodelete", stub
        yield "client/boundary/libkerntrace_boundary.so", "CC", "cc", boundary
        occupancy = *common, PACKAGE / "compiler" / "occupancy.cpp", "-std=c++17"
        yield "compiler/libkerntrace_occupancy.so", "CXX", "c++", occupancy


class NativeLibraries(BuildHookInterface):
    def initialize(self, version, build_data):
        scratch = tempfile.TemporaryDirectory()
        for name, variable, default, arguments in libraries(scratch.name):
            library = PACKAGE / name
            partial = library.with_suffix(f".{os.getpid()}.so")  # a run may have the old one mapped
            compiler = shlex.split(os.environ.get(variable, default))
            try:
                command = *compiler, "-shared", "-fPIC", "-Wall", *arguments, "-o", partial
                subprocess.run(command, check=True)
            except FileNotFoundError:
                sys.exit(f"Building kerntrace needs {compiler[0]}: install gcc and g++.")
            partial.replace(library)
            if library.is_relative_to(PACKAGE):
                build_data["artifacts"].append(f"kerntrace/{name}")
        scratch.cleanup()
        platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data.update(pure_python=False, tag=f"py3-none-{platform}")
