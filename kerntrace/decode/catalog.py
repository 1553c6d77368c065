"""The site tables of all a recording's modules, as arrays."""

from __future__ import annotations

import os
from enum import IntEnum

import numpy as np

from kerntrace.common.arrays import Array, spans
from kerntrace.recording.format import KernelInfo, ModuleInfo
from kerntrace.recording.sites import Kind, PayloadType, Site
from kerntrace.ring_layout import FIRST_SITE, MAX_KERNEL_ID, Tag

PAYLOAD_TYPES: list[PayloadType | None] = [None, *PayloadType]


class Action(IntEnum):
    """What an event does. START and EXIT are also the catalog's first two sites."""

    START = 0
    EXIT = 1
    RESUME = 2  # this and the next have no cycle count
    WAIT = 3
    BEGIN = 4
    END = 5
    MARK = 6  # this and the rest are instants
    ASYNC_BEGIN = 7
    ASYNC_END = 8
    FLOW_OUT = 9
    FLOW_IN = 10
    COUNTER = 11
    ROLE = 12


def place_of(site: Site) -> str:
    return f"{os.path.basename(site.file)}:{site.line}" if site.line else "line unknown"


def label_of(site: Site) -> str:
    return f"{site.name} wait ({place_of(site)})" if site.kind is Kind.WAIT else site.name


class Catalog:
    """Numbers every module's sites in one sequence, so that names cannot cross modules."""

    def __init__(self, modules: list[ModuleInfo]) -> None:
        self.sites = [Site(Kind.MARK, "", "", 0)] * 2
        self.kernels: dict[int, KernelInfo] = {}
        self._first_site = np.zeros(MAX_KERNEL_ID + 2, np.int32)
        self._site_count = np.full(MAX_KERNEL_ID + 2, -1, np.int32)
        for module in modules:
            ids = range(module.first_kernel_id, module.first_kernel_id + len(module.kernels))
            self.kernels.update(zip(ids, module.kernels, strict=True))
            self._first_site[ids.start : ids.stop] = len(self.sites)
            self._site_count[ids.start : ids.stop] = len(module.sites)
            self.sites += module.sites

        labels = list(map(label_of, self.sites))
        self.names = list(dict.fromkeys(labels))
        name_ids = {name: index for index, name in enumerate(self.names)}
        self.name_id = np.array([name_ids[label] for label in labels], np.int32)
        self.action = np.array([Action[site.kind.name] for site in self.sites], np.int8)
        self.action[:2] = Action.START, Action.EXIT
        self.lacks_cycle = (self.action == Action.RESUME) | (self.action == Action.WAIT)
        payloads = [site.payload for site in self.sites]
        self.payload_type = np.array(list(map(PAYLOAD_TYPES.index, payloads)), np.int8)
        self.payload_records = np.array([p.records if p else 0 for p in payloads], np.int8)

    def sites_of(self, kernels: Array) -> Array:
        """List the sites of these kernels' modules."""
        return spans(self._first_site[kernels], self._site_count[kernels])

    def knows(self, kernel: Array) -> Array:
        known: Array = self._site_count.take(kernel, mode="clip") >= 0
        return known

    def look_up(self, kernel: Array, number: Array) -> Array:
        """Turn the site numbers in known kernels' records into catalog sites, or -1."""
        index = number - FIRST_SITE
        site: Array = self._first_site.take(kernel) + index
        site[index >= self._site_count.take(kernel)] = -1
        fixed = np.flatnonzero(index < 0)
        site[fixed] = number[fixed] - Tag.START
        return site.astype(np.int32, copy=False)
