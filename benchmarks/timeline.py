"""What a sampled minute of training costs at exit, on two cores. Made up: it needs no GPU."""

import json
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.reading import best_of, on_two_cores
from benchmarks.shared import Row, python
from kerntrace.recording.activity_packing import inflate_activity, pack_activity, restore_activity
from kerntrace.recording.format import ACTIVITY
from tests.support.bulk import BATCH_ROWS, timeline_batches

TRAINING_STEPS, RECORDED, PICKS = 766, 480, 151  # as in a minute of Llama on an H200
PARTS = (
    "closing the recording",
    "the last of the scan, the index and the survey",
    "the summary and the export",
    "ending Python",
)
# What `kerntrace run` does, with a made-up script. It has loaded all this before that exits.
RUN = """
import gc, json, re, sys, time
from pathlib import Path
import kerntrace.cli, kerntrace.perfetto.writer, kerntrace.supervisor.watch
from kerntrace.cli.export import export_and_report
from kerntrace.config import Selection
from kerntrace.recording.writer import RecordingWriter
from kerntrace.reports.terminal import with_progress
from kerntrace.supervisor.follower import Follower
from tests.support.long_training import add_training

def note():
    peak = re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
    notes.append((time.monotonic(), int(peak) / 1024))

path, notes = Path(sys.argv[1]), []
writer = RecordingWriter(path, origin_ns=1)
follower = Follower(writer, lambda: False)
gc.freeze()
add_training(writer, *map(int, sys.argv[2:]))
writer.flush()
time.sleep(0.2)
while not follower.is_free():  # in a real minute, it has the time to keep up
    pass
note()
follower.stop()
writer.close(0)
note()
survey = follower.finish(with_progress)
note()
export_and_report(survey, str(path), path.with_suffix(".pftrace"), Selection())
note()
print(json.dumps([notes, len(survey.activity), survey.kept]))
"""


def packing():
    batches = list(timeline_batches(16 * BATCH_ROWS))
    packed = [memoryview(pack_activity(rows)) for rows in batches]
    table = np.empty(len(batches) * BATCH_ROWS, ACTIVITY)

    def unpack():
        restore_activity([inflate_activity(body, BATCH_ROWS) for body in packed], table)

    for what, work in (
        ("packing", lambda: [pack_activity(rows) for rows in batches]),
        ("unpacking", unpack),
    ):
        microseconds = best_of(30, work) / len(batches) * 1e6
        yield Row(f"{what} {BATCH_ROWS:,} rows of activity", f"{microseconds:.0f} µs")


def run_once(recording, recorded, picks):
    """Return when the script and each part ended, the peaks of memory, and the run's counts."""
    output = python("-c", RUN, recording, TRAINING_STEPS, recorded, picks)
    ended, (notes, *counts) = time.monotonic(), json.loads(output)
    clock, peaks = zip(*notes, strict=True)
    return (*clock, ended), peaks, counts


def at_exit(recording, recorded, picks, times=5):
    """But for the range, all figures are from the run with the median wait."""
    runs = [run_once(recording, recorded, picks) for _ in range(times)]
    runs.sort(key=lambda run: run[0][-1] - run[0][0])
    waits = [clock[-1] - clock[0] for clock, _, _ in runs]
    clock, peaks, (rows, records) = runs[times // 2]
    yield Row(
        f"a recording of {rows:,} rows, {recorded} launches and {records:,} records",
        f"{recording.stat().st_size / 2**20:.0f} MiB",
    )
    for part, seconds in zip(PARTS, np.diff(clock), strict=True):
        yield Row(f"  {part}", f"{seconds:.2f} s")
    wait = f"{waits[times // 2]:.2f} s ({waits[0]:.2f} to {waits[-1]:.2f})"
    yield Row("  from the script's exit to the command's", wait, "<= 3 s")
    yield Row("  peak memory before that, and in it", f"{peaks[0]:.0f} and {peaks[-1]:.0f} MiB")


def measure():
    with on_two_cores(), tempfile.TemporaryDirectory() as folder:
        yield from packing()
        yield from at_exit(Path(folder, "x.ktrace"), 0, 0)
        yield from at_exit(Path(folder, "x.ktrace"), RECORDED, PICKS)
