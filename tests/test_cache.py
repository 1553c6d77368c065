"""The build cache, and finding a source's headers and its place in the user's files."""

import concurrent.futures
import dataclasses
import gc
import multiprocessing
import os
import time
import tracemalloc

import pytest

from kerntrace.common.files import cache_folder
from kerntrace.compiler import cache
from kerntrace.compiler.includes import scan_own_headers
from kerntrace.compiler.module import UNNAMED_SOURCE
from kerntrace.compiler.origin import Origin
from kerntrace.compiler.ptx.build import Source
from kerntrace.frontends.extensions import claim_folder
from tests.support.commands import write

KERNEL = '#include "outer.h"\nextern "C" __global__ void k() { KT_MARK(NAME); }'


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNTRACE_CACHE_DIR", str(tmp_path / "cache"))
    write(tmp_path / "include" / "outer.h", '#include <kerntrace.cuh>\n#include "sub/inner.h"')
    write(tmp_path / "include" / "sub" / "inner.h", '#define NAME "one"')
    return Source(KERNEL, "sm_90", (f"-I{tmp_path / 'first'}", "-I", str(tmp_path / "include")))


@pytest.fixture
def builds(monkeypatch):
    seen, real = [], cache.build_source
    monkeypatch.setattr(cache, "build_source", lambda *given: seen.append(given[0]) or real(*given))
    return seen


def name_in(source):
    return cache.cached_build(source).sites[0].name


def test_a_hit_is_the_same_build(project, builds):
    assert cache.cached_build(project) == cache.cached_build(project)
    assert len(builds) == 1


def test_everything_that_affects_a_build_is_in_its_key(project, builds, tmp_path):
    assert name_in(project) == "one"
    inner = tmp_path / "include" / "sub" / "inner.h"
    before = inner.stat()
    inner.write_text('#define NAME "two"')
    os.utime(inner, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert name_in(project) == "two"
    write(tmp_path / "first" / "outer.h", '#include <kerntrace.cuh>\n#define NAME "shadowing"')
    assert name_in(project) == "shadowing"
    for change in (
        {"arch": "sm_80"},
        {"options": (*project.options, "-DX")},
        {"name_expressions": ("k",)},
        {"cooperative": True},
    ):
        cache.cached_build(dataclasses.replace(project, **change))
    assert len(builds) == 7


def test_a_header_named_by_a_macro_is_never_cached(project, tmp_path):
    text = KERNEL.replace('#include "outer.h"', '#define HEADER "outer.h"\n#include HEADER')
    source = dataclasses.replace(project, text=text)
    assert name_in(source) == "one"
    write(tmp_path / "include" / "sub" / "inner.h", '#define NAME "two"')
    assert name_in(source) == "two"


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-9], lambda data: data[:500] + b"\xff" * 4 + data[504:]],
)
def test_a_damaged_entry_is_rebuilt(project, builds, damage):
    good = cache.cached_build(project)
    (entry,) = cache_folder().iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.cached_build(project) == cache.cached_build(project) == good
    assert len(builds) == 2


def test_the_entry_used_longest_ago_is_evicted(project, builds, monkeypatch):
    first, second, third = (dataclasses.replace(project, text=KERNEL + " " * n) for n in range(3))
    cache.cached_build(first)
    (entry,) = cache_folder().iterdir()
    limit = entry.stat().st_size * 5 // 2
    monkeypatch.setenv("KERNTRACE_CACHE_SIZE", str(limit))
    bystander = write(cache_folder() / "notes.build", "x" * limit)
    for source in (second, first, third, first, third):
        cache.cached_build(source)
    assert builds == [first, second, third]
    cache.cached_build(second)
    assert len(builds) == 4
    bystander.unlink()
    assert sum(path.stat().st_size for path in cache_folder().iterdir()) <= limit


def test_a_cache_that_cannot_be_written_only_costs_time(project, monkeypatch, tmp_path):
    monkeypatch.setenv("KERNTRACE_CACHE_DIR", str(write(tmp_path / "file", "") / "cache"))
    assert name_in(project) == "one"


def test_processes_can_share_it_while_evicting(project, monkeypatch):
    monkeypatch.setenv("KERNTRACE_CACHE_SIZE", "20k")
    sources = [dataclasses.replace(project, text=KERNEL + " " * (n % 5)) for n in range(30)]
    with concurrent.futures.ProcessPoolExecutor(3, multiprocessing.get_context("spawn")) as pool:
        assert set(pool.map(name_in, sources)) == {"one"}
    assert {path.suffix for path in cache_folder().iterdir()} == {".build"}


def test_a_thousand_hits_do_not_grow_memory(project, builds):
    def held_after(hits):
        for _ in range(hits):
            cache.cached_build(project)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        before, after = held_after(20), held_after(1000)
    finally:
        tracemalloc.stop()
    assert len(builds) == 1
    assert after - before < 100_000


def test_only_sources_that_can_have_markers_are_traced(project, tmp_path):
    def may_have_markers(text, options):
        return scan_own_headers(text, options).may_have_markers

    assert may_have_markers("#include HEADER  // any file", [])
    assert not may_have_markers("// #includes go here, and # include nothing else", [])
    write(tmp_path / "cuda" / "cuda_fp16.h", "#include SOMETHING")
    assert may_have_markers(project.text, project.options)
    assert may_have_markers("", [*project.options, "--pre-include=outer.h"])
    assert not may_have_markers('#include "sub/inner.h"', project.options)
    assert not may_have_markers("#include <cuda_fp16.h>", [f"-I{tmp_path / 'cuda'}"])


def test_a_kernel_in_a_string_gets_the_scripts_own_lines(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = write(
        tmp_path / "script.py",
        '''
        import textwrap
        FIRST = r"""__global__ void first() { KT_MARK("top");
            KT_MARK("same");
        }"""
        N = 4
        SECOND = textwrap.dedent(f"""
            __global__ void second() {{
                KT_MARK("same");
                KT_MARK("filled in", {N});
                KT_MARK("escaped \\\\" quote");
            }}
        """)
        ASSEMBLED = "KT_" + "MARK(0);"
        ''',
    )
    names = {}
    exec(script.read_text(), names)

    def places(name, *lines):
        return [Origin(names[name], [script]).place(UNNAMED_SOURCE, line) for line in lines]

    assert places("FIRST", 1, 2) == [("script.py", 2), ("script.py", 3)]
    assert places("SECOND", 3, 4, 5) == [("script.py", 8), ("script.py", 9), ("script.py", 10)]
    assert places("ASSEMBLED", 1) == [("<source>", 1)]


def test_extensions_are_bounded_in_bytes_but_none_goes_while_it_may_be_built(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNTRACE_CACHE_SIZE", "350K")
    hours = {"own": 900, "building": 0.1, "recent": 5, "old": 6}
    folders = {name: tmp_path / f"{name}-{'0' * 16}" for name in hours} | {
        "mine": tmp_path / "mine"
    }
    for name, folder in folders.items():
        write(folder / "objects" / "module.o", "x" * 100_000)
        os.utime(folder, (time.time() - hours.get(name, 999) * 3600,) * 2)

    def left():
        claim_folder(folders["own"])
        return {name for name in folders if folders[name].exists()}

    assert left() == {"own", "building", "recent", "mine"}
    monkeypatch.setenv("KERNTRACE_CACHE_SIZE", "1K")
    assert left() == {"own", "building", "mine"}
