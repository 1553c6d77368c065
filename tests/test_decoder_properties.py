"""The decoder against the plain loop, on seeded random recordings.

Half of them are decoded a chunk at a time, so that all state has to last from one to the next.
"""

import random
from collections import Counter

import numpy as np
import pytest

import kerntrace
from kerntrace.api.results import events_of
from kerntrace.decode.catalog import Catalog
from kerntrace.decode.live import LiveDecoder
from kerntrace.recording.reader import Window, read_recording
from tests.support import plain_decoder
from tests.support.reading import in_small_steps
from tests.support.rows import as_plain, count, rows
from tests.support.synthetic import TIMER_ORIGIN, random_rings

SEEDS = range(100)


@pytest.fixture(autouse=True)
def _half_in_small_steps(monkeypatch, seed):
    if seed & 2:
        in_small_steps(monkeypatch)


def random_drains(rng, rings):
    return sorted(rng.randrange(rings.end_ns) for _ in range(rng.randint(0, 8)))


def check_against_the_plain_loop(path, rings):
    trace = kerntrace.load(path)
    assert as_plain(trace, TIMER_ORIGIN) == plain_decoder.decode(read_recording(path))
    assert trace.kept + trace.lost == rings.written
    assert sum(trace.losses["records"].to_pylist()) == trace.lost
    assert min(trace.ranges["duration_ns"].to_pylist(), default=0) >= 0
    assert min(trace.waits["duration_ns"].to_pylist(), default=0) >= 0
    return trace


@pytest.mark.parametrize("seed", SEEDS)
def test_whole_recordings(tmp_path, seed):
    rings = random_rings(seed, auto=seed % 2)
    rings.save(tmp_path / "r", random_drains(random.Random(seed), rings), late_sides=seed & 4)
    trace = check_against_the_plain_loop(tmp_path / "r", rings)
    assert (trace.lost, trace.notes) == (0, [])
    assert set(count(trace.warps, "status")) == {"complete"}


@pytest.mark.parametrize("seed", SEEDS)
def test_correct_programs_give_the_ranges_they_ran(tmp_path, seed):
    rings = random_rings(seed, tidy=True, auto=seed % 2)
    rings.save(tmp_path / "r", random_drains(random.Random(seed), rings))
    found = rows(kerntrace.load(tmp_path / "r").ranges, "name", "start_ns", "duration_ns")
    assert sorted((name, at // 32, (at + length) // 32) for name, at, length in found) == sorted(
        (name, start // 32, end // 32) for name, start, end in rings.truth
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_overwritten_records(tmp_path, seed):
    rng, rings = random.Random(seed), random_rings(seed, auto=seed % 2)
    capacities = rng.choice([8, 32, 64]), rng.choice([2, 8, 64])
    rings.save(tmp_path / "r", random_drains(rng, rings), *capacities)
    trace = check_against_the_plain_loop(tmp_path / "r", rings)
    assert not any("two writers" in note for note in trace.notes)


@pytest.mark.parametrize("seed", SEEDS)
def test_stale_and_missing_records(tmp_path, seed):
    rng, rings = random.Random(seed), random_rings(seed, auto=seed % 2)
    lap = (1024 * 0x55555400 % 2**32) << 32

    def spoil(ring, position, word):
        return rng.choices([word, 0, (word - lap) % 2**64], [30, 1, 1])[0]

    rings.save(tmp_path / "r", random_drains(rng, rings), spoil=spoil)
    check_against_the_plain_loop(tmp_path / "r", rings)


def decode_live(path, sizes, is_idle):
    decoder, start = LiveDecoder(), 1
    for end, is_last in [*((end, False) for end in sizes), (sizes[-1], True)]:
        recording = read_recording(path, Window(start, end, pid=1))
        catalog = Catalog(recording.modules)
        batches = decoder.decode(recording, catalog, start, is_idle=is_idle, is_last=is_last)
        yield events_of(batches, catalog, recording)
        start = end


def measured(tables):
    return Counter(
        (
            *(row[column] for column in ("name", "block_x", "warp", "status", "payload_int")),
            *np.array([row["start_ns"], row["start_ns"] + row["duration_ns"]]) // 32,
        )
        for each in tables
        for row in each.ranges.to_pylist()
        if row["status"] in ("complete", "split")
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_live_batches_add_up_to_the_trace(tmp_path, seed):
    rings = random_rings(seed, tidy=True, auto=seed % 2)
    is_busy = seed & 4
    sizes = rings.save(
        tmp_path / "r", random_drains(random.Random(seed), rings), late_sides=is_busy
    )
    batches, trace = (
        list(decode_live(tmp_path / "r", sizes, not is_busy)),
        kerntrace.load(tmp_path / "r"),
    )
    assert measured(batches) == measured([trace])
    assert sum(len(batch.ranges) for batch in batches) == len(trace.ranges)
    assert sum(len(batch.waits) for batch in batches) == len(trace.waits)
    assert all(set(count(batch.waits, "status")) <= {"complete"} for batch in batches)
    assert sum(len(batch.marks) for batch in batches) == len(trace.marks)
    assert sum(batch.kept for batch in batches) == rings.written
    assert sum(batch.lost for batch in batches) == 0


@pytest.mark.parametrize("seed", SEEDS)
def test_live_batches_account_for_loss(tmp_path, seed):
    rings = random_rings(seed, auto=seed % 2)
    sizes = rings.save(tmp_path / "r", random_drains(random.Random(seed), rings), 16, 4)
    tallies = list(decode_live(tmp_path / "r", sizes, seed & 4))
    assert sum(tally.kept + tally.lost for tally in tallies) == rings.written
