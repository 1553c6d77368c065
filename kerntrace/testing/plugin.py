"""The pytest plugin. It loads nothing heavy until a test needs it."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING

import pytest

from kerntrace.errors import KerntraceError

if TYPE_CHECKING:
    from kerntrace.api.capturing import Capture

_FAILED = pytest.StashKey[bool]()
_PROPERTY = "kerntrace"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--kerntrace-dir",
        default="kerntrace-failures",
        metavar="FOLDER",
        help="where the traces of failed tests go (default: kerntrace-failures)",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "requires_gpu: skip unless there is a GPU, and CuPy")


def _require_gpu() -> None:
    from kerntrace.device.driver import why_no_cupy_kernels

    if obstacle := why_no_cupy_kernels():
        pytest.skip(f"needs a GPU: {obstacle}")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("requires_gpu"):
        _require_gpu()


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, object, None]:
    outcome = yield
    if outcome.get_result().failed:  # type: ignore[attr-defined]
        item.stash[_FAILED] = True


@pytest.fixture(name="kerntrace")
def capture_fixture(request: pytest.FixtureRequest) -> Iterator[Capture]:
    """A capture of the whole test. Its `trace` has all that has been launched so far."""
    from kerntrace.api.capturing import capture

    _require_gpu()
    captured = capture()
    try:
        with captured:
            yield captured
    finally:
        if request.node.stash.get(_FAILED, False):
            request.node.user_properties.append((_PROPERTY, _save(captured, request)))


def _save(captured: Capture, request: pytest.FixtureRequest) -> str:
    node_id = request.node.nodeid
    folder = request.config.invocation_params.dir / request.config.getoption("--kerntrace-dir")
    readable = re.sub(r"[^A-Za-z0-9_-]+", "_", request.node.name).strip("_")[:100]
    path = folder / f"{readable}-{hashlib.sha256(ascii(node_id).encode()).hexdigest()[:6]}.pftrace"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        captured.trace.save(path)
    except (KerntraceError, OSError) as error:
        return f"no trace could be saved: {error}"
    return str(path)


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    lines = [
        f"{report.nodeid}: {value}"
        for reports in terminalreporter.stats.values()
        for report in reports
        for name, value in getattr(report, "user_properties", ())
        if name == _PROPERTY and report.when == "teardown"
    ]
    if lines:
        terminalreporter.section("traces of failed tests, for ui.perfetto.dev")
        terminalreporter.line("\n".join(lines))
