"""Roles for a kernel that names none: the warps of a block, by the code that they run."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from kerntrace.analysis.figures import KernelFigures
from kerntrace.analysis.meetings import Meetings
from kerntrace.common.arrays import alike, distinct
from kerntrace.common.spans import as_spans, format_spans
from kerntrace.decode.catalog import Catalog

_MOST_GROUPS = 6  # more are the work of data, and not of roles
_MOST_NAMED = 3


@dataclass(frozen=True)
class WarpGroup:
    warps: list[int]  # their indices in a block
    shares: dict[str, float]  # of their time, in each range or wait itself, the largest first

    @property
    def evidence(self) -> str:
        who = f"{'Warps' if len(self.warps) > 1 else 'Warp'} {format_spans(as_spans(self.warps))}"
        parts = [f"{share:.0%} in {name}" for name, share in self.shares.items()][:_MOST_NAMED]
        return f"{who}, a role by the code that ran: {', '.join(parts) or 'no range and no wait'}"


def may_have_roles(kernel: KernelFigures) -> bool:
    """Warps with different jobs hand over through these."""
    kinds = ("mbarrier", "named barrier")
    return not any(kernel.roles) and any(row.kind.startswith(kinds) for row in kernel.waits)


def group_warps(catalog: Catalog, launch: Meetings) -> list[WarpGroup]:
    """Give none if all run the same code, or if a warp's is not all known."""
    warps, slices = launch.warps, launch.slices
    if not (warps["is_sound"] & warps["has_exit"]).all() or not slices["is_measured"].all():
        return []
    index, name = warps["warp"][launch.whose], catalog.name_id[slices["site"]]
    names = {int(index[rows[0]]): tuple(distinct(name[rows])) for rows in alike(index)}
    groups: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for warp in distinct(warps["warp"]).tolist():
        groups[names.get(warp, ())].append(warp)

    found = []
    for used, members in groups.items() if 1 < len(groups) <= _MOST_GROUPS else ():
        whole_ns = (warps["end_ns"] - warps["start_ns"])[np.isin(warps["warp"], members)].sum()
        ns = np.bincount(name, slices["self_ns"] * np.isin(index, members))
        ranked = sorted(used, key=ns.__getitem__, reverse=True)
        shares = {catalog.names[each]: float(ns[each] / max(whole_ns, 1)) for each in ranked}
        found.append(WarpGroup(members, shares))
    return found
