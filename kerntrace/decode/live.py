"""Decodes a recording while it grows, giving each range and mark once."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field

import numpy as np

from kerntrace.common.arrays import join
from kerntrace.decode.alignment import Alignment
from kerntrace.decode.catalog import Catalog
from kerntrace.decode.decoder import ALL, Batch, Decoder, Wishes
from kerntrace.decode.feeding import Stride, feed
from kerntrace.decode.rows import MARKER
from kerntrace.decode.segments import Segment
from kerntrace.recording.contents import Recording
from kerntrace.recording.stored import StoredRecords


@dataclass
class _LiveSource:
    decoder: Decoder
    behind: list[StoredRecords] = field(default_factory=list)  # whose main rings are still to come


class LiveDecoder:
    def __init__(self) -> None:
        self._sources: dict[int, _LiveSource] = {}
        self._round, self._is_over = 0, False

    def decode(
        self, recording: Recording, catalog: Catalog, after: int, *, is_idle: bool, is_last: bool
    ) -> list[Batch]:
        """Take the chunks beyond the offset `after`. All rings must have been drained since.

        While the GPU works, main rings lag by one call, so that their side rings are there too.
        """
        if self._is_over:
            return []
        self._is_over = is_last
        self._round, strides, alignment = self._round + 1, [], Alignment(recording)
        for number in recording.records.keys() - self._sources.keys():
            self._sources[number] = _LiveSource(Decoder(recording, number, catalog))
        for number, source in sorted(self._sources.items()):
            source.decoder.catalog = catalog
            new = [
                dataclasses.replace(each, round=self._round)
                for each in recording.records.get(number, ())
                if each.offset > after
            ]
            mains, ripe_round = source.behind, self._round - 2
            if is_idle or is_last:
                mains, ripe_round = [*mains, *new], ALL
            source.behind = [] if is_idle or is_last else new
            segment, sms = (
                Segment(0, mains, new, ripe_round, is_last),
                np.arange(source.decoder.source.sms),
            )
            strides.append(
                Stride(source.decoder, [segment], Wishes(gives_markers=True), sms, [None])
            )

        def align(stride: Stride, batch: Batch) -> Batch:
            for name in ("start_ns", "end_ns"):
                batch.markers[name] = alignment.from_gpu(
                    stride.decoder.source.id, batch.markers[name]
                )
            # A batch may be kept, and must not keep all the decoder's memory with it.
            return dataclasses.replace(batch, markers=join(MARKER, [batch.markers]))

        return [batch for _, batch, _ in feed(strides, align)]
