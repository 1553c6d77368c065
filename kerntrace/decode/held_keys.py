"""Holds async and flow markers until their launch is over, since any warp may have the partner."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from kerntrace.common.arrays import Array, changes, join, number_runs, order_by, pick
from kerntrace.decode.catalog import Catalog, is_keyed
from kerntrace.decode.keyed import KEYED, Pairs, pair_keyed
from kerntrace.decode.payloads import as_numbers
from kerntrace.decode.rows import LOSS, WARP, warp_keys


@dataclass(frozen=True)
class Paired:
    """Some launches' pairs. Their markers name rows of `warps`."""

    pairs: Pairs
    warps: Array
    launch: Array  # of each warp


class HeldKeys:
    """One source's. No array of its own is ever changed, so a shallow copy is independent."""

    def __init__(self) -> None:
        self._warps: tuple[Array, ...] = ()
        self._markers: tuple[Array, ...] = ()  # with the keys of their warps
        self._losses: tuple[Array, ...] = ()

    def add(self, catalog: Catalog, warps: Array, markers: Array, losses: Array) -> Array:
        """Return which of the warps are held."""
        markers = pick(markers, is_keyed(markers["action"]))
        keyed = np.zeros(len(markers), KEYED)
        keyed["warp"], keyed["ns"] = warp_keys(warps)[markers["warp"]], markers["start_ns"]
        for name in ("first", "site", "action"):
            keyed[name] = markers[name]
        keyed["name"] = catalog.name_id[markers["site"]]
        _, keyed["key"], keyed["has_key"] = as_numbers(markers["payload_type"], markers["payload"])
        is_held: Array = catalog.kernel_table["has_keys"][warps["kernel"]] & ~warps["is_open"]
        self._warps += (pick(warps, is_held),)
        self._markers += (keyed,)
        self._losses += (losses,)
        return is_held

    def warps(self) -> Array:
        self._warps = (join(WARP, self._warps),)
        return self._warps[0]

    def take(self, launch: Array, is_cut: Array, error_ns: int) -> Paired:
        """Pair in those of `warps` that have a launch. The size cap may have cut some."""
        order = np.flatnonzero(launch >= 0)
        warps, markers, losses = self.warps(), join(KEYED, self._markers), join(LOSS, self._losses)
        self._warps, order = (pick(warps, launch < 0),), order[np.argsort(warp_keys(warps)[order])]
        warps, launch, is_cut = pick(warps, order), launch[order], is_cut[order]
        keys = np.append(warp_keys(warps), np.iinfo(np.int64).max)
        row = np.searchsorted(keys, markers["warp"])
        is_taken = keys[row] == markers["warp"]
        self._markers, markers = (pick(markers, ~is_taken),), pick(markers, is_taken)
        markers["warp"] = row[is_taken]
        markers = pick(markers, order_by(markers["warp"]))

        columns = launch, warps["block_x"], warps["block_y"], warps["block_z"]
        order = order_by(*columns)
        new_block = changes(*(column[order] for column in columns))
        starts, block = np.flatnonzero(new_block), np.empty(len(warps), np.int64)
        block[order] = number_runs(new_block)
        has_loss = (warps["lost"] > 0) | ~warps["has_start"] | is_cut
        markers["block"] = block = block[markers["warp"]]
        markers["block_end_ns"] = np.maximum.reduceat(warps["end_ns"][order], starts)[block]
        markers["block_has_loss"] = np.logical_or.reduceat(has_loss[order], starts)[block]
        markers["sm"] = warps["sm"][markers["warp"]]
        gaps = losses["sm"], losses["start_ns"], losses["end_ns"]
        return Paired(pair_keyed(markers, gaps, error_ns), warps, launch)

    def forget_losses(self, before_ns: int) -> None:
        """No marker that is still to come is earlier than that."""
        losses = join(LOSS, self._losses)
        if len(losses):
            earliest = min(int(each["ns"].min(initial=before_ns)) for each in self._markers)
            losses = pick(losses, losses["end_ns"] >= earliest)
        self._losses = (losses,)
