"""What several benchmarks need."""

import functools
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]


class Row(NamedTuple):
    figure: str
    kerntrace: str
    target: str = ""
    proton: str = ""
    ptx: str = ""  # where the first figure is by the machine-code route


def start(*arguments, **options):
    """Start Python with this repository on its path."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(command, env=environment, text=True, stdout=subprocess.PIPE, **options)


def python(*arguments, cwd=None):
    process = start(*arguments, cwd=cwd, stderr=subprocess.PIPE)
    output, errors = process.communicate()
    if process.returncode:
        raise RuntimeError(f"{arguments} failed:\n{errors[-3000:]}")
    return output


@functools.cache
def proton(job):
    """Run a job of benchmarks/proton.py in a process of its own. Empty without Triton."""
    if not all(map(importlib.util.find_spec, ("triton", "torch"))):
        return {}
    with tempfile.TemporaryDirectory() as folder:
        python("-m", "benchmarks.proton", job, cwd=folder)
        return json.loads(Path(folder, "result.json").read_text())


def by_both_routes(measure):
    """Call it with options that make CuPy build afresh: for machine code, and then for PTX."""
    from kerntrace.client.recorders import recorder
    from kerntrace.config import Route

    results, usual = [], recorder.config
    try:
        for route in (Route.MACHINE_CODE, Route.PTX):
            recorder.config = usual.by(route)
            results.append(measure((f"-DBY_{route.name}",)))
    finally:
        recorder.config = usual
    return results


def shown(results, name, pattern):
    return pattern.format(results[name]) if name in results else "needs Triton"
