"""The quick ways of sorting and searching, each against the plain one."""

import numpy as np
import pytest

from kerntrace.common import arrays
from kerntrace.common.arrays import is_among, merge_spans, order_by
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


@pytest.mark.parametrize("count", [0, 1, 7, 8, 100])
def test_columns_and_numbered_values_are_the_same_in_blocks(monkeypatch, count):
    monkeypatch.setattr(arrays, "BLOCK_ROWS", 7)
    rows = np.array([(at * at % 11, -at) for at in range(count)], [("a", "u8"), ("b", "i2")])
    b, a = arrays.columns(rows, "b", "a")
    assert list(zip(a.tolist(), b.tolist(), strict=True)) == rows.tolist()
    for found, plain in zip(
        arrays.number_values(a), np.unique(a, return_inverse=True), strict=True
    ):
        assert found.tolist() == plain.tolist()


@pytest.mark.parametrize("failing", [0, 1, 50, 99])
def test_a_failure_in_shared_work_reaches_the_caller(monkeypatch, failing):
    monkeypatch.setattr(arrays, "usable_cores", lambda: 16)
    with pytest.raises(ZeroDivisionError):
        arrays.share_out(lambda item: 1 / (item - failing), range(100))


@pytest.mark.parametrize("seed", range(5))
def test_spans_merge_alike_in_order_and_out_of_it(seed):
    rng, group = np.random.default_rng(seed), np.zeros(60, int)
    start = np.sort(rng.integers(0, 200, 60))
    end = start + rng.integers(0, 8, 60)
    merged, *bounds = merge_spans(group, start, end)
    backwards, *same = merge_spans(group, start[::-1], end[::-1])
    assert (merged.tolist(), np.array(bounds).tolist()) == (
        backwards[::-1].tolist(),
        np.array(same).tolist(),
    )


def test_a_large_pick_is_the_same_in_threads(monkeypatch):
    monkeypatch.setattr(arrays, "BLOCK_ROWS", 2)
    rows = np.array([(at, -at) for at in range(50)], [("a", "i8"), ("b", "i2")])
    for which in (np.array([49, -1, 0, 7, 7, -50]), rows["a"] % 3 == 0, np.array([4])):
        assert arrays.pick(rows, which).tolist() == rows[which].tolist()
    with pytest.raises(IndexError):
        arrays.pick(rows, np.array([0, 50]))
