"""Finds the headers that a source may include, without running the preprocessor.

Conditions are ignored and every folder on the path is tried, so this errs only by finding too much.
"""

from __future__ import annotations

import codecs
import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kerntrace.common.text import encode
from kerntrace.compiler import options

_INCLUDE = re.compile(
    rb"""(?:\#[ \t]*include(?:_next)?|__has_include[ \t]*\()[ \t]*[<"]([^>"\n]+)[>"]"""
    rb"""|\#[ \t]*include[ \t]+\w+(?=[ \t]*(?:$|[\r\n(/]))"""
)
# A folder with one of these belongs to CUDA or CuPy, whose headers have no markers.
_LIBRARY_SIGNS = ("cuda_fp16.h", "cupy/carray.cuh", "cuda/std/version", "cub/cub.cuh")


@dataclass(frozen=True)
class Headers:
    digest: str  # of every header's path and content
    mention_kerntrace: bool
    complete: bool  # false if a macro names a header, which could then be any file
    without_bom: dict[str, bytes]  # those that begin with one, which NVRTC cannot read, by name

    @property
    def may_have_markers(self) -> bool:
        return self.mention_kerntrace or not self.complete


def scan_headers(text: str, flags: Sequence[str], folder: str | None = None) -> Headers:
    """Scan a source's headers. `folder` is the source's own, if it has a file."""
    return _IncludeSearch(flags, folder, libraries=True).run(text)


def scan_own_headers(text: str, flags: Sequence[str], folder: str | None = None) -> Headers:
    """Leave out CUDA's and CuPy's headers, which is quick enough to do for every kernel."""
    return _IncludeSearch(flags, folder, libraries=False).run(text)


class _IncludeSearch:
    def __init__(self, flags: Sequence[str], folder: str | None, *, libraries: bool) -> None:
        self._folder = folder or os.getcwd()
        self._forced = list(options.values(flags, "-include", "--pre-include"))
        self._path = {
            path: any(os.path.exists(os.path.join(path, sign)) for sign in _LIBRARY_SIGNS)
            for path in options.values(flags, "-I", "--include-path")
        }
        self._libraries = libraries

    def run(self, text: str) -> Headers:
        text += "".join(f'\n#include "{name}"' for name in self._forced)
        waiting = [(self._folder, encode(text), False)]
        digest, seen = hashlib.sha256(), set()
        mention, complete = False, True
        without_bom: dict[str, bytes] = {}
        while waiting:
            folder, content, in_library = waiting.pop()
            for name in _INCLUDE.findall(content):
                mention |= name.endswith(b"kerntrace.cuh")
                complete &= bool(name) or in_library
                for path, is_library in self._resolve(os.fsdecode(name), folder, in_library):
                    if path in seen or (is_library and not self._libraries):
                        continue
                    seen.add(path)
                    try:
                        with open(path, "rb") as file:
                            header = file.read()
                    except OSError:
                        continue  # the compiler will say so if it needs this one
                    if header.startswith(codecs.BOM_UTF8):
                        without_bom.setdefault(os.fsdecode(name), _without_bom(path, header))
                    digest.update(os.fsencode(path) + hashlib.sha256(header).digest())
                    waiting.append((os.path.dirname(path), header, is_library))
        return Headers(digest.hexdigest(), mention, complete, without_bom)

    def _resolve(self, name: str, folder: str, in_library: bool) -> Iterator[tuple[str, bool]]:
        for base, is_library in (*self._path.items(), (folder, in_library)):
            path = os.path.join(base, name)
            if os.path.isfile(path):
                yield os.path.realpath(path), is_library


def _without_bom(path: str, header: bytes) -> bytes:
    """The compiler will not know where this text came from, so it says."""
    quoted = re.sub(rb'["\\]', rb"\\\g<0>", os.fsencode(path))
    return b'#line 1 "%s"\n%s' % (quoted, header.removeprefix(codecs.BOM_UTF8))
