"""What a plot shows of one launch: every SM's resident warps, and all of one block."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

import numpy as np

from kerntrace.analysis.residency import resident_warps
from kerntrace.common.arrays import Array, alike, changes, distinct, join, order_by, pick
from kerntrace.decode.replay import AS_THEY_END, Excerpt, Scope, replay, replay_losses, replay_warps
from kerntrace.decode.rows import LOSS, MARKER, WARP
from kerntrace.decode.survey import Survey

AXES = "block_x", "block_y", "block_z"
_BLOCK = np.dtype([*((name, "u4") for name in (*AXES, "sm")), ("start_ns", "i8"), ("end_ns", "i8")])
_TIME_STEPS = 700


@dataclass(frozen=True)
class Spread:
    blocks: Array  # in order of x, y and z
    resident: Array  # by SM and step of time


def spread_of(survey: Survey, number: int) -> Spread:
    launch = survey.launches[number]
    length = max(int(launch["end_ns"] - launch["start_ns"]), 1)
    times = distinct(launch["start_ns"] + np.linspace(0, length, _TIME_STEPS + 1).astype(np.int64))

    def measure(excerpt: Excerpt) -> tuple[Array, dict[int, Array]]:
        warps = excerpt.warps
        by_sm = {
            int(warps["sm"][rows[0]]): resident_warps(pick(warps, rows), times)
            for rows in alike(warps["sm"])
        }
        return _as_blocks(warps), by_sm

    resident = np.zeros((survey.recording.sources[int(launch["source"])].sms, len(times) - 1))
    blocks = []
    for some, by_sm in replay_warps(survey, Scope(np.array([number])), measure):
        blocks.append(some)
        for sm, means in by_sm.items():
            resident[sm] += means[:-1]
    return Spread(_as_blocks(join(_BLOCK, blocks)), resident)


def read_block(survey: Survey, launch: int, block: Array) -> Excerpt:
    """Its warps are in order of their index."""
    scope = Scope(np.array([launch]), np.array([block["sm"]]))

    def narrow(each: Excerpt) -> Excerpt:
        is_own = np.all([each.warps[name] == block[name] for name in AXES], axis=0)
        markers = pick(each.markers, is_own[each.markers["warp"]])
        markers["warp"] = each.warps["warp"][markers["warp"]]
        return dataclasses.replace(
            each, warps=pick(each.warps, is_own & ~each.warps["is_open"]), markers=markers
        )

    parts = list(replay(survey, scope, AS_THEY_END, narrow))
    warps, markers = (
        join(WARP, (each.warps for each in parts)),
        join(MARKER, (each.markers for each in parts)),
    )
    warps = pick(warps, order_by(warps["warp"]))
    markers["warp"] = np.searchsorted(warps["warp"], markers["warp"])
    losses = join(LOSS, replay_losses(survey, scope))
    source, ids = int(survey.launches["source"][launch]), survey.warp_ids(warps)
    return Excerpt(
        source, warps, np.full(len(warps), launch), ids, markers, losses, np.arange(len(markers))
    )


def _as_blocks(rows: Array) -> Array:
    order = order_by(*(rows[name] for name in AXES))
    starts = np.flatnonzero(changes(*(rows[name][order] for name in AXES)))
    blocks = np.empty(len(starts), _BLOCK)
    for name in (*AXES, "sm"):
        blocks[name] = rows[name][order[starts]]
    blocks["start_ns"] = np.minimum.reduceat(rows["start_ns"][order], starts)
    blocks["end_ns"] = np.maximum.reduceat(rows["end_ns"][order], starts)
    return blocks
