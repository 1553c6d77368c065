"""Builds examples/cute_iket.py's kernel into two programs that run without CuTe DSL.

It needs no GPU: python -m tests.languages.cute_program FOLDER
"""

import importlib.util
import subprocess
import sys
from pathlib import Path

from cuda.pathfinder import find_nvidia_binary_utility

from kerntrace.protocol import MARKERS_VARIABLE
from tests.support.commands import cli, python, with_repository, write

EXPORT = """
from tests.languages.cute_kernels import example
example().export_to_c(".", "decay", "decay")
"""


def build(folder):
    """Make marked/decay and plain/decay."""
    marked, plain = (write(folder / name / "export.py", EXPORT) for name in ("marked", "plain"))
    cli("run", marked, cwd=marked.parent, env=with_repository() | {MARKERS_VARIABLE: "1"})
    python(plain, cwd=plain.parent, env=with_repository())
    nvcc = Path(find_nvidia_binary_utility("nvcc"))
    package = Path(importlib.util.find_spec("nvidia_cutlass_dsl").submodule_search_locations[0])
    runtime = package / "cu13" / "lib" / "libcuda_dialect_runtime_static.a"
    inputs = Path(__file__).with_name("cute_main.cpp"), "decay.o", runtime
    for script in (marked, plain):
        command = nvcc, "-I.", f"-L{nvcc.parents[1] / 'lib'}", *inputs, "-o", "decay"
        subprocess.run(command, cwd=script.parent, check=True)


if __name__ == "__main__":
    build(Path(sys.argv[1]).resolve())
