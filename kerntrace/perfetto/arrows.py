"""Perfetto draws an arrow from a slice to the next one that has the same flow id."""

from __future__ import annotations

import functools

import numpy as np
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import TrackEvent

from kerntrace.analysis.meetings import Meetings, narrow
from kerntrace.common.arrays import Array, order_by, pick
from kerntrace.decode.catalog import Action
from kerntrace.decode.replay import Excerpt
from kerntrace.decode.survey import Survey
from kerntrace.perfetto import wire
from kerntrace.perfetto.choice import Choice
from kerntrace.perfetto.keyed_slices import KeyedSlices, marker_ids

_TO_LATECOMERS = 1 << 62  # in a flow id, above all others


class FlowIds:
    """The ids that some rows of a table carry."""

    def __init__(self, rows: Array, ids: Array) -> None:
        order = order_by(rows)
        self._rows, self._ids = rows[order], ids[order]

    def __add__(self, other: FlowIds) -> FlowIds:
        return FlowIds(np.append(self._rows, other._rows), np.append(self._ids, other._ids))

    def count(self, rows: Array) -> Array:
        counts: Array = np.searchsorted(self._rows, rows, "right") - np.searchsorted(
            self._rows, rows
        )
        return counts

    def field(self, rows: Array) -> wire.Columns:
        """Encode the flow ids of rows that all have equally many."""
        places = np.arange(self.count(rows[:1]).sum())
        if not len(places):
            return []
        ids = self._ids[np.searchsorted(self._rows, rows)[:, None] + places]
        return wire.repeated_fixed64(TrackEvent, "flow_ids", ids)


class Arrows:
    """The flow ids that lead from a call to its work and its first warp, and between markers."""

    def __init__(self, survey: Survey, choice: Choice, keyed: KeyedSlices) -> None:
        self._work, timed = choice.activity, survey.launches["activity"]
        next_id, is_on_stream = 1 + len(survey.activity), np.isin(timed, self._work)
        ids = np.where(is_on_stream, 1 + timed, next_id + np.arange(len(timed)))
        self.launches = FlowIds(np.flatnonzero(~is_on_stream), ids[~is_on_stream])
        self.warps = FlowIds(choice.quotas.first_ids[choice.is_detailed], ids[choice.is_detailed])

        ids = next_id + len(timed) + np.arange(len(keyed.flow_from))
        self.keyed = FlowIds(np.append(keyed.flow_from, keyed.flow_to), np.tile(ids, 2))

        drawn = np.flatnonzero(choice.is_detailed)[::-1]
        kernels, last = np.unique(survey.launches["kernel"][drawn], return_index=True)
        self._survey, self._has_blame = survey, np.zeros(len(timed), bool)
        self._has_blame[drawn[last]] = survey.catalog.kernel_table["has_waits"][kernels]

    @functools.cached_property
    def activity(self) -> FlowIds:
        """Drawing the warps need not wait for these."""
        work, causes = self._work, self._survey.causes
        caused = work[causes[work] >= 0]
        return FlowIds(np.append(work, causes[caused]), 1 + np.append(work, caused))

    def to_latecomers(self, excerpt: Excerpt) -> tuple[Array, FlowIds] | None:
        """Lead from each barrier's longest wait to the last warp's, in a kernel's last launch.

        Return the rows of those markers as well. Blocks that the excerpt has in part get none.
        """
        is_wanted, markers = self._has_blame[excerpt.launch], excerpt.markers
        if not is_wanted.any():
            return None
        rows = np.flatnonzero(is_wanted[markers["warp"]] & (markers["action"] == Action.WAIT))
        warps, slices = narrow(excerpt, rows)
        counts = np.bincount(markers["warp"], minlength=len(warps))
        warps["is_sound"] &= (counts + 1 == excerpt.warps["slices"]) & ~excerpt.warps["is_open"]
        meetings = Meetings(self._survey, warps, slices)
        blamed = pick(meetings.rows, meetings.rows["has_latecomer"])
        rows = meetings.slices["marker"][np.append(blamed["first"], blamed["last"])]
        ids = marker_ids(excerpt.ids, pick(markers, rows))
        return rows, FlowIds(ids, np.tile(ids[: len(blamed)] | _TO_LATECOMERS, 2))
