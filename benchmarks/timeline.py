"""What a sampled minute of training costs at exit, on two cores. Made up: it needs no GPU."""

import json
import tempfile
from pathlib import Path

from benchmarks.reading import best_of, on_two_cores
from benchmarks.shared import Row, python
from kerntrace.recording.activity_packing import pack_activity, unpack_activity
from tests.support.bulk import BATCH_ROWS, timeline_batches, write_sampled_run, write_timeline

ROWS, PICKS = 3_600_000, 600
STEPS = "following the run", "reading the rows", "the survey", "the summary and the export"
# What `kerntrace run` does. It has loaded all this, and followed the file, before the script exits.
AT_EXIT = """
import json, re, sys, time
from pathlib import Path
import kerntrace.analysis.details, kerntrace.perfetto.writer
from kerntrace.cli.export import export_and_report
from kerntrace.config import Selection
from kerntrace.decode.catalog import Catalog
from kerntrace.decode.scan import Scanner
from kerntrace.decode.survey import Survey
from kerntrace.recording.reader import Reader, Window

def note():
    peak = re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
    steps.append((time.perf_counter(), int(peak) / 1024))

path, steps = Path(sys.argv[1]), []
note()
reader = Reader(path, Window(0, None))
reader.read_on()
scanner, catalog = Scanner(), Catalog(reader.so_far.modules)
scanner.advance(reader.so_far, catalog, None)
note()
recording = reader.recording()
note()
survey = Survey(recording, catalog, scanner.finish(recording, catalog))
note()
export_and_report(survey, str(path), path.with_suffix(".pftrace"), Selection())
note()
print(json.dumps(steps))
"""


def packing():
    batches = list(timeline_batches(100 * BATCH_ROWS))
    packed = [memoryview(pack_activity(rows)) for rows in batches]
    for what, work in (
        ("packing", lambda: [pack_activity(rows) for rows in batches]),
        ("unpacking", lambda: [unpack_activity(body, BATCH_ROWS) for body in packed]),
    ):
        microseconds = best_of(5, work) / len(batches) * 1e6
        yield Row(f"{what} {BATCH_ROWS:,} rows of activity", f"{microseconds:.0f} µs")


def at_exit(recording, times=5):
    """All figures are from the run that was quickest to exit."""
    runs = [json.loads(python("-c", AT_EXIT, recording)) for _ in range(times)]
    clock, peaks = zip(*min(runs, key=lambda steps: steps[-1][0] - steps[1][0]), strict=True)
    for number, step in enumerate(STEPS):
        seconds, added = (each[number + 1] - each[number] for each in (clock, peaks))
        yield Row(f"  {step}, and the peak's rise", f"{seconds:.2f} s, {added:.0f} MiB")
    yield Row("  at exit, which is all but the first", f"{clock[-1] - clock[1]:.2f} s", "<= 3 s")
    yield Row("  peak memory", f"{peaks[-1]:.0f} MiB")


def measure():
    with on_two_cores(), tempfile.TemporaryDirectory() as folder:
        yield from packing()
        recording = write_timeline(Path(folder, "x.ktrace"), ROWS)
        size = recording.stat().st_size
        yield Row(f"a timeline of {ROWS:,} rows", f"{size / 2**20:.1f} MiB")
        yield Row("  bytes for each row", f"{size / ROWS:.1f}")
        yield from at_exit(recording)
        size = write_sampled_run(recording, ROWS, PICKS).stat().st_size
        yield Row(f"the same, with {PICKS} picks of 100 kernels", f"{size / 2**20:.0f} MiB")
        yield from at_exit(recording, times=3)
