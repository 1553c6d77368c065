"""The drain's bookkeeping, over plain host memory laid out like the rings. No GPU is involved."""

import random

import numpy as np
import pytest

from kerntrace.common.buffers import Buffers
from kerntrace.common.spans import parse_spans
from kerntrace.config import ProbeConfig
from kerntrace.device import gathering
from kerntrace.device.copy_plan import plan_copies
from kerntrace.device.drain import Drain
from kerntrace.device.rings import choose_geometry
from kerntrace.errors import DeviceError
from kerntrace.recording.format import SourceInfo
from kerntrace.recording.reader import read_recording
from kerntrace.recording.writer import RecordingWriter
from kerntrace.ring_layout import CONTROL_BYTES, STOPPED, Geometry
from tests.support.host_rings import MAIN_AT, HostRings
from tests.support.reading import pieces_of

GEOMETRY = Geometry(sms=2, slots_per_sm=4, main_bytes=1024, side_bytes=256)


def word(ring, position):
    return ring << 20 | position & 0xFFFFF | ((16 << 18) + position * 8 * 0x55555400) % 2**32 << 32


class WrittenRings(HostRings):
    def __init__(self, staging_records):
        super().__init__(GEOMETRY, staging_records)
        self.written = np.zeros(GEOMETRY.slots * 32, int)

    def record(self, ring, count, publish=True):
        slot, lane = divmod(ring, 32)
        size = GEOMETRY.side_bytes if lane else GEOMETRY.main_bytes
        base = MAIN_AT + (GEOMETRY.side_offset + ring * size if lane else slot * size)
        end = self.written[ring] = int(self.written[ring]) + count
        for position in range(max(end - count, end - size // 8), end):
            self.memory.view("<u8")[(base + position * 8 % size) // 8] = word(ring, position)
        row = self.memory.view("<u4")[CONTROL_BYTES // 4 + slot * 40 :]
        row[3] = 1 << 5
        if publish:
            row[4 + lane] = end * 8 % 2**32


@pytest.fixture
def setup(tmp_path):
    def make(staging_records=4096, **options):
        rings, writer = WrittenRings(staging_records), RecordingWriter(tmp_path / "r")
        source = SourceInfo(0, 1, 0, "none", 2, 4, 1024, 256, 32, 1, 0)
        writer.add_source(source)
        drain = Drain(rings, writer, source, **options)

        def finish():
            """Check each record that was kept, and return how many were lost."""
            rings.during_copy = lambda: None
            drain.finish()
            writer.close()
            pieces, accounted = pieces_of(read_recording(writer.path)), np.zeros_like(rings.written)
            for _, ring, position, overwritten, *_, found in pieces:
                assert found == [word(ring, position + index) for index in range(len(found))]
                accounted[ring] += len(found) + overwritten
            assert accounted.tolist() == rings.written.tolist()
            return sum(piece.overwritten for piece in pieces)

        return rings, drain, finish

    return make


@pytest.mark.parametrize(("count", "lost"), [(127, 0), (128, 0), (129, 1), (12_800, 12_672)])
def test_around_capacity(setup, count, lost):
    rings, _, finish = setup()
    rings.record(32, count)
    assert finish() == lost


@pytest.mark.parametrize(("count", "calls", "overflows"), [(95, 0, 0), (96, 1, 0), (129, 1, 1)])
def test_it_warns_of_a_crowded_ring_before_anything_is_lost(setup, count, calls, overflows):
    warnings = []
    rings, drain, finish = setup(on_crowding=lambda _: warnings.append(drain.pulse))
    idle = drain.pulse
    assert idle.room == 8 * 128
    rings.record(32, count)
    drain.flush()
    assert [each.is_clear for each in warnings] == [False] * calls
    assert drain.pulse.moved_ns > idle.moved_ns
    assert 0 < drain.pulse.moving_ns <= drain.pulse.moved_ns - idle.moved_ns
    assert (drain.pulse.overflows, drain.pulse.is_clear, finish()) == (overflows, True, overflows)


def test_it_reports_each_stop_once(setup):
    stops = []
    _, drain, finish = setup(on_crowding=stops.append)
    for _ in range(2):
        drain.set_turn(STOPPED)
        drain.flush()
        drain.flush()
    assert (stops, drain.pulse.overflows, finish()) == ([True, True], 2, 0)


@pytest.mark.parametrize("seed", range(20))
def test_a_drain_that_keeps_up_loses_nothing(setup, seed):
    rng, (rings, drain, finish) = (
        random.Random(seed),
        setup(random.Random(seed).choice([256, 4096])),
    )
    for _ in range(60):
        for slot in rng.sample(range(8), 4):
            rings.record(32 * slot, rng.randint(1, 100))
            rings.record(32 * slot + rng.choice([1, 2, 31]), rng.randint(0, 25))
        drain.poll()
    assert rings.written.max() > 5 * 128
    assert finish() == 0


@pytest.mark.parametrize("seed", range(20))
def test_records_overwritten_during_the_copy_are_not_kept(setup, seed):
    rng, (rings, drain, finish) = random.Random(seed), setup(256)

    def write_some():
        rings.record(32 * rng.randrange(3) + rng.choice([0, 0, 7]), rng.choice([5, 60, 128, 513]))

    rings.during_copy = write_some
    for _ in range(40):
        write_some()
        drain.flush()
    assert finish() > 0


def test_cursors_wrap_at_four_gibibytes(setup):
    rings, drain, finish = setup()
    for _ in range(5):
        rings.record(0, 400_000_001)
        drain.flush()
    assert finish() == 5 * (400_000_001 - 128)


@pytest.mark.parametrize("published", [0, 5, 125, 256])
def test_unpublished_records_are_found_at_the_end(setup, published):
    rings, drain, finish = setup()
    for ring in (64, 69):
        for _ in range(published):
            rings.record(ring, 1)
            drain.flush()
        rings.record(ring, 7, publish=False)
    assert finish() == 0


def test_a_stuck_warps_records_are_drained_before_their_times_wrap(setup, tmp_path, monkeypatch):
    rings, drain, finish = setup()
    rings.record(0, 3)
    rings.record(0, 4, publish=False)
    for seconds in (11, 22):
        monkeypatch.setattr(RecordingWriter, "now", lambda _, now=seconds * 10**9: now)
        drain.poll()
    rings.record(0, 5)
    assert finish() == 0
    pieces = pieces_of(read_recording(tmp_path / "r"))
    assert [(len(each.words), each.drained_ns // 10**9) for each in pieces] == [
        (3, 11),
        (4, 22),
        (5, 22),
    ]


@pytest.mark.parametrize("seed", range(20))
def test_a_plan_fetches_exactly_its_spans(monkeypatch, seed):
    monkeypatch.setattr(gathering, "_RECORDS_A_THREAD", 1)
    monkeypatch.setattr(gathering, "usable_cores", lambda: seed)
    rng, capacity = np.random.default_rng(seed), 1024
    rows = np.sort(rng.choice(3000, rng.integers(1, 900), replace=False))
    start = rng.integers(0, rng.choice([10, 10 * capacity]), len(rows))
    length = rng.integers(1, rng.choice([4, capacity]) + 1, len(rows))
    room = rng.choice([capacity, 1 << 22])
    memory = np.arange(3000 * capacity).reshape(-1, capacity)

    plan = plan_copies(rows, start, length, capacity, room)
    boxes = zip(plan.row, plan.height, plan.column, plan.width, strict=True)
    staging = np.concatenate([memory[r : r + h, c : c + w].ravel() for r, h, c, w in boxes])
    taken = zip(rows[: len(plan.part_at) // 2], start, length, strict=False)
    expected = [memory[row, np.arange(at, at + count) % capacity] for row, at, count in taken]
    assert len(staging) <= room
    found = gathering.Gathering(staging, plan.part_at, plan.part_length, Buffers()).records()
    assert np.array_equal(found, np.concatenate(expected))


@pytest.mark.parametrize(
    ("budget", "free", "main_kib"),
    [(None, 80 << 30, 64), (None, 8 << 30, 32), (8 << 30, 80 << 30, 512), (75 << 20, 1 << 30, 1)],
)
def test_rings_fit_their_budget(budget, free, main_kib):
    geometry = choose_geometry(132, 64, budget, free)
    assert geometry.main_bytes == main_kib << 10
    assert geometry.ring_bytes <= (budget or min(1 << 30, free // 20))


@pytest.mark.parametrize(
    ("sms", "with_rings", "main_kib"),
    [("0-3", 4, 2048), ("3,10-11", 12, 512), ("100-", 132, 64), ("999", 132, 64)],
)
def test_ring_memory_goes_to_the_sms_up_to_the_last_that_records(sms, with_rings, main_kib):
    assert ProbeConfig(sms=parse_spans(sms)).sms_with_rings(132) == with_rings
    assert choose_geometry(with_rings, 64, None, 80 << 30).main_bytes == main_kib << 10


def test_an_impossible_ring_size_names_one_that_works():
    with pytest.raises(DeviceError, match="set the ring size to 75M"):
        choose_geometry(132, 64, 1 << 20, 80 << 30)
    with pytest.raises(DeviceError, match="choose a smaller ring size"):
        choose_geometry(132, 64, 8 << 30, 1 << 30)
