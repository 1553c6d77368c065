"""Keeps builds on disk, under a digest of everything that affects them."""

from __future__ import annotations

import base64
import contextlib
import dataclasses
import functools
import gzip
import hashlib
import json
import os
import shutil
import time
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from kerntrace.common.files import INSTRUMENT_DIR, PACKAGE_DIR, cache_folder, replace_atomically
from kerntrace.common.units import parse_size
from kerntrace.compiler import tools
from kerntrace.compiler.includes import scan_headers
from kerntrace.compiler.module import Binary, Blank, InstrumentedModule, RoundingChange
from kerntrace.compiler.ptx.build import PtxSource, Source, build_source
from kerntrace.compiler.resources import KernelReport, Resources
from kerntrace.config import ProbeConfig
from kerntrace.recording.sites import Site
from kerntrace.recording.snippets import Snippet

DEFAULT_SIZE = "512M"
_SUFFIX = ".build"


def cached_build(source: Source | PtxSource) -> InstrumentedModule:
    """By the route that its configuration names, or else by the best."""
    key = _key(source)
    if key is None:
        return _build(source)
    if build := recall(key):
        return build
    build = _build(source)
    # A header may have been saved while the compiler ran.
    if not build.rounding_unchecked and _key(source) == key:
        keep(key, build)
        make_room()
    return build


def twin_key(image: bytes, symbol: str, config: ProbeConfig) -> str:
    parts = hashlib.sha256(image).hexdigest(), symbol, config, own_digest()
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def recall(key: str) -> InstrumentedModule | None:
    return _read(cache_folder() / f"{key}{_SUFFIX}")


def keep(key: str, build: InstrumentedModule) -> None:
    with contextlib.suppress(OSError):  # a cache that cannot be written only costs time
        _write(cache_folder() / f"{key}{_SUFFIX}", build)


def make_room() -> None:
    with contextlib.suppress(OSError):
        evict(cache_folder().glob(f"{'[0-9a-f]' * 64}{_SUFFIX}"))


def _build(source: Source | PtxSource) -> InstrumentedModule:
    from kerntrace.compiler.sass.from_ptx import build_by_best_route  # not needed when warm

    if isinstance(source, Source):
        return build_source(source, build_by_best_route)
    return build_by_best_route(source)


def _key(source: Source | PtxSource) -> str | None:
    parts: tuple[object, ...] = source, own_digest()
    if isinstance(source, Source):
        headers = scan_headers(source.text, source.options, os.path.dirname(source.file_name))
        if not headers.complete:
            return None
        nvrtc = tools.nvrtc_version()
        parts += headers.digest, nvrtc, tools.find_ptxas(nvrtc)
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


@functools.cache
def own_digest() -> str:
    files = [*INSTRUMENT_DIR.glob("*.*"), *PACKAGE_DIR.glob("compiler/**/*.py")]
    files += [*PACKAGE_DIR.glob("*.py"), *PACKAGE_DIR.glob("common/*.py")]
    files += [PACKAGE_DIR / "recording" / name for name in ("sites.py", "snippets.py")]
    files += PACKAGE_DIR.glob("compiler/*.so")
    contents = (file.read_bytes() for file in sorted(files))
    return hashlib.sha256(b"".join(contents)).hexdigest()


def _write(entry: Path, build: InstrumentedModule) -> None:
    fields = {"key": entry.name, **dataclasses.asdict(build)}
    text = json.dumps(fields, default=lambda cubin: base64.b64encode(cubin).decode())
    entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with replace_atomically(entry) as file:
        file.write(gzip.compress(text.encode(), compresslevel=1))
    _touch(entry)


def _touch(entry: Path) -> None:
    now = time.time_ns()  # finer than the time that the file system would pick
    os.utime(entry, ns=(now, now))


def _read(entry: Path) -> InstrumentedModule | None:
    """Return nothing for a missing or damaged entry. gzip's checksum covers all of it."""
    try:
        fields = json.loads(gzip.decompress(entry.read_bytes()))
        if fields.pop("key") != entry.name:
            return None
        build = _restore(fields)
    except (OSError, EOFError, zlib.error, ValueError, LookupError, TypeError, AttributeError):
        return None
    with contextlib.suppress(OSError):
        _touch(entry)
    return build


def _restore(fields: dict[str, Any]) -> InstrumentedModule:
    for side in ("untraced", "traced"):
        fields[side] = Binary(base64.b64decode(fields[side]["cubin"]), fields[side]["ptx"])
        for kernel in fields["kernels"]:
            kernel[side] = Resources(**{**kernel[side], "notes": tuple(kernel[side]["notes"])})
    fields["sites"] = [Site.from_fields(site) for site in fields["sites"]]
    for kernel in fields["kernels"]:
        kernel["gaps"] = tuple(kernel["gaps"])
        kernel["code"] = tuple(map(Snippet.from_fields, kernel["code"]))
    fields["kernels"] = [KernelReport(**kernel) for kernel in fields["kernels"]]
    fields["blanks"] = [Blank(*each) for each in fields["blanks"]]
    fields["constants"] = tuple(fields["constants"])
    fields["rounding_changes"] = [RoundingChange(**each) for each in fields["rounding_changes"]]
    return InstrumentedModule(**fields)


def _size_limit() -> int:
    return parse_size(os.environ.get("KERNTRACE_CACHE_SIZE") or DEFAULT_SIZE)


def evict(paths: Iterable[Path], spare_seconds: float = 0) -> None:
    """Remove the files or folders used longest ago, until the rest fit the cache's size."""
    entries, room = [], _size_limit()
    for path in paths:
        with contextlib.suppress(FileNotFoundError):  # another process may be evicting too
            size = sum(each.lstat().st_size for each in (path, *path.rglob("*")))
            entries.append((path.stat().st_mtime_ns, size, path))
    for used_ns, size, path in sorted(entries, reverse=True):
        room -= size
        if room < 0 and time.time_ns() - used_ns >= spare_seconds * 1e9:
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.unlink(missing_ok=True)
