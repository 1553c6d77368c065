"""The names and source lines that slices are given."""

from __future__ import annotations

import numpy as np

from kerntrace.common.arrays import Array
from kerntrace.decode.catalog import STATUSES, Catalog, Status
from kerntrace.perfetto.packets import PacketSequence


def status_suffix(status: str) -> str:
    """A slice whose length is not a measurement says so in its name."""
    return "" if status in ("complete", "split") else f" ({status.replace('_', ' ')})"


def name_sites(
    sequence: PacketSequence, catalog: Catalog, site: Array, status: Array
) -> tuple[Array, Array]:
    """The interned name of each marker, and its interned source line."""
    label = site * len(Status) + status
    ids = np.zeros((2, label.max(initial=0) + 1), np.int32)
    for each in np.flatnonzero(np.bincount(label)).tolist():
        found = catalog.sites[each // len(Status)]
        text = catalog.names[catalog.name_id[each // len(Status)]]
        name = sequence.name(text + status_suffix(STATUSES[each % len(Status)]))
        ids[:, each] = name, sequence.location(found.file, found.line)
    return ids[0].take(label), ids[1].take(label)
