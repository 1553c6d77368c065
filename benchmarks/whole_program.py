"""What `kerntrace run --auto` adds to an eager Llama script, until it has printed its result."""

import os
import subprocess
import tempfile
import time
from unittest import mock

from benchmarks.shared import ROOT, Row, start

SCRIPT = ROOT / "tests" / "unedited" / "llama.py", "eager", 1


def seconds_to_result(folder, *command):
    with mock.patch.dict(os.environ, KERNTRACE_CACHE_DIR=folder, PYTHONUNBUFFERED="1"):
        begun = time.perf_counter()
        with start(*command, *SCRIPT, cwd=folder, stderr=subprocess.DEVNULL) as process:
            assert process.stdout.readline().startswith("digest")
            return time.perf_counter() - begun


def measure():
    with tempfile.TemporaryDirectory() as folder:
        plain = min(seconds_to_result(folder) for _ in range(2))
        for caches, target in (("empty", "<= 15 s"), ("warm", "<= 2 s")):
            added = seconds_to_result(folder, "-m", "kerntrace", "run", "--auto") - plain
            yield Row(f"added to Llama's {plain:.1f} s, {caches} caches", f"{added:.1f} s", target)
