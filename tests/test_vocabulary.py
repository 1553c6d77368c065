"""Async ranges, flows, counters and roles, on made-up recordings."""

import random
from collections import defaultdict

import numpy as np
import pytest

import kerntrace
from kerntrace.decode.catalog import Action
from kerntrace.decode.keyed import KEYED, pair_keyed
from kerntrace.recording.sites import Kind
from tests.support import synthetic
from tests.support.commands import cli
from tests.support.exported import check_export
from tests.support.reading import in_small_steps
from tests.support.rows import count, rows
from tests.support.synthetic import Rings
from tests.support.trace_processor import open_trace

TICK = 1024


def play(warp, *steps):
    for kind, key, tick in steps:
        warp.event(kind, "a", tick * TICK, bits=key)
    return warp


def load(rings, tmp_path, **options):
    rings.save(tmp_path / "r.ktrace", **options)
    check_export(tmp_path / "r.ktrace", tmp_path)
    return kerntrace.load(tmp_path / "r.ktrace")


def loads(trace):
    found = rows(trace.async_ranges, "block_x", "key", "status", "start_ns", "duration_ns")
    return sorted((*rest, round(at / TICK), round(ns / TICK)) for *rest, at, ns in found)


def test_ranges_in_flight_pair_by_key_within_a_block(tmp_path, monkeypatch):
    in_small_steps(monkeypatch)
    rings = Rings()
    for block in range(2):
        producer = rings.warp(0, slot=2 * block, block=(block, 0, 0))
        play(producer, *((Kind.ASYNC_BEGIN, key, 1 + key + block) for key in range(4))).exit(
            6 * TICK
        )
        consumer = rings.warp(0, slot=2 * block + 1, block=(block, 0, 0), warp=1)
        ends = zip((2, 0, 1, 9), range(10, 14), strict=True)
        play(consumer, *((Kind.ASYNC_END, key, tick) for key, tick in ends)).exit(20 * TICK)
    assert loads(load(rings, tmp_path)) == [
        row
        for block in range(2)
        for row in [
            (block, 0, "complete", 1 + block, 10 - block),
            (block, 1, "complete", 2 + block, 10 - block),
            (block, 2, "complete", 3 + block, 7 - block),
            (block, 3, "no_end", 4 + block, 16 - block),
            (block, 9, "no_begin", 13, 0),
        ]
    ]


def test_nothing_is_paired_across_a_loss(tmp_path):
    rings = Rings()
    steps = [((Kind.ASYNC_BEGIN, Kind.ASYNC_END)[tick % 2], 0, 1 + tick) for tick in range(40)]
    play(rings.warp(0), *steps).exit(50 * TICK)
    trace = load(rings, tmp_path, drains=[1.5 * TICK], capacity=14)
    assert [row[2:] for row in loads(trace)] == [
        ("begin_lost", 36, 0),
        ("complete", 37, 1),
        ("complete", 39, 1),
        ("end_lost", 1, 0),
    ]


def test_arrows_fan_out_and_in(tmp_path):
    rings = Rings()
    play(rings.warp(0), (Kind.FLOW_OUT, 1, 1), (Kind.FLOW_IN, 2, 9), (Kind.FLOW_IN, 3, 10)).exit(
        99_999
    )
    for warp in (1, 2):
        steps = (Kind.FLOW_IN, 1, 1 + warp), (Kind.FLOW_OUT, 2, 4 + warp)
        play(rings.warp(0, slot=warp, warp=warp), *steps).exit(99_999)
    assert count(load(rings, tmp_path).flows, "key", "status", "from_warp", "to_warp") == {
        **{(1, "complete", 0, warp): 1 for warp in (1, 2)},
        **{(2, "complete", warp, 0): 1 for warp in (1, 2)},
        (3, "no_begin", None, 0): 1,
    }
    assert '"a" has 1 flow marker with no partner' in cli("export", "r.ktrace", cwd=tmp_path).stderr


def test_roles_label_warps_and_group_the_summary(tmp_path):
    rings = Rings()
    for slot, (role, ns) in enumerate([("producer", 3200), ("consumer", 6400), ("consumer", 6400)]):
        warp = rings.warp(0, slot=slot, warp=slot).event(Kind.ROLE, role, 0)
        warp.begin("a", 3200).end("a", 3200 + ns).exit(32_000)
    rings.warp(0, slot=3, warp=3).event(Kind.COUNTER, "queued", 64, bits=0x3FC00000).exit(128)
    trace = load(rings, tmp_path)
    assert count(trace.ranges, "role") == {"producer": 1, "consumer": 2}
    assert rows(trace.counters, "name", "value", "role") == [("queued", 1.5, None)]
    lines = [line.split() for line in cli("export", "r.ktrace", cwd=tmp_path).stderr.splitlines()]
    first = lines.index(["producer:", "1", "warp"])
    assert [(line[0], line[-1]) for line in lines[first : first + 8]] == [
        *(("producer:", "warp"), ("a", "10.0%"), ("the", "90.0%")),
        *(("consumer:", "warps"), ("a", "20.0%"), ("the", "80.0%")),
        *(("no", "warp"), ("queued", "1")),
    ]


def test_a_counter_that_is_not_finite_becomes_an_instant(tmp_path):
    rings = Rings()
    rings.warp(0).event(Kind.COUNTER, "queued", 64, bits=0x7F800000).exit(128)
    rings.save(tmp_path / "r")
    kerntrace.load(tmp_path / "r").save(tmp_path / "r.pftrace")
    with open_trace(tmp_path / "r.pftrace") as processor:
        query = "select name, extract_arg(arg_set_id, 'debug.payload') as it from slice where depth"
        assert processor.rows(query) == [("queued", float("inf"))]


@pytest.mark.parametrize("seed", range(4))
def test_any_mixture_is_exported_whole(tmp_path, seed):
    rng, rings = random.Random(seed), Rings()
    for slot in range(8):
        warp = rings.warp(slot, slot=slot, block=(slot // 4, 0, 0), warp=slot % 4)
        for tick in range(1, 40):
            kind, name = rng.choice([*synthetic.KEYED, *synthetic.PLAIN]), rng.choice("ab")
            warp.event(kind, name, tick * TICK + 64 * slot, bits=rng.randrange(2))
        warp.exit(50 * TICK)
    trace = load(rings, tmp_path)
    assert min(len(trace.flows), len(trace.async_ranges)) > 10


def plain_pairs(markers):
    """Steps 1 and 2 of kerntrace/decode/keyed.py."""
    groups, pairs = defaultdict(list), set()
    for row, each in sorted(enumerate(markers), key=lambda item: item[1]["ns"]):
        is_flow = each["action"] >= Action.FLOW_OUT
        opens = each["action"] in (Action.ASYNC_BEGIN, Action.FLOW_OUT)
        groups[each["block"], each["name"], each["key"], is_flow].append((row, each["warp"], opens))
    ends = {}
    for (*_, is_flow), group in groups.items():
        for place, (row, warp, opens) in enumerate(group):
            others = group[place + 1 :] if opens else group[:place][::-1]
            met = [each for each in others if each[2] != opens or each[1] == warp][:1]
            own = [each for each in others if each[1] == warp][:1]
            if opens and not is_flow and own and not own[0][2]:
                met = own
            if met and met[0][2] != opens:
                if is_flow:
                    pairs.add((row, met[0][0]) if opens else (met[0][0], row))
                elif opens:
                    ends[row] = met[0][0]
    return pairs, ends


@pytest.mark.parametrize("seed", range(40))
def test_pairing_against_the_plain_loop(seed):
    rng, markers = np.random.default_rng(seed), np.zeros(150, KEYED)
    for column, options in {"warp": 3, "block": 2, "name": 2, "key": 2, "action": 4}.items():
        markers[column] = rng.integers(options, size=len(markers))
    markers["action"] += Action.ASYNC_BEGIN
    markers["ns"], markers["has_key"] = 100 * np.arange(len(markers)), True
    found = pair_keyed(markers, (markers["ns"][:0],) * 3, error_ns=32)
    flows, ends = plain_pairs(markers)
    assert sorted(zip(found.flow_from, found.flow_to, strict=True)) == sorted(flows)
    ranges = zip(found.async_rows, found.async_end_rows, strict=True)
    assert {begin: end for begin, end in ranges if end not in (-1, begin)} == ends
