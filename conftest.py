import ctypes
import fcntl
import gc
import os

import pytest

pytest.register_assert_rewrite("tests.support")
pytest_plugins = ["pytester"]
gc.set_threshold(50_000)  # the plain decoder makes millions of tuples


def pytest_configure():
    if sanitized := os.environ.get("KERNTRACE_TESTED_LIBRARY"):
        from kerntrace.common import native

        native.library = lambda: ctypes.CDLL(sanitized)


@pytest.fixture(autouse=True, scope="session")
def _private_caches(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KERNTRACE_CACHE_DIR", str(tmp_path_factory.mktemp("kerntrace-cache")))
        patch.setenv("CUPY_CACHE_DIR", str(tmp_path_factory.mktemp("cupy-cache")))
        patch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.mktemp("triton-cache")))
        yield


@pytest.fixture
def remembered_tools(monkeypatch, tmp_path_factory):
    from tests.support.remembering import remember_tools

    own = tmp_path_factory.getbasetemp()
    folder = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "tool-answers"
    folder.mkdir(exist_ok=True)
    remember_tools(monkeypatch, folder)


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture(autouse=True)
def _turn_on_the_card(request):
    """Under `pytest -n`, GPU tests share the card. One that is marked `alone` gets all of it."""
    if not request.node.get_closest_marker("requires_gpu"):
        yield
        return
    with open(__file__) as card:
        fcntl.flock(card, fcntl.LOCK_EX if is_alone(request.node) else fcntl.LOCK_SH)
        yield


def is_alone(item):
    """The examples are for users to copy, so they do without the marker. Both measure time."""
    return bool(item.get_closest_marker("alone")) or item.path.parent.name == "examples"


def pytest_collection_modifyitems(items):
    items.sort(key=is_alone)
