import pytest

from kerntrace.protocol import MARKERS_VARIABLE

pytest.register_assert_rewrite("tests.languages.checks")


@pytest.fixture
def traced(listener, monkeypatch):
    """Kernels are compiled as under `kerntrace run`. Gives the list of warnings."""
    monkeypatch.setenv(MARKERS_VARIABLE, "1")
    monkeypatch.setattr(listener, "is_recording", True)
    monkeypatch.setattr(listener, "warnings", [])
    return listener.warnings
