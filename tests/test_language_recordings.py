"""Real recordings of the languages' examples, from an H200."""

import pytest

import kerntrace
from tests.support import language_checks
from tests.support.commands import DATA


@pytest.mark.parametrize("language", ["cute", "gluon", "pallas"])
def test_an_example_has_exactly_its_markers(language):
    getattr(language_checks, f"check_{language}")(kerntrace.load(DATA / f"{language}.v3.ktrace"))
