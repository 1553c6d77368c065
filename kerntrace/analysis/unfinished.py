"""Where each warp of an unfinished launch was last seen, with like warps in one group."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from kerntrace.common.arrays import Array, distinct
from kerntrace.config import TIMED_OUT
from kerntrace.decode.catalog import PAYLOAD_TYPES, Catalog
from kerntrace.decode.payloads import payload_values
from kerntrace.decode.scan import Scan
from kerntrace.decode.survey import Survey
from kerntrace.recording.mbarriers import Due
from kerntrace.recording.sites import Kind, Site
from kerntrace.ring_layout import FIRST_SITE

_MOST_LEVELS = 3
_MOST_PAYLOADS = 4  # with more, they say nothing about who is the odd one out
_STOPPED = (TIMED_OUT, -2, -9, -15)  # from outside: also by SIGINT, SIGKILL and SIGTERM
Block = tuple[int, int, int]


class Level(NamedTuple):
    site: Site
    lanes: int
    payload: int | float | None


class Awaited(NamedTuple):
    """A phase of an mbarrier."""

    address: int
    parity: int
    due: Due | None


class State(NamedTuple):
    role: str
    has_exited: bool = False
    inside: tuple[Level, ...] = ()  # the innermost first
    after: Site | None = None  # what it last did, unless that was to enter the innermost
    awaited: Awaited | None = None


@dataclass(frozen=True)
class Group:
    """The same warps of each of some blocks."""

    state: State
    blocks: list[Block]
    warps: tuple[int, ...]
    ns: int  # how long they have all been there, as far as is known
    payloads_vary: bool


@dataclass(frozen=True)
class Unfinished:
    launch: int
    kernel: str
    pid: int
    warps: int
    fault: str
    may_have_faulted: bool  # its process ended by itself, and did not say
    groups: list[Group]  # the smallest first


class _Standing(NamedTuple):
    block: Block
    warp: int
    ns: int


_found: WeakKeyDictionary[Survey, list[Unfinished]] = WeakKeyDictionary()


def unfinished_launches(survey: Survey) -> list[Unfinished]:
    """The summary, the trace and the page each ask, and a full GPU has thousands of live warps."""
    if survey not in _found:
        _found[survey] = list(_find(survey))
    return _found[survey]


def _find(survey: Survey) -> Iterator[Unfinished]:
    warps, states = survey.remains, dict(_states(survey))
    was_stopped = survey.recording.exit_status in _STOPPED
    for launch in distinct(survey.launch_of_remains[warps["is_live"]]).tolist():
        own = np.flatnonzero(survey.launch_of_remains == launch)
        block = warps["block_x"][own].astype(np.int64) << 32 | warps["block_z"][own]
        block |= warps["block_y"][own].astype(np.int64) << 16
        is_live = warps["is_live"][own]
        found: dict[State, list[_Standing]] = defaultdict(list)
        for index in own[np.isin(block, block[is_live]) & (is_live | warps["has_exit"][own])]:
            row = warps[index]
            state, ns = states.get(index) or (State(survey.catalog.names[row["role"]], True), 0)
            place = int(row["block_x"]), int(row["block_y"]), int(row["block_z"])
            found[state].append(_Standing(place, int(row["warp"]), ns))
        source = survey.recording.sources[int(survey.launches["source"][launch])]
        checkpoint = survey.recording.checkpoints.get(source.id)
        yield Unfinished(
            launch,
            survey.catalog.kernels[int(survey.launches["kernel"][launch])].name,
            source.pid,
            int(is_live.sum()),
            checkpoint.fault if checkpoint else "",
            bool(checkpoint and checkpoint.may_have_faulted) and not was_stopped,
            sorted(
                _groups(found), key=lambda each: (len(each.blocks), len(each.warps), each.warps)
            ),
        )


def _states(survey: Survey) -> Iterator[tuple[int, tuple[State, int]]]:
    catalog, warps = survey.catalog, survey.remains
    markers = survey.place_markers(survey.scan.latest, warps)
    latest: dict[int, list[Array]] = defaultdict(list)
    for row in np.argsort(-markers["first"].astype(np.int64), kind="stable").tolist():
        latest[int(markers["warp"][row])].append(markers[row])
    awaited = dict(_awaited(survey))
    for index in np.flatnonzero(warps["is_live"]).tolist():
        opened = [each for each in latest[index] if each["is_unfinished"]]
        ended = [each for each in latest[index] if not each["is_unfinished"]]
        inside = tuple(_level(catalog, each) for each in opened[:_MOST_LEVELS])
        since, order = int(warps["start_ns"][index]), -1
        if opened:
            since, order = int(opened[0]["start_ns"]), int(opened[0]["first"])
        after = None
        is_waiting = inside and inside[0].site.kind is Kind.WAIT
        if ended and not is_waiting and int(ended[0]["last"]) > order:
            since, after = int(ended[0]["end_ns"]), catalog.sites[ended[0]["site"]]
        phase = awaited.get((index, int(opened[0]["site"]))) if is_waiting else None
        state = State(catalog.names[warps["role"][index]], False, inside, after, phase)
        yield index, (state, int(warps["end_ns"][index]) - since)


def _awaited(survey: Survey) -> Iterator[tuple[tuple[int, int], Awaited]]:
    """By the warp, and by the site at which it read the mbarrier."""
    warps, first_sites = survey.remains, survey.catalog.kernel_table["first_site"]
    for source, seen in survey.recording.checkpoints.items():
        readings = {each.slot: each for each in seen.mbarriers}
        is_still = warps["is_live"] & (warps["drained_ns"] <= seen.read_ns)
        for index in np.flatnonzero(is_still & (warps["source"] == source)).tolist():
            if found := readings.get(int(warps["slot"][index])):
                site = int(first_sites[warps["kernel"][index]]) + found.site - FIRST_SITE
                yield (index, site), Awaited(found.address, found.parity, found.due)


def _level(catalog: Catalog, marker: Array) -> Level:
    kind = PAYLOAD_TYPES[marker["payload_type"]]
    payload = payload_values(kind, np.array([marker["payload"]]))[0].item() if kind else None
    return Level(catalog.sites[marker["site"]], int(marker["lanes"]), payload)


def _groups(found: dict[State, list[_Standing]]) -> Iterator[Group]:
    alike: dict[State, list[State]] = defaultdict(list)
    for state in found:
        bare = tuple(level._replace(payload=None) for level in state.inside)
        alike[state._replace(inside=bare)].append(state)
    for bare_state, states in alike.items():
        if len(states) > _MOST_PAYLOADS:
            yield from _by_blocks(bare_state, [each for one in states for each in found[one]], True)
        else:
            yield from (group for one in states for group in _by_blocks(one, found[one], False))


def _by_blocks(state: State, standings: list[_Standing], payloads_vary: bool) -> Iterator[Group]:
    of_block: dict[Block, list[_Standing]] = defaultdict(list)
    for standing in sorted(standings):
        of_block[standing.block].append(standing)
    of_warps: dict[tuple[int, ...], list[Block]] = defaultdict(list)
    for block, own in of_block.items():
        of_warps[tuple(each.warp for each in own)].append(block)
    for warps, blocks in of_warps.items():
        ns = min(each.ns for block in blocks for each in of_block[block])
        yield Group(state, blocks, warps, ns, payloads_vary)


class Running(NamedTuple):
    """A launch that has not finished, as the rings know it."""

    source: int
    grid_id: int
    kernel: int


def running_launches(scan: Scan) -> dict[Running, int]:
    """Find launches with live warps, and when each last recorded."""
    live = scan.launches[scan.launches["is_live"]][[*Running._fields, "drained_ns"]]
    return {Running(*launch): ns for *launch, ns in live.tolist()}
