"""From the end of a script to a trace on disk."""

import os
import re
import select
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks.shared import ROOT, Row, proton, shown, start

BLOCKS, WARPS, RANGES = 1100, 8, 59  # with the warps' own slices, 528,000
WORKLOAD = ROOT / "benchmarks" / "workload.py"


def after_the_exit(trace, *shape, options=()):
    """Return the seconds until the trace is there and until the command ends, and its summary."""
    trace.unlink(missing_ok=True)
    command = "-m", "kerntrace", "run", *options, "-o", trace, WORKLOAD, *shape
    with start(*command, stderr=subprocess.PIPE) as run:
        script = os.pidfd_open(int(run.stdout.readline()))
        select.select([script], [], [])
        exited = time.perf_counter()
        while not trace.exists() and run.poll() is None:
            time.sleep(0.001)
        on_disk, summary = time.perf_counter(), run.communicate()[1]
        return on_disk - exited, time.perf_counter() - exited, summary


def measure():
    with tempfile.TemporaryDirectory() as folder:
        trace, recording = Path(folder, "x.pftrace"), Path(folder, "x.ktrace")
        seconds = sorted(after_the_exit(trace, BLOCKS, WARPS, RANGES)[0] for _ in range(3))[1]
        slices = BLOCKS * WARPS * (RANGES + 1)
        size, theirs = trace.stat().st_size / slices, proton("export")
        figure = f"script's exit to {slices:,} slices on disk"
        yield Row(figure, f"{seconds:.2f} s", "<= 0.15 s", shown(theirs, "seconds", "{:.2f} s"))
        yield Row("bytes per slice", f"{size:.1f}", "<= 7", shown(theirs, "bytes", "{:.0f}"))
        if theirs:
            yield Row("  sooner than Proton", f"{theirs['seconds'] / seconds:.0f}x", ">= 10x")
            yield Row("  smaller than Proton", f"{theirs['bytes'] / size:.0f}x", ">= 15x")

        # One launch that writes 100 million records a second, until they fill a GiB of the file.
        _, seconds, summary = after_the_exit(
            trace, 132, 8, 400_000, 21_120, options=["--max-size=4G"]
        )
        kept, lost = map(
            int, re.search(r"in (\d+) records; lost (\d+)", summary.replace(",", "")).groups()
        )
        size = recording.stat().st_size
        yield Row(
            f"script's exit to the end, for {size / 2**30:.2f} GiB recorded",
            f"{seconds:.2f} s",
            "<= 3 s",
        )
        yield Row(
            f"  bytes for each of {kept / 1e6:.0f} M records ({lost:,} lost)", f"{size / kept:.1f}"
        )
