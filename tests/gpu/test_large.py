"""Runs whose recordings have many segments, and which the supervisor scans as they grow."""

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet
import pytest

from kerntrace.decode.catalog import Catalog
from kerntrace.decode.index import read_index
from kerntrace.decode.scan import scan_recording
from kerntrace.recording.reader import read_recording
from tests.support import kernels
from tests.support.commands import cli_in_process
from tests.support.rows import count, rows

pytestmark = [pytest.mark.requires_gpu, pytest.mark.alone]
BLOCKS, REPLAYS = 1000, 150
REPLAYING = f"""
import time
kernel, out = cupy.RawKernel(DIVERGENT, "divergent"), cupy.zeros({BLOCKS} * 64, "i4")
kernel.compile()
with cupy.cuda.Stream(non_blocking=True) as stream:
    stream.begin_capture()
    kernel(({BLOCKS},), (64,), (out, np.int32(len(out))))
    graph = stream.end_capture()
    for _ in range({REPLAYS}):
        graph.launch()
        stream.synchronize()
        time.sleep(0.005)
"""


def test_replays_of_warps_that_split(run, tmp_path):
    done, trace = run(REPLAYING, DIVERGENT=kernels.DIVERGENT)
    assert (trace.lost, "Medians and p99s are good to" in done.stderr) == (0, True)
    assert count(trace.launches, "blocks", "warps", "partial_warps") == {
        (BLOCKS, 2 * BLOCKS, 0): REPLAYS
    }
    counts = trace.ranges.group_by(["launch", "name"]).aggregate([([], "count_all")])
    assert count(counts, "name", "count_all") == {
        **{(name, 2 * BLOCKS): REPLAYS for name in ("whole", "odd", "even")},
        ("trip", 6 * BLOCKS): REPLAYS,
    }
    assert pc.all(pc.is_in(trace.ranges["status"], pyarrow.array(["complete", "split"]))).as_py()

    recording = read_recording(tmp_path / "script.ktrace")
    catalog = Catalog(recording.modules)
    saved, scanned = read_index(recording, catalog), scan_recording(recording, catalog)
    assert scanned.launches["last_segment"].max() > 1
    for name in ("launches", "cells", "ordinals"):
        assert np.array_equal(getattr(saved, name), getattr(scanned, name))

    options = "--launches=100-", "--sms=3-9", "-o", "some.parquet"
    cli_in_process("export", "script.ktrace", *options, cwd=tmp_path)
    some = pyarrow.parquet.read_table(tmp_path / "some.parquet").filter(pc.field("kind") == "range")
    is_asked = (pc.field("launch") >= 100) & pc.field("sm").isin(range(3, 10))
    columns = "warp_id", "launch", "name", "start_ns", "duration_ns"
    assert sorted(rows(some, *columns)) == sorted(rows(trace.ranges.filter(is_asked), *columns))


def test_a_hang_after_a_long_run_is_reported(run):
    hang = 'cupy.RawKernel(TICKS, "ticks")((1,), (32,), (np.int32(3), np.int32(2 * 10**9)))'
    script = f"{REPLAYING}{hang}\ncupy.cuda.Device().synchronize()"
    done, _ = run(script, "--hang-after=1", DIVERGENT=kernels.DIVERGENT, TICKS=kernels.TICKS)
    assert f"Launch {REPLAYS} (ticks) had not finished, with 1 warp left" in done.stderr
