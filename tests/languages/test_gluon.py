"""Proton's scopes in Triton and Gluon, and kerntrace's markers in Gluon, by the real compilers."""

import pytest

pytest.importorskip("triton")

import triton.profiler.language as pl

from examples import gluon_scopes
from kerntrace.compiler.ptx.build import build_ptx
from kerntrace.frontends import proton
from kerntrace.frontends.triton import compile_with_markers
from kerntrace.recording.sites import Kind
from tests.languages import gluon_kernels as kernels
from tests.languages.checks import kinds_and_names, ranges_named, source_of
from tests.support.commands import python, with_repository
from tests.support.libraries import triton_source

pytestmark = pytest.mark.front_ends


def marked(kernel):
    return compile_with_markers(kernel, pytest.fail)


def built(function):
    kernel = kernels.compiled(function)
    assert "// kerntrace" not in kernel.asm["ptx"]
    assert marked(kernel).metadata.num_warps == kernel.metadata.num_warps
    build = build_ptx(triton_source(kernel))
    assert build.rounding_changes == []
    return build


@pytest.mark.parametrize(
    ("function", "scopes"), [(gluon_scopes.decay, ["step"]), (kernels.scoped, ["step", "helper"])]
)
def test_scopes_are_ranges_at_their_own_lines(function, scopes):
    sites = built(function).sites
    assert kinds_and_names(sites) == ranges_named("loop", *scopes)
    # Triton 3.6 puts the end of a `with` block at its last statement.
    assert {
        source_of(site) for site in sites if site.kind is Kind.BEGIN or site.name == "loop"
    } == {
        'pl.enter_scope("loop")',
        'pl.exit_scope("loop")',
        *(f'with pl.scope("{name}"):' for name in scopes),
    }


def test_markers_and_scopes_mix_in_a_warp_specialised_gluon_kernel():
    sites = built(kernels.specialised).sites
    assert kinds_and_names(sites) == [*ranges_named("all", "step", "store"), ("mark", "stored")]
    payloads = {site.name: site.payload for site in sites if site.payload}
    assert payloads == {"step": "s32", "stored": "s64"}
    assert all(f'"{site.name}"' in source_of(site) for site in sites if site.kind is not Kind.END)


def test_scopes_are_taken_in_a_program_that_never_imports_the_markers(tmp_path):
    code = """import sys, triton
from triton.backends.compiler import GPUTarget
from triton.experimental.gluon._runtime import GluonASTSource
from examples.gluon_scopes import decay
from kerntrace.frontends.triton import compile_with_markers
source = GluonASTSource(decay, {"x": "*fp32", "out": "*fp32", "steps": "i32"})
marked = compile_with_markers(triton.compile(source, GPUTarget("cuda", 90, 32)), print)
print("kerntrace.triton" in sys.modules, "// kerntrace begin" in marked.asm["ptx"])"""
    assert python("-c", code, cwd=tmp_path, env=with_repository()).stdout == "False True\n"


def test_a_name_that_kerntrace_rejects_fails_only_the_traced_build():
    marked(kernels.compiled(kernels.scoped))
    kernel = kernels.compiled(kernels.badly_named)
    with pytest.raises(Exception, match="1 to 255 bytes"):
        marked(kernel)


def test_scopes_are_left_to_a_proton_that_is_instrumenting(monkeypatch):
    kernel = kernels.compiled(gluon_scopes.decay)
    assert marked(kernel)
    reached = []
    monkeypatch.setattr(pl.flags, "instrumentation_on", True)
    monkeypatch.setattr(
        pl.triton_proton, "create_proton_record", lambda _, *scope: reached.append(scope)
    )
    assert "Proton is recording them itself" in proton.obstacle()
    assert marked(kernel) is None
    assert set(reached) == {(start, name) for start in (True, False) for name in ("loop", "step")}


def test_an_unknown_proton_is_named_and_left_alone(monkeypatch):
    monkeypatch.setattr(pl, "record", lambda *_, **__: None)
    assert "does not understand this version of Proton" in proton.obstacle()
    assert marked(kernels.compiled(gluon_scopes.decay)) is None


@pytest.mark.skipif(not hasattr(pl, "allocate_event"), reason="this Proton has no events")
@pytest.mark.parametrize("has_scope", [False, True])
def test_asynchronous_events_are_warned_of_with_a_warm_cache_too(has_scope):
    kernel = kernels.compiled(kernels.event_in_a_scope if has_scope else kernels.event)
    for _ in ("cold", "warm"):
        warnings = []
        twin = compile_with_markers(kernel, warnings.append)
        assert warnings == [
            f"{kernel.name}: Proton's asynchronous events are not traced, unlike its scopes"
        ]
        assert twin.asm["ptx"].count("// kerntrace ") == 2 if has_scope else twin is None
