import pytest

pytest.register_assert_rewrite("tests.support")
pytest_plugins = ["pytester"]


@pytest.fixture(autouse=True, scope="session")
def _private_caches(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KERNTRACE_CACHE_DIR", str(tmp_path_factory.mktemp("kerntrace-cache")))
        patch.setenv("CUPY_CACHE_DIR", str(tmp_path_factory.mktemp("cupy-cache")))
        patch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.mktemp("triton-cache")))
        yield


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
