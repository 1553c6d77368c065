"""A library's code is told from the user's wherever either is installed."""

import sys
from types import ModuleType

import pytest

from kerntrace.compiler.lines import LineChooser
from kerntrace.compiler.origin import user_files


@pytest.mark.parametrize("home", ["/venv/site-packages", "/unpacked"])
@pytest.mark.parametrize("user", ["/src/tilelang/examples/k.py", "/venv/site-packages/ops/k.py"])
@pytest.mark.parametrize(
    "library",
    [
        "tilelang/3rdparty/../src/tl_templates/cuda/intrin.h",
        "tilelang/3rdparty/cutlass/include/cute/arch/mma_sm90_gmma.hpp",
        "nvidia_cutlass_dsl/python_packages/cutlass/cute/arch/mbar.py",
        "jax/experimental/mosaic/gpu/utils.py",
        "triton/language/standard.py",
        "warp/native/tile.h",
    ],
)
def test_a_languages_own_code_gives_way_to_the_line_that_called_it(home, user, library):
    callers = ((user, 7),)
    assert LineChooser([callers]).depth([(f"{home}/{library}", 90), *callers], callers) == 1


def test_installed_modules_do_not_crowd_out_the_users(tmp_path, monkeypatch):
    (tmp_path / "site" / "library-1.0.dist-info").mkdir(parents=True)
    monkeypatch.syspath_prepend(tmp_path / "site")
    paths = [*(tmp_path / "site" / f"m{at}.py" for at in range(600)), tmp_path / "mine.py"]
    for path in paths:
        monkeypatch.setitem(sys.modules, path.stem, module := ModuleType(path.stem))
        module.__file__ = str(path)
    assert paths[-1] in user_files()
