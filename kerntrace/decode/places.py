"""Names the places of sites, as every report and slice shows them."""

from __future__ import annotations

import dataclasses
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from kerntrace.common.labels import INDUCTOR_FILE
from kerntrace.recording.sites import CodePlace, Kind, Site

_Callers = tuple[tuple[str, int], ...]


def name_line(file: str, line: int) -> str:
    name = os.path.basename(file)
    return f"{'<inductor>' if fnmatchcase(name, INDUCTOR_FILE) else name}:{line}"


def place_of(site: Site | CodePlace) -> str:
    if site.line:
        return name_line(site.file, site.line)
    return "line unknown" if site.offset is None else f"offset {site.offset:#x}"


def callers_of(site: Site) -> str:
    return " from ".join(name_line(*each) for each in site.callers)


def with_caller(place: str, caller: str) -> str:
    return f"{place} from {caller}" if caller else place


def full_place_of(site: Site) -> str:
    return with_caller(place_of(site), callers_of(site))


def label_of(site: Site) -> str:
    if site.kind is not Kind.WAIT:
        return site.name
    is_elsewhere = site.load and place_of(site.load) != place_of(site)
    issued = f", issued at {place_of(site.load)}" if site.load and is_elsewhere else ""
    return f"{site.name} wait ({full_place_of(site)}{issued})"


def with_telling_callers(sites: Sequence[Site]) -> list[Site]:
    """Keep only those of a module's callers that tell apart its waits on one line."""
    chains: dict[tuple[str, str, int], set[_Callers]] = defaultdict(set)
    for site in sites:
        chains[site.name, site.file, site.line].add(site.callers)
    telling = {place: dict(_forks(own)) for place, own in chains.items()}
    return [
        dataclasses.replace(site, callers=telling[site.name, site.file, site.line][site.callers])
        if site.callers
        else site
        for site in sites
    ]


def _forks(chains: set[_Callers]) -> Iterator[tuple[_Callers, _Callers]]:
    """Give each chain with the callers at which it parts from another."""
    groups: list[tuple[list[_Callers], int, _Callers]] = [(list(chains), 0, ())]
    while groups:
        group, depth, kept = groups.pop()
        if len(group) == 1:
            yield group[0], kept
            continue
        branches: dict[_Callers, list[_Callers]] = defaultdict(list)
        for chain in group:
            branches[chain[depth : depth + 1]].append(chain)
        for step, own in branches.items():
            groups.append((own, depth + 1, kept + step if len(branches) > 1 else kept))
