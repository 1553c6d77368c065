"""What `kerntrace run` loses at a steady rate, over several laps of every ring."""

import re
import subprocess
import tempfile

from benchmarks.export import WORKLOAD
from benchmarks.shared import Row, start

BLOCKS, WARPS, SECONDS = 132, 8, 0.5


def run_at(rate, folder):
    """Return the rate at which records were written, and how many were lost."""
    ranges = int(rate * SECONDS / 2 / (BLOCKS * WARPS))
    shape = BLOCKS, WARPS, ranges, int(SECONDS * 1e9 / ranges)
    run = start("-m", "kerntrace", "run", WORKLOAD, *shape, cwd=folder, stderr=subprocess.PIPE)
    summary = run.communicate()[1].replace(",", "")
    found = re.search(
        r"launch of \D*([\d.]+) ms.* in (\d+) records; lost (\d+)", summary, re.DOTALL
    )
    assert found, summary
    milliseconds, kept, lost = map(float, found.groups())
    assert kept + lost == BLOCKS * WARPS * (2 * ranges + 5)
    return (kept + lost) / milliseconds * 1e3, int(lost)


def measure():
    with tempfile.TemporaryDirectory() as folder:
        for rate in (150e6, 301e6, 450e6):
            written, lost = run_at(rate, folder)
            figure = f"lost at {written / 1e6:.0f} million records a second, for {SECONDS} s"
            yield Row(figure, f"{lost:,}", "0" if rate < 450e6 else "", "no live drain")
            if lost:
                break
