"""Divides a source's chunks into the segments that the decoder is fed.

The division depends only on the chunks' headers, so a recording decodes alike while it grows,
afterwards, and from the middle.
"""

from __future__ import annotations

import bisect
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kerntrace.recording.stored import StoredRecords

SEGMENT_WORDS = 1 << 22
_MOST_CHUNKS = 1024
# A side ring can be drained one round later than the main events that follow it.
SIDE_LAG = 1


@dataclass(frozen=True)
class Segment:
    number: int
    mains: Sequence[StoredRecords]  # whose main rings it takes
    sides: Sequence[StoredRecords]  # whose side rings it takes, which run ahead
    ripe_round: int  # side events up to this round wait for no main event
    is_last: bool
    is_settled: bool = True  # more chunks would not change it

    @property
    def words(self) -> int:
        return sum(chunk.words for chunk in self.mains)


def split_into_segments(
    chunks: Sequence[StoredRecords], start: int = 0, number: int = 0
) -> Iterator[Segment]:
    """Begin with segment `number`, whose first chunk is `start`."""
    sides_start = _after_round(chunks, chunks[start - 1].round + SIDE_LAG) if start else 0
    while start < len(chunks):
        end, words = start, 0
        while end < min(len(chunks), start + _MOST_CHUNKS) and words < SEGMENT_WORDS:
            end, words = end + 1, words + chunks[end].words
        last_round = chunks[end - 1].round
        sides_end = _after_round(chunks, last_round + SIDE_LAG)
        yield Segment(
            number,
            chunks[start:end],
            chunks[sides_start:sides_end],
            ripe_round=last_round - SIDE_LAG - 1,
            is_last=end == len(chunks),
            is_settled=sides_end < len(chunks),
        )
        start, sides_start, number = end, sides_end, number + 1


def sides_from_scratch(
    chunks: Sequence[StoredRecords], segment: Segment
) -> Sequence[StoredRecords]:
    """The side rings that a segment needs if the one before is not decoded."""
    first, last = segment.mains[0].round, segment.mains[-1].round
    return chunks[
        _after_round(chunks, first - SIDE_LAG - 1) : _after_round(chunks, last + SIDE_LAG)
    ]


def _after_round(chunks: Sequence[StoredRecords], round: int) -> int:
    return bisect.bisect_right(chunks, round, key=operator.attrgetter("round"))
