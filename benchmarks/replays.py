"""A decode loop, replayed from a graph of 100 short kernels, with a wait after each replay."""

import re
import subprocess
import sys
import tempfile

from benchmarks.shared import ROOT, Row

SOURCE, REPLAYS = ROOT / "tests" / "support" / "replays.cu", 6000


def measure():
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["nvcc", "-arch=native", SOURCE, "-o", "replays"], cwd=folder, check=True)

        def replay_us(*before):
            command = *before, "./replays", str(REPLAYS), "never"
            done = subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True)
            return float(re.search(r"replay ([\d.]+)", done.stderr)[1])

        plain, run = replay_us(), (sys.executable, "-m", "kerntrace", "run")
        for options in (["--auto"], ["--auto", "--no-cupti"], []):
            figure = " ".join([f"a replay of {plain:.0f} µs, kerntrace run", *options])
            yield Row(figure, f"{replay_us(*run, *options) / plain - 1:+.1%}", "<= 3%")
