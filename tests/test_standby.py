"""An nvdisasm that was started early reads the same, or leaves the work to a fresh one."""

import errno
import fcntl

import pytest

from kerntrace.compiler.sass import listing
from kerntrace.compiler.sass.assembler import encode
from kerntrace.compiler.sass.encoding import to_code
from kerntrace.compiler.sass.standby import Standby

TEXTS = ["MOV R1, R2", "NOP", "EXIT"]
CODE = to_code(map(encode, TEXTS))


@pytest.fixture
def standby(monkeypatch):
    monkeypatch.setattr(listing, "standby", own := Standby())
    own.count = 2
    yield own
    own.close()


def texts_of(code):
    return [each.text for each in listing.read_code([code])[0]]


def test_it_reads_what_it_is_given_later(standby, monkeypatch):
    assert texts_of(CODE) == TEXTS
    if not standby.count:
        pytest.skip("this file system has no leases")
    monkeypatch.setattr(listing.tools, "disassemble_sm90", None)
    assert texts_of(CODE[16:]) == TEXTS[1:]
    (left,) = standby._waiting
    standby.close()
    assert left.process.poll() is not None


def test_one_that_went_on_by_itself_is_not_believed(standby, monkeypatch):
    monkeypatch.setattr(standby, "read", lambda code: Standby.read(standby, code[:16]))
    assert texts_of(CODE) == TEXTS


def test_without_leases_it_stands_down(standby, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EINVAL, "no leases")

    monkeypatch.setattr(fcntl, "fcntl", refuse)
    assert (texts_of(CODE), standby.count) == (TEXTS, 0)
