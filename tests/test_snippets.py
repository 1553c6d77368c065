"""The source code that a recording keeps."""

import dataclasses
import os

import pytest

from kerntrace.compiler.origin import Origin
from kerntrace.compiler.table import describe_module
from kerntrace.recording.format import KernelInfo, ModuleInfo
from kerntrace.recording.merge import read_recordings
from kerntrace.recording.module_table import ModuleTable
from kerntrace.recording.reader import read_recording
from kerntrace.recording.sites import CodePlace, Kind, Site
from kerntrace.recording.snippets import (
    MOST_FILE_BYTES,
    Snippet,
    SnippetKeeper,
    SourceFile,
    cut_snippets,
    describe_file,
)
from tests.support import kernels
from tests.support.built import tables_in
from tests.support.commands import cli, with_repository, write
from tests.support.compiling import built
from tests.support.synthetic import HOST_ORIGIN, SITES, Rings

NUMBERED = "".join(f"line {number}\n" for number in range(1, 301))


def kept(table, room=1 << 20):
    modules = ModuleTable(SnippetKeeper(room))
    modules.add(table, None)
    return modules.modules()[0].files


def line_of(file, number):
    (snippet,) = file.snippets
    return snippet.lines[number - snippet.first_line]


@pytest.mark.parametrize("options", [[], ["--no-source"]])
def test_a_run_keeps_the_lines_round_its_sites_wherever_the_script_goes(tmp_path, options):
    write(tmp_path / "src" / "k.cu", "// secret\n" + "\n" * 30 + kernels.TICKS)
    text = """
        import os, pathlib
        from kerntrace.client.recorders import recorder
        from kerntrace.compiler.origin import Origin
        from kerntrace.compiler.table import describe_module
        from tests.support.compiling import built
        os.chdir("src")
        text = (path := pathlib.Path("k.cu")).read_text()
        recorder.add_module(describe_module(built(text), Origin(text, [path])))
        recorder.flush(is_idle=False)
        import kerntrace
        with kerntrace.range("x"): pass
        """
    cli("run", *options, write(tmp_path / "s.py", text), cwd=tmp_path, env=with_repository())
    (module,) = read_recording(tmp_path / "s.ktrace").modules
    found = [(file.name, line_of(file, module.sites[0].line).strip()) for file in module.files]
    assert found == ([] if options else [("k.cu", 'KT_MARK("tick");')])
    assert b"secret" not in (tmp_path / "s.ktrace").read_bytes()


def test_source_with_no_file_is_kept_but_not_by_a_capture():
    table = describe_module(build := built(kernels.TICKS), Origin(kernels.TICKS))
    (file,) = kept(table)
    assert file.name == "<source>"
    assert "KT_MARK" in line_of(file, build.sites[0].line)
    (capture := ModuleTable()).add(table, None)
    assert capture.modules()[0].files == []


def test_a_built_program_carries_no_source_and_gets_none_that_has_changed(tmp_path):
    path = write(tmp_path / "k.cu", kernels.TICKS)
    cli("nvcc", "--cubin", "k.cu", cwd=tmp_path)
    assert b"period_ns)" not in (tmp_path / "k.cubin").read_bytes()
    (table,) = tables_in(tmp_path / "k.cubin")
    assert "KT_MARK" in line_of(kept(table)[0], table["sites"][0]["line"])

    write(path, f"// edited\n{kernels.TICKS}")
    assert kept(table) == [SourceFile(str(path), [], "it had changed since the kernel was built")]
    path.unlink()
    assert "could not read it" in kept(table)[0].why_none
    del table["files"]  # as an earlier release built it
    assert kept(table) == []


def test_callers_and_loads_are_kept_too_until_the_room_is_used(tmp_path):
    name = str(write(tmp_path / "k.cu", NUMBERED))
    load = CodePlace(name, 295, 16)
    sites = [Site(Kind.WAIT, "load", name, 5, callers=((name, 100), (name, 130)), load=load)]
    keeper, described = SnippetKeeper(2000), {name: describe_file(name)}
    (first,), (second,) = keeper.keep(sites, described), keeper.keep(sites, described)
    assert [(each.first_line, each.lines[0], each.lines[-1]) for each in first.snippets] == [
        (1, "line 1", "line 25"),
        (80, "line 80", "line 150"),
        (275, "line 275", "line 300"),
    ]
    assert not second.snippets
    assert "used up" in second.why_none


def test_machine_code_leaves_the_room_for_source_alone():
    keeper, code = SnippetKeeper(100), [{"first_line": 3, "lines": ["NOP"] * 10}]
    first, second = keeper.keep_code("k", code), keeper.keep_code("k", code)
    assert (first.snippets, second.snippets) == ([Snippet(3, ["NOP"] * 10)], [])
    assert "for machine code were used up" in second.why_none
    (source,) = keeper.keep([Site(Kind.WAIT, "load", "k.cu", 1)], {"k.cu": {"text": "x" * 90}})
    assert source.snippets


def test_awkward_text_keeps_its_line_numbers():
    data = b"\xef\xbb\xbfone\r\ntwo \xff\x0c\xe2\x80\xa8.\r\n" + b"x" * 1000
    lines = ["one", "two \ufffd\x0c\u2028.", "x" * 297 + "..."]
    assert cut_snippets(data, [2, 999]) == [Snippet(1, lines)]


def test_what_is_no_source_file_is_not_read(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "big").write_bytes(bytes(MOST_FILE_BYTES + 1))
    for name in ("pipe", "big", "missing", ".", "nul\0"):
        assert describe_file(f"{tmp_path}/{name}") == {}


@pytest.mark.parametrize("order", [1, -1])
def test_ranks_share_a_module_whether_or_not_each_kept_its_source(tmp_path, monkeypatch, order):
    bare = ModuleInfo(1, [KernelInfo("k", 1, 1, [])], SITES)
    kept = [SourceFile("k.cu", [Snippet(1, ["text"])])]
    full = dataclasses.replace(bare, files=kept, code=kept)
    paths = [tmp_path / "a.ktrace", tmp_path / "b.ktrace"]
    monkeypatch.setattr("kerntrace.recording.writer.host_clock_ns", lambda: HOST_ORIGIN)
    for path, module in zip(paths, (full, bare)[::order], strict=True):
        (rings := Rings(modules=[module])).warp(0).exit(10)
        rings.save(path, command=[path.name])
    assert read_recordings(paths).modules == [full]
