"""From raw records to events, each with its payload and the identity of the warp that wrote it."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

import numpy as np

from kerntrace import ring_layout
from kerntrace.common.arrays import Array, changes, gather, number_runs, offsets, spans
from kerntrace.recording.format import SourceInfo, remove_lap_tags
from kerntrace.recording.reader import DRIFT_ALLOWANCE_NS
from kerntrace.ring_layout import FIRST_SITE, LANES, TICK_SHIFT, TRAILER_RECORDS, WARP_BITS, Tag

# This many bad records in a row could hide one warp's end and the next one's START.
_WARP_BOUNDARY_RECORDS = TRAILER_RECORDS + 2


@dataclass
class EventColumns:
    """Columns, with a row for each event."""

    record: Array  # its index among the batch's records
    size: Array  # how many records it takes, with its payload or trailer
    ring: Array
    ns: Array
    cycle: Array
    lanes: Array
    site: Array
    payload: Array
    fragment: Array

    def __len__(self) -> int:
        return len(self.record)

    def select(self, rows: Array) -> EventColumns:
        return EventColumns(
            *(getattr(self, column.name)[rows] for column in dataclasses.fields(self))
        )


def read_events(words: Array, pieces: Array, source: SourceInfo) -> tuple[EventColumns, Array]:
    """Return the pieces' events in ring order, and the identity of each fragment.

    A fragment is a stretch of a main ring that one warp wrote. The plain loop would walk each
    piece, drop the records whose lap tag is wrong, and start a fragment at each START and after
    each trailer. A fragment takes its identity from its trailer, or, if it ends the piece, from
    the piece. Otherwise its identity is all zeros, as it is in side rings.
    """
    counts = pieces["count"]
    records = gather(words, pieces["first_word"], counts)
    low = records.view("<u4")[::2]
    fields = remove_lap_tags(records, spans(pieces["position"], counts))
    # With zeros after the end, looking ahead needs no bounds checks.
    site = np.zeros(len(records) + TRAILER_RECORDS + 1, np.int16)
    site[: len(records)] = fields >> ring_layout.SITE_SHIFT
    site[site >= 1 << ring_layout.SITE_BITS] = 0
    piece_starts = offsets(counts)
    # What a piece's first records belong to has been overwritten, if they are data.
    site[piece_starts[(site[piece_starts] > Tag.EXIT) & (site[piece_starts] < FIRST_SITE)]] = 0

    at = np.flatnonzero((site >= FIRST_SITE) | (site == Tag.START) | (site == Tag.EXIT))
    per_piece = np.diff(np.searchsorted(at, piece_starts), append=len(at))
    size, payload = _payloads(site, low, at)
    trailers, fragment_of, identities = _fragments(site, low, fields, pieces, piece_starts)
    exits = trailers[site[trailers - 1] == Tag.EXIT] - 1
    size[np.searchsorted(at, exits)] += TRAILER_RECORDS

    latest_tick = (source.timer_origin_ns + pieces["drained_ns"] + DRIFT_ALLOWANCE_NS) >> TICK_SHIFT
    age = np.repeat(latest_tick.astype(np.uint32), per_piece) - low[at]
    ns = np.repeat((latest_tick << TICK_SHIFT) - source.timer_origin_ns, per_piece)
    ns -= age.astype(np.int64) << TICK_SHIFT
    fields = fields[at].view(np.int32)
    events = EventColumns(
        record=at,
        size=size,
        ring=np.repeat(pieces["ring"], per_piece),
        ns=ns,
        cycle=fields & ((1 << ring_layout.CYCLE_BITS) - 1),
        lanes=((fields >> ring_layout.LANES_SHIFT) & (LANES - 1)).astype(np.int8) + 1,
        site=site[at],
        payload=payload,
        fragment=fragment_of[at],
    )
    return events, identities


def _payloads(site: Array, low: Array, at: Array) -> tuple[Array, Array]:
    size, payload = np.ones(len(at), np.int8), np.zeros(len(at), np.uint64)
    rows = np.flatnonzero(site[1:][at] == Tag.PAYLOAD)
    rows = rows[site[at[rows]] >= FIRST_SITE]
    size[rows], payload[rows] = 2, low[at[rows] + 1]
    rows = rows[site[at[rows] + 2] == Tag.PAYLOAD_HIGH]
    size[rows] = 3
    payload[rows] |= low[at[rows] + 2].astype(np.uint64) << np.uint64(32)
    return size, payload


def _fragments(
    site: Array, low: Array, fields: Array, pieces: Array, piece_starts: Array
) -> tuple[Array, Array, Array]:
    """Return where the whole trailers start, each record's fragment, and the identities."""
    trailers = np.flatnonzero(site == Tag.BLOCK_X)
    trailers = trailers[(site[trailers + 1] == Tag.BLOCK_YZ) & (site[trailers + 2] == Tag.GRID)]
    is_start = site == Tag.START
    is_start[piece_starts] = True
    is_start[1:] |= site[:-1] == Tag.GRID
    bad = np.flatnonzero(site[: len(low)] == 0)
    in_a_row = np.flatnonzero(changes(bad - np.arange(len(bad))))
    is_start[bad[in_a_row[np.diff(in_a_row, append=len(bad)) >= _WARP_BOUNDARY_RECORDS]]] = True
    # A trailer ends its fragment even if its last record is bad.
    room = bad - piece_starts[np.searchsorted(piece_starts, bad, "right") - 1]
    for back, tag in enumerate((Tag.BLOCK_YZ, Tag.BLOCK_X, Tag.EXIT), 1):
        is_start[bad[(room >= back) & (site[bad - back] == tag)] + 1] = True
    fragment_of = number_runs(is_start[: len(low)])

    identities = np.zeros((fragment_of[-1] + 1, 4), np.uint32)
    identities[fragment_of[piece_starts + pieces["count"] - 1]] = pieces["identity"]
    warp, kernel = (
        (fields[trailers + i] & ((1 << ring_layout.SITE_SHIFT) - 1)) >> 1 for i in (0, 1)
    )
    who = kernel << WARP_BITS | warp & ((1 << WARP_BITS) - 1)
    columns = [low[trailers], low[trailers + 1], low[trailers + 2], who]
    identities[fragment_of[trailers]] = np.column_stack(columns)
    first_fragments = fragment_of[piece_starts]
    per_piece = np.diff(first_fragments, append=len(identities))
    identities[np.repeat(pieces["ring"] % LANES != 0, per_piece)] = 0
    return trailers, fragment_of, identities
