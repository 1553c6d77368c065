"""The quick ways of sorting and searching, each against the plain one."""

import numpy as np
import pytest

from kerntrace.common import arrays
from kerntrace.common.arrays import is_among, order_by
from kerntrace.decode.activity import settle
from kerntrace.recording.contents import STORED_ACTIVITY


@pytest.mark.parametrize("seed", range(5))
def test_keys_too_wide_for_one_word_are_sorted_stably(seed):
    rng = np.random.default_rng(seed)
    keys = [rng.integers(0, 4, 500) << bits for bits in rng.permutation([0, 30, 40, 45, 58])]
    assert order_by(*keys).tolist() == np.lexsort(keys[::-1]).tolist()


@pytest.mark.parametrize("runs", [1, 2, 7, 8, 9, 100])
def test_sorted_runs_are_merged_stably(runs):
    key = np.sort(np.random.default_rng(runs).integers(-20, 20, (runs, 50))).ravel()
    assert order_by(key).tolist() == np.argsort(key, kind="stable").tolist()


@pytest.mark.parametrize("some", [[], [3], [9, -1, 3, 3], [-(2**62), 2**62]])
def test_membership(some):
    values = np.array([-(2**62), -2, -1, 0, 3, 4, 9, 10, 3])
    assert is_among(values, np.array(some, int)).tolist() == [each in some for each in values]


@pytest.mark.parametrize(("count", "latest"), [(0, 1), (1, 1), (50, 1), (50, 40), (50, 2**60)])
def test_activity_is_ordered_by_start_with_the_longer_first(count, latest):
    rng, rows = np.random.default_rng(0), np.zeros(count, STORED_ACTIVITY)
    rows["start_ns"], rows["correlation"] = rng.integers(0, latest, count), np.arange(count)
    rows["end_ns"] = rows["start_ns"] + rng.integers(0, 3, count)
    expected = sorted(range(count), key=lambda at: (rows["start_ns"][at], -rows["end_ns"][at]))
    assert settle(rows)["correlation"].tolist() == expected


def test_a_large_pick_is_the_same_in_threads(monkeypatch):
    monkeypatch.setattr(arrays, "_BYTES_FOR_THREADS", 1)
    rows = np.array([(at, -at) for at in range(50)], [("a", "i8"), ("b", "i2")])
    for which in (np.array([49, -1, 0, 7, 7, -50]), rows["a"] % 3 == 0, np.array([4])):
        assert arrays.pick(rows, which).tolist() == rows[which].tolist()
    with pytest.raises(IndexError):
        arrays.pick(rows, np.array([0, 50]))
