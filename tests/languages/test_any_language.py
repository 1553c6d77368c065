"""What needs none of the languages' libraries."""

import pytest

import kerntrace
from kerntrace.common.files import PACKAGE_DIR
from kerntrace.compiler.sass.markers import HAS_MARKERS
from kerntrace.protocol import PROBES_ALL_VARIABLE
from tests.languages.checks import source_of, twin_of
from tests.support.commands import cli, write
from tests.support.cubins import by_nvrtc
from tests.support.kernels import AWKWARD_NAME


def test_a_marker_in_inline_assembly_has_its_name_and_line(monkeypatch):
    monkeypatch.setenv(PROBES_ALL_VARIABLE, "1")
    marker = kerntrace.marker_ptx("mark", AWKWARD_NAME)
    body = f'asm volatile("{marker}"); out[threadIdx.x] *= *out;' * 2
    (site,) = twin_of(by_nvrtc(f'extern "C" __global__ void k(int* out) {{ {body} }}')).sites[1:]
    assert (site.kind.value, site.name) == ("mark", AWKWARD_NAME)
    assert source_of(site).startswith("marker = kerntrace.marker_ptx")


def test_front_ends_announce_markers_by_the_name_that_the_boundary_looks_for():
    text = (PACKAGE_DIR / "client" / "boundary" / "making.c").read_text()
    assert f'#define HAS_MARKERS "{HAS_MARKERS}"' in text


def test_a_marker_is_empty_untraced_but_still_checked():
    assert kerntrace.marker_ptx("begin", "load") == ""
    with pytest.raises(kerntrace.KerntraceError, match="'begin', 'end' or 'mark'"):
        kerntrace.marker_ptx("range", "load")
    with pytest.raises(kerntrace.KerntraceError, match="1 to 255 bytes"):
        kerntrace.marker_ptx("mark", "")


def test_a_run_without_auto_names_the_option(tmp_path):
    write(
        tmp_path / "s.py", "import kerntrace; print([kerntrace.marker_ptx('end', n) for n in 'ab'])"
    )
    done = cli("run", "s.py", cwd=tmp_path)
    assert done.stdout == "['', '']\n"
    assert done.stderr.count("they need `kerntrace run --auto=warps`") == 1


@pytest.mark.parametrize(
    ("module", "library"), [("cutlass.cute", "CuTe DSL"), ("jax.experimental.mosaic.gpu", "JAX")]
)
def test_an_unknown_version_is_named_and_the_script_runs(tmp_path, module, library):
    parts = module.split(".")
    for depth in range(len(parts)):
        write(tmp_path.joinpath("libraries", *parts[: depth + 1], "__init__.py"), "")
    script = f"""
        import sys
        sys.path.insert(0, "libraries")
        def loaded(): return [n for n in ("cute", "pallas") if f"kerntrace.frontends.{{n}}" in sys.modules]
        print(len(loaded())); import {module}; print(len(loaded()))
    """  # noqa: E501
    done = cli("run", write(tmp_path / "s.py", script), cwd=tmp_path)
    assert done.stdout == "0\n1\n"
    assert done.stderr.count(f"does not understand this version of {library}") == 1
