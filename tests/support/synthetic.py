"""Made-up recordings, written by hand from the diagram in kerntrace/ring_layout.py.

They give the decoder cases that a GPU produces rarely or never. tests/data has real ones.
"""

import random
from collections import defaultdict

import numpy as np

from kerntrace.recording import writer as writer_module
from kerntrace.recording.format import (
    ACTIVITY,
    PIECE,
    Anchor,
    KernelInfo,
    ModuleInfo,
    Name,
    Process,
    SourceInfo,
    range_name_id,
)
from kerntrace.recording.sites import RESUME, Kind, PayloadType, Site
from kerntrace.recording.writer import RecordingWriter

ALL = 0xFFFFFFFF
NEVER_NAN = 0xBFFFFFFF_BFFFFFFF
TIMER_ORIGIN = 1_800_000_000 * 10**9
HOST_ORIGIN = 1
NAMES = ["a", "b", "c"]
PLAIN = [Kind.BEGIN, Kind.END, Kind.MARK]
KEYED = [Kind.ASYNC_BEGIN, Kind.ASYNC_END, Kind.FLOW_OUT, Kind.FLOW_IN]
SITES = [
    *(Site(kind, name, "k.cu", line) for line, name in enumerate(NAMES, 1) for kind in PLAIN),
    *(Site(Kind.MARK, kind.value, "k.cu", 10, kind) for kind in PayloadType),
    Site(Kind.BEGIN, "p", "k.cu", 20, PayloadType.S64),
    Site(Kind.END, "p", "k.cu", 21),
    *(Site(kind, name, "k.cu", 30, PayloadType.S32) for name in NAMES for kind in KEYED),
    Site(Kind.COUNTER, "queued", "k.cu", 40, PayloadType.F32),
    *(Site(Kind.ROLE, name, "k.cu", 50) for name in ("producer", "consumer")),
]
WAIT_SITES = [
    *(
        Site(Kind.WAIT, kind, "src/k.cu", line)
        for kind, line in [("barrier", 60), ("mbarrier", 61)]
    ),
    Site(Kind.WAIT, "async copy", "src/k.cu", 60),
    RESUME,
]


class Rings:
    """Records what warps do, then saves it as a recording."""

    rank, checkpoints, launch_logs, exit_status, slots_per_sm = None, (), (), None, 4

    def __init__(self, step=32, modules=None, auto=False):
        self.step = step
        self.modules = modules or [
            ModuleInfo(1, [KernelInfo("k", 10, 20, [])], SITES + WAIT_SITES * auto)
        ]
        self.runs = defaultdict(list)  # by ring: (time, records, the live warp's identity)
        self.end_ns = 0
        self.anchors, self.activity, self.names = [], [], {}

    def act(self, kind, name, start_ns, end_ns, **fields):
        """What a stream or a thread did, on the host's clock."""
        row = np.zeros(1, ACTIVITY)
        fields |= {"kind": kind, "name": self.names.setdefault(name, range_name_id(name))}
        fields |= {"start_ns": start_ns + HOST_ORIGIN, "end_ns": end_ns + HOST_ORIGIN}
        for column, value in fields.items():
            row[column] = value
        self.activity.append(row)

    def warp(self, at, **identity):
        return Warp(self, at, **identity)

    @property
    def written(self):
        return sum(len(run) for runs in self.runs.values() for _, run, _ in runs)

    def save(
        self,
        path,
        drains=(),
        capacity=1 << 30,
        side_capacity=None,
        spoil=None,
        late_sides=False,
        **options,
    ):
        """Drain at the given times and at the end, as rings of this many records would allow.

        `spoil(ring, position, word)` may change a record. With `late_sides`, side rings are
        drained as they stood at the drain before. Return the file's size after each drain.
        """
        writer = RecordingWriter(path, origin_ns=HOST_ORIGIN, **options)
        sizes = [8 * capacity & ALL, 8 * (side_capacity or capacity) & ALL]
        writer.add_source(
            SourceInfo(
                0, 1, 0, "made up", 4, self.slots_per_sm, *sizes, self.step, 2_000_000, TIMER_ORIGIN
            )
        )
        for module in self.modules:
            writer.add_module(module)
        for log in self.launch_logs:
            writer.add_launch_log(log)
        for anchor in self.anchors:
            writer.add_anchor(Anchor(0, *anchor))
        if self.activity:
            writer.add_names([Name(number, text) for text, number in self.names.items()])
            writer.add_activity(1, np.concatenate(self.activity))
        drained, sizes = defaultdict(int), []
        times = [*drains, self.end_ns]
        side_times = [-1, *drains[:-1], self.end_ns] if late_sides and drains else times
        for now, side_now in zip(times, side_times, strict=True):
            pieces, words = [], []
            for ring, runs in sorted(self.runs.items()):
                published = [run for run in runs if run[0] <= (side_now if ring % 32 else now)]
                records = [record for _, run, _ in published for record in run]
                room = side_capacity if ring % 32 and side_capacity else capacity
                start = max(drained[ring], len(records) - room)
                if start < len(records):
                    lost = start - drained[ring]
                    pieces.append((ring, len(records) - start, start, lost, published[-1][2]))
                    for position, (low, high) in enumerate(records[start:], start):
                        word = low | (high + position * 8 * 0x55555400 & ALL) << 32
                        words.append(spoil(ring, position, word) if spoil else word)
                    drained[ring] = len(records)
            if pieces:
                writer.now = lambda now=now: int(now)
                writer.add_records(0, int(now), np.array(pieces, PIECE), np.array(words, "<u8"))
            sizes.append(writer.flush())
        for checkpoint in self.checkpoints:
            writer.add_checkpoint(checkpoint)
        writer.add_process(Process(1, writer_module.this_machine(0).name, self.rank))
        writer.close(self.exit_status)
        return sizes


class Warp:
    def __init__(self, rings, at, slot=0, block=(0, 0, 0), warp=0, grid=1, kernel=1, mask=ALL):
        self.rings, self.slot, self.now = rings, slot, at
        self.identity = (block[0], block[1] | block[2] << 16, grid, kernel << 5 | warp)
        self.ghz, self.cycles = 2, 12345 + 2 * at
        self.sites = next(
            m.sites for m in rings.modules if 0 <= kernel - m.first_kernel_id < len(m.kernels)
        )
        self.raw(1, at, mask)

    def raw(self, site, at, mask, data=(), has_cycle=True):
        self.cycles += (at - self.now) * self.ghz
        self.now, self.rings.end_ns = at, max(self.rings.end_ns, at)
        timer = (TIMER_ORIGIN + int(at)) // self.rings.step * self.rings.step
        high = (
            site << 18
            | (mask.bit_count() - 1) << 13
            | (int(self.cycles) & 0x1FFF if has_cycle else 0)
        )
        run = [(timer >> 5 & ALL, high)]
        run += [(value, tag << 18 | extra << 1 | 1) for tag, value, extra in data]
        leader = (mask & -mask).bit_length() - 1
        self.rings.runs[self.slot * 32 + leader].append((at, run, self.identity))

    def event(self, kind, name, at, mask=ALL, bits=0):
        index = next(
            i for i, site in enumerate(self.sites) if (site.kind, site.name) == (kind, name)
        )
        payload = self.sites[index].payload
        data = [(3, bits & ALL, 0), (4, bits >> 32, 0)][: payload.records if payload else 0]
        self.raw(16 + index, at, mask, data, kind not in (Kind.WAIT, Kind.RESUME))
        return self

    def begin(self, name, at, mask=ALL, bits=0):
        return self.event(Kind.BEGIN, name, at, mask, bits)

    def end(self, name, at, mask=ALL):
        return self.event(Kind.END, name, at, mask)

    def mark(self, name, at, mask=ALL, bits=0):
        return self.event(Kind.MARK, name, at, mask, bits)

    def wait(self, kind, at, until=None, mask=ALL):
        self.event(Kind.WAIT, kind, at, mask)
        return self if until is None else self.event(Kind.RESUME, "", until, mask)

    def exit(self, at, mask=ALL):
        x, yz, grid, who = self.identity
        self.raw(2, at, mask, [(5, x, who & 31), (6, yz, who >> 5), (7, grid, 0)] * (mask & 1))
        return self


def one_mark(name):
    """The kernel, and the one mark that it records, are both called `name`."""
    sites = [Site(Kind.MARK, name, "", 1)]
    rings = Rings(modules=[ModuleInfo(1, [KernelInfo(name, 1, 1, [])], sites)])
    rings.warp(0).mark(name, 10).exit(20)
    return rings


def random_rings(seed, *, tidy=False, auto=False):
    """Warps that nest, split, rejoin and leave early.

    Unless `tidy`, they also misuse markers, and have one name open several times at once.
    `rings.truth` has each range's name, first begin and last end.
    """
    rng, rings, spans = random.Random(seed), Rings(auto=auto), defaultdict(list)
    for slot in rng.sample(range(16), rng.randint(1, 5)):
        now = rng.randrange(1000)
        for number in range(rng.randint(1, 4)):
            mask, previous = rng.choice([ALL, ALL, 0xFFF]), None
            block = (rng.choice([slot, 1000 * slot]), rng.randrange(2), rng.randrange(2))
            warp = rings.warp(now, slot=slot, block=block, warp=number, mask=mask)
            for kind, name, lanes, token in _program(rng, mask, [*NAMES, "p"], 0, tidy):
                # Only markers on one path can share a clock read.
                now += rng.choice([int(lanes != previous), 3, 20, 70, 900, 20_000])
                previous = lanes
                warp.event(kind, name, now, lanes, rng.getrandbits(64) & NEVER_NAN)
                spans[name, token].append(now)
                if auto and rng.random() < 0.3:
                    for kind in rng.sample(
                        ["barrier", "mbarrier", "async copy"], rng.randint(1, 2)
                    ):
                        warp.wait(kind, now, mask=lanes)
                        now += rng.choice([0, 5, 40, 3000])
                    warp.event(Kind.RESUME, "", now, lanes)
                    now += 32  # no path can tell where in its step that was
            for lanes in _halves(rng, mask, 0.3):
                warp.exit(now := now + 40, lanes)
            now += rng.randrange(50, 500)
    rings.truth = [(name, at[0], at[-1]) for (name, token), at in spans.items() if token]
    return rings


def _halves(rng, mask, chance=1):
    some = mask & rng.choice([0xFFFF, 0xAAAAAAAA, 1, rng.getrandbits(32)])
    is_split = some not in (0, mask) and rng.random() < chance
    return rng.sample([some, mask ^ some], 2) if is_split else [mask]


def _program(rng, mask, names, depth, tidy):
    for _ in range(rng.randint(0, 3) if depth else rng.randint(1, 8)):
        choice = rng.random()
        if choice < 0.5 and depth < 4 and names:
            name, token, entering = rng.choice(names), object(), _halves(rng, mask, 0.15)
            leaving = _halves(rng, mask, 0 if tidy and len(entering) > 1 else 0.2)
            inner = [other for other in names if other != name or not tidy]
            yield from ((Kind.BEGIN, name, lanes, token) for lanes in entering)
            yield from _program(rng, mask, inner, depth + 1, tidy)
            yield from ((Kind.END, name, lanes, token) for lanes in leaving)
        elif choice < 0.65 and depth < 4:
            paths = [
                list(_program(rng, lanes, names[side::2] if tidy else names, depth + 1, tidy))
                for side, lanes in enumerate(_halves(rng, mask))
            ]
            while paths := [path for path in paths if path]:
                yield rng.choice(paths).pop(0)
        elif choice < 0.85 or tidy:
            yield Kind.MARK, rng.choice([*NAMES, *(kind.value for kind in PayloadType)]), mask, None
        else:
            yield rng.choice([Kind.BEGIN, Kind.END]), rng.choice(names), mask, None
