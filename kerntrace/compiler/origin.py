"""Finds where the lines of a kernel held in a string stand in the user's files."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import glob
import itertools
import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from kerntrace.common.files import PACKAGE_DIR, short_path
from kerntrace.compiler.module import UNNAMED_SOURCE, InstrumentedModule
from kerntrace.recording.sites import CodePlace, Kind, Site
from kerntrace.recording.snippets import MOST_FILE_BYTES, describe_file, lines_by_file

_MAX_FILE_BYTES = 4 << 20
_MAX_FILES = 500
_CONTEXT_LINES = 200
_NEIGHBOURS = 4
_SIGNS_OF_KERNELS = ("KT_", "__global__", "__device__", "__syncthreads")
_UNNAMED = os.path.basename(UNNAMED_SOURCE)


def _essence(line: str) -> str:
    """What is left of a line whether it is in a plain string, a raw one or an f-string."""
    line = re.sub(r"""^.*?[=(]\s*[rRfF]{0,2}(\"\"\"|''')|(\"\"\"|''').*$""", "", line)
    return re.sub(r"[\s\\{}]", "", line)


class Origin:
    """Translates the compiler's places into the user's."""

    def __init__(
        self,
        source: str = "",
        candidates: Iterable[Path] = (),
        renamed: Mapping[str, str] = {},
        absolute: bool = False,
    ) -> None:
        """`absolute` is for places that will be read from another folder."""
        self._source, self._renamed, self._absolute = source, renamed, absolute
        self._lines = [_essence(line) for line in source.split("\n")]
        self._candidates = candidates
        self._files: dict[Path, list[str]] = {}

    @functools.cached_property
    def _places(self) -> dict[str, list[tuple[Path, int]]]:
        """Where each of the source's lines occurs. The search ends at a file that has them all."""
        places, wanted = defaultdict(list), set(self._lines) - {""}
        for path in map(Path.resolve, self._candidates):
            try:
                if path in self._files or path.stat().st_size > _MAX_FILE_BYTES:
                    continue
                text = path.read_text("utf-8-sig", errors="replace")
            except OSError:
                continue
            has_kernels = any(sign in text for sign in _SIGNS_OF_KERNELS)
            lines = self._files[path] = [*map(_essence, text.split("\n"))] if has_kernels else []
            for index, line in enumerate(lines):
                if line in wanted:
                    places[line].append((path, index))
            if wanted.issubset(lines):
                break
        return places

    def place(self, file: str, line: int) -> tuple[str, int]:
        if file not in (UNNAMED_SOURCE, _UNNAMED):
            file = self._renamed.get(file, file)
            if self._absolute:
                return file and os.path.abspath(file), line
            return short_path(file) if os.path.isabs(file) else file, line
        return self._find(line - 1) or (_UNNAMED, line)

    def sites(self, build: InstrumentedModule) -> list[Site]:
        return list(map(self.site, build.sites))

    def site(self, site: Site) -> Site:
        file, line = self.place(site.file, site.line)
        callers = tuple(self.place(*each) for each in site.callers)
        load = site.load and CodePlace(*self.place(*site.load[:2]), site.load.offset)
        return dataclasses.replace(site, file=file, line=line, callers=callers, load=load)

    def describe_files(self, sites: list[Site]) -> dict[str, dict[str, str]]:
        """Say how to find the text of each file that these sites, in the user's terms, name."""
        inline = {"text": self._source} if 0 < len(self._source) <= MOST_FILE_BYTES else {}
        return {
            name: inline if name == _UNNAMED else describe_file(name)
            for name in lines_by_file(sites)
        }

    def rounding_warnings(self, build: InstrumentedModule) -> list[str]:
        if build.rounding_unchecked:
            return [f"could not check that tracing keeps its rounding: {build.rounding_unchecked}"]
        warnings = []
        for change in build.rounding_changes:
            file, line = self.place(change.file, change.line)
            remedy = "Write fma() there"
            if change.site is not None and build.sites[change.site].kind is Kind.WAIT:
                remedy += ", or use --auto=warps"
            elif change.site is not None:
                site = build.sites[change.site]
                site_file, site_line = self.place(site.file, site.line)
                remedy = (
                    f'Move the marker "{site.name}" ({site_file}:{site_line}) out from between '
                    "them, or write fma()"
                )
            warnings.append(
                f"results may differ in their last bits: with tracing, {file}:{line} fuses its "
                f"multiplies and adds differently. {remedy}"
            )
        return warnings

    def translate_log(self, log: str) -> str:
        def translate(match: re.Match[str]) -> str:
            file, line = self.place(UNNAMED_SOURCE, int(match[1]))
            within = "" if line == int(match[1]) else f" [line {match[1]} of the kernel's source]"
            return f"{file}({line}){within}"

        log = re.sub(rf"{re.escape(UNNAMED_SOURCE)}\((\d+)\)", translate, log)
        return log.replace(UNNAMED_SOURCE, _UNNAMED)

    def _find(self, index: int) -> tuple[str, int] | None:
        """The place whose surroundings match best. Rather no answer than a guess between two."""
        if not 0 <= index < len(self._lines):
            return None
        places = set(self._places.get(self._lines[index], ()))
        if not places:
            # An f-string has filled the line in, so go by its neighbours on both sides.
            places = self._implied(index, -1) & self._implied(index, 1)
        scores = {place: self._agreement(index, *place) for place in places}
        top = max(scores.values(), default=0)
        best = [place for place, score in scores.items() if score == top]
        if len(best) != 1 or not self._is_convincing(index, *best[0]):
            return None
        return short_path(best[0][0]), best[0][1] + 1

    def _is_convincing(self, index: int, path: Path, at: int) -> bool:
        """A marker has a name, but a line such as `__syncthreads();` could be any kernel's."""
        lines = self._files[path]
        near = range(max(index - _NEIGHBOURS, 0), min(index + _NEIGHBOURS + 1, len(self._lines)))
        agree = [
            0 <= each + at - index < len(lines) and lines[each + at - index] == self._lines[each]
            for each in near
            if self._lines[each]
        ]
        return "KT_" in self._lines[index] or 2 * sum(agree) > len(agree)

    def _implied(self, index: int, direction: int) -> set[tuple[Path, int]]:
        """Where the nearest line that was found, going one way, would put this one."""
        for step in range(direction, direction * _CONTEXT_LINES, direction):
            if 0 <= index + step < len(self._lines):
                places = self._places.get(self._lines[index + step])
                if places:
                    return {(path, at - step) for path, at in places}
        return set()

    def _agreement(self, index: int, path: Path, at: int) -> int:
        lines = self._files[path]
        first = -min(index, at, _CONTEXT_LINES)
        last = min(len(self._lines) - index, len(lines) - at, _CONTEXT_LINES)
        return sum(self._lines[index + step] == lines[at + step] for step in range(first, last))


def user_files() -> Iterator[Path]:
    """Where a kernel's text may have come from: the user's modules, and CUDA files near them."""
    libraries = (os.path.dirname(os.__file__), os.path.join(PACKAGE_DIR, ""))
    # Not getattr, which would wake modules that load lazily.
    loaded = [module for module in list(sys.modules.values()) if type(module) is type(sys)]
    names = (vars(module).get("__file__") for module in loaded)
    modules = [
        Path(name)
        for name in names
        if isinstance(name, str) and not name.startswith(libraries) and "-packages" not in name
    ]
    # As after `pip install --target`. The user's own may be there too, so they only come last.
    searched = map(str, sys.path)
    targets = tuple(f"{each}/" for each in searched if glob.glob("*.dist-info", root_dir=each))
    modules.sort(key=lambda module: str(module).startswith(targets))
    main = getattr(sys.modules.get("__main__"), "__file__", None)
    modules = [*([Path(main)] if main else []), *modules][:_MAX_FILES]
    yield from modules
    folders = dict.fromkeys([*(module.parent for module in modules), Path.cwd()])
    patterns = ("*.cu", "*.cuh", "*/*.cu", "*/*.cuh")
    found = (path for pattern in patterns for folder in folders for path in folder.glob(pattern))
    with contextlib.suppress(OSError):
        yield from itertools.islice(found, _MAX_FILES)
