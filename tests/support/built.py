"""Builds with `kerntrace nvcc`, and reads the tables that it leaves."""

import json
import re
import shlex
import subprocess
import sys

from tests.support.commands import ROOT, write


def stand_in(folder):
    """What pip installs as kerntrace-nvcc, for this interpreter."""
    code = "from kerntrace.cli.nvcc import main; main()"
    path = write(
        folder / "kerntrace-nvcc",
        f"#!/bin/sh\nexec {shlex.quote(sys.executable)} -c '{code}' \"$@\"\n",
    )
    path.chmod(0o755)
    return path


def build_cmake_example(folder, compiler, flags=""):
    options = f"-DCMAKE_CUDA_COMPILER={compiler}", f"-DCMAKE_CUDA_FLAGS={flags}"
    for command in (
        ["-S", ROOT / "examples" / "cmake", "-B", folder, *options],
        ["--build", folder, "-j2"],
    ):
        done = subprocess.run(["cmake", *command], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        assert "warning" not in done.stderr
    return folder / "smooth"


def tables_in(path):
    """Those that are not compressed: in cubins, and in PTX files."""
    data = path.read_bytes()
    if data.startswith(b"//"):
        numbers = re.search(rb"kerntrace_table\[\d+\] = \{(.*?)\}", data)[1]
        data = bytes(map(int, numbers.split(b",")))
    found = re.findall(rb'\{"(?:digest|kernels)": .*?"left_out": \[.*?\]\}', data)
    return list(map(json.loads, found))


def kinds_in(table):
    return {site["name"] for site in table["sites"]} - {""}
