"""The answers that tests/gpu/test_answers.py asks for, from an H200's recordings."""

import pytest

from tests.support import planted
from tests.support.answer_checks import check_operators, check_planted, summary, top_kernels
from tests.support.commands import DATA

NOT_RECORDED = {"chain", "crowded_out"}


def recording(name):
    return DATA / "planted" / f"planted_{name}.v3.ktrace"


@pytest.mark.parametrize("name", [each for each in planted.CAUSES if each not in NOT_RECORDED])
def test_a_planted_cause_comes_first_and_its_fix_keeps_to_the_bound(name):
    check_planted(name, recording(name), recording(f"{name}_fixed"))


def test_blame_names_the_planted_warp():
    (blame,) = summary(recording("slow_warp"))["kernels"][0]["blame"]
    assert (blame["warp"], blame["place"], blame["barriers"]) == (0, "planted.cu:17", 132 * 50)
    assert blame["share"] >= 0.99


def test_a_llamas_kernels_have_their_operators_and_lines():
    found = summary(DATA / "operators.v3.ktrace", "--by", "range")
    check_operators(found)
    assert all(row["launcher"] for row in found["gpu_time"] if row["kind"] != "idle")
    lines = {row["launcher"]["operator"]: row["launcher"]["line"] for row in top_kernels(found)}
    # A backward kernel has the line of its forward operator.
    assert lines["aten::_log_softmax_backward_data"] == "loss_utils.py:40"
    assert lines["aten::cross_entropy_loss"] == "loss_utils.py:40"
    assert lines["aten::_foreach_addcdiv_"] == "llama.py:22"


@pytest.mark.parametrize("name", ["operators", "variety"])
def test_the_gaps_of_set_up_are_no_finding(name):
    assert summary(DATA / f"{name}.v3.ktrace")["findings"] == []
