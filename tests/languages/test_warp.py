"""The recipe for any language with inline assembly, through Warp's real compiler."""

import pytest

pytest.importorskip("warp")

from kerntrace.compiler.sass.markers import FRONT_END_SITE
from kerntrace.protocol import PROBES_ALL_VARIABLE
from tests.languages.checks import arithmetic, source_of, twin_of
from tests.support.commands import python, with_repository

COMPILE = """
import warp as wp
from examples import warp_markers
wp.compile_aot_module(warp_markers, arch=90, module_dir="built", use_ptx=False)
"""


def example_cubin(folder, **variables):
    folder.mkdir()
    variables = with_repository() | {"WARP_CACHE_PATH": str(folder.parent / "cache")} | variables
    python("-c", COMPILE, cwd=folder, env=variables)
    (file,) = folder.glob("built/*.cubin")
    return file.read_bytes()


def test_the_example_has_markers_only_under_auto_and_keeps_its_arithmetic(tmp_path):
    marked = example_cubin(tmp_path / "marked", **{PROBES_ALL_VARIABLE: "1"})
    plain = example_cubin(tmp_path / "plain")
    twin = twin_of(marked)
    assert [(site.kind.value, site.name) for site in twin.sites[1:]] == [
        ("begin", "step"),
        ("end", "step"),
    ]
    assert all(f'marker_ptx("{site.kind.value}"' in source_of(site) for site in twin.sites[1:])
    assert not any(FRONT_END_SITE in blank.name for blank in twin.blanks)
    assert twin_of(plain).sites == []
    assert set(arithmetic(marked)) == set(arithmetic(plain)) == {"fma"}
