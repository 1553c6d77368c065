"""The site tables of all a recording's modules, as arrays."""

from __future__ import annotations

from enum import IntEnum

import numpy as np

from kerntrace.common.arrays import Array, spans
from kerntrace.decode.places import label_of, with_telling_callers
from kerntrace.decode.rows import KERNEL, SITE
from kerntrace.recording.format import KernelInfo, ModuleInfo
from kerntrace.recording.sites import Kind, PayloadType, Site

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


class Status(IntEnum):
    """How a range began and ended. Only the first two have a measured duration."""

    COMPLETE = 0
    SPLIT = 1
    NO_END = 2
    NO_BEGIN = 3
    END_LOST = 4
    BEGIN_LOST = 5
    UNFINISHED = 6  # only as drawn: the tables say NO_END or END_LOST


STATUSES = [status.name.lower() for status in Status]


def is_keyed(action: Array) -> Array:
    found: Array = (action >= Action.ASYNC_BEGIN) & (action <= Action.FLOW_IN)
    return found


class Catalog:
    """Numbers every module's sites in one sequence, so that names cannot cross modules.

    Adding a module changes no earlier number.
    """

    def __init__(self, modules: list[ModuleInfo]) -> None:
        self.sites = [Site(Kind.MARK, "", "", 0)] * 2
        self.kernels: dict[int, KernelInfo] = {}
        end = max((each.first_kernel_id + len(each.kernels) for each in modules), default=1)
        self.kernel_table = np.zeros(end, KERNEL)
        for module in modules:
            ids = range(module.first_kernel_id, module.first_kernel_id + len(module.kernels))
            self.kernels.update(zip(ids, module.kernels, strict=True))
            actions = np.array([Action[site.kind.name] for site in module.sites], int)
            own = self.kernel_table[ids.start : ids.stop]
            own["id"], own["first_site"], own["sites"] = ids, len(self.sites), len(module.sites)
            own["has_roles"], own["has_keys"] = Action.ROLE in actions, is_keyed(actions).any()
            own["has_waits"] = Action.WAIT in actions or Action.RESUME in actions
            self.sites += with_telling_callers(module.sites)

        labels = list(map(label_of, self.sites))
        self.names = list(dict.fromkeys(labels))
        name_ids = {name: index for index, name in enumerate(self.names)}
        self.name_id = np.array([name_ids[label] for label in labels], np.int32)
        self.action = np.array([Action[site.kind.name] for site in self.sites], np.int8)
        self.action[:2] = Action.START, Action.EXIT
        payloads = [site.payload for site in self.sites]
        self.site_table = table = np.zeros(len(self.sites), SITE)
        table["name"], table["action"] = self.name_id, self.action
        table["has_cycle"] = (self.action != Action.WAIT) & (self.action != Action.RESUME)
        table["payload_type"] = list(map(PAYLOAD_TYPES.index, payloads))
        table["payload_records"] = [each.records if each else 0 for each in payloads]

    def sites_of(self, kernels: Array) -> Array:
        """List the sites of these kernels' modules."""
        return spans(self.kernel_table["first_site"][kernels], self.kernel_table["sites"][kernels])
