"""Short programs that write faster than any drain, and are given no option for sampling."""

import json
import subprocess
import tempfile
from pathlib import Path

from benchmarks.shared import Row, python

HERE = Path(__file__).parent
SCRIPT, GRAPH_NODES, REPLAYS = HERE / "burst_kernels.py", 100, 2000


def judge(figure, recording, kernel, launches):
    summary = json.loads(python("-m", "kerntrace", "summary", recording, "--json"))
    (found,) = (each for each in summary["kernels"] if each["name"] == kernel)
    counted = f"{'' if found['launches_is_exact'] else 'at least '}{found['launches']:,}"
    yield Row(f"{figure}: records lost", f"{summary['lost']:,}", "0")
    yield Row("  launches counted", counted, f"{launches:,}")
    yield Row("  of them, recorded", f"{found['recorded_launches']:,}")


def measure():
    with tempfile.TemporaryDirectory() as folder:
        build = "nvcc", "-arch=native", HERE / "tiny_replays.cu", "-o", "tiny_replays"
        subprocess.run(build, cwd=folder, check=True)
        replays = "--auto", "./tiny_replays", GRAPH_NODES, REPLAYS
        for figure, kernel, launches, command in (
            ("Attention with four ranges a step", "attention", 7, (SCRIPT, "attention", 7)),
            ("A persistent GEMM by TMA", "persistent_gemm", 5, ("--auto", SCRIPT, "gemm", 5)),
            ("A graph of one-block kernels", "rotate", GRAPH_NODES * REPLAYS, replays),
        ):
            python("-m", "kerntrace", "run", "-o", f"{kernel}.pftrace", *command, cwd=folder)
            yield from judge(figure, Path(folder, f"{kernel}.ktrace"), kernel, launches)
