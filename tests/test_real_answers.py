"""The answers that tests/gpu/test_answers.py asks for, from an H200's recordings."""

import pytest

import kerntrace
from kerntrace.analysis.coverage import Coverage
from tests.data import record
from tests.support import planted
from tests.support.answer_checks import check_operators, check_planted, summary, top_kernels
from tests.support.commands import DATA


def recording(name):
    return DATA / "planted" / f"planted_{name}.v3.ktrace"


@pytest.mark.parametrize("name", planted.CAUSES)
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


def test_a_sampled_training_run_has_its_true_counts_and_says_what_it_left_out():
    """It is 22 steps of eight layers, with two norms in each and one after them."""
    found, steps = summary(DATA / "training.v3.ktrace"), 22
    launches = {row["label"]: row["launches"] for row in found["gpu_time"]}
    assert launches["cunn_SoftMaxForward<LogSoftMaxForwardEpilogue>"] == steps
    assert launches["vectorized_elementwise_kernel<silu_backward_kernel>"] == steps * 8
    assert launches["reduce_kernel<MeanOps>"] == steps * 17
    # The gate counted these, and CUPTI the table's.
    timed = {row["name"]: row["launches"] for row in found["gpu_time"]}
    assert len(found["kernels"]) == 64
    for each in found["kernels"]:
        counted = each["recorded_launches"] + each["left_out_launches"]
        assert counted == each["launches"] == timed[each["name"]]
        assert each["is_estimated"] == (each["left_out_launches"] > 0)
        if each["is_estimated"]:
            rests = f"rest on {each['recorded_launches']} of {each['launches']:,} launches"
            assert rests in " ".join(each["notes"])
        assert all(row["share_error"] is None for row in each["waits"])  # from too few picks
    assert found["left_out"] == sum(each["left_out_launches"] for each in found["kernels"])
    assert (found["lost"], found["lost_is_exact"], found["unseen"]) == (0, True, [])
    blocks, sampled, cublas, cudnn = found["notes"]
    assert "--blocks 0-3" in blocks
    assert "as --budget was given. It left out 22,388 launches, and chose 4 to" in sampled
    assert ("6 kernels of cuBLAS" in cublas, "4 kernels of cuDNN" in cudnn) == (True, True)


def test_no_finding_rests_on_four_blocks_of_thousands():
    found = summary(DATA / "training.v3.ktrace")
    kernels = {each["name"]: each for each in found["kernels"]}
    named = {each["kernel"] for each in found["findings"]}
    judged = [kernels[row["name"]] for row in found["gpu_time"] if row["label"] in named]
    assert judged
    assert all(each["warps_launched"] / each["launches"] < 200 * each["warps"] for each in judged)


def test_each_real_pick_is_found_and_stands_for_its_kernels_other_launches():
    survey = kerntrace.load(DATA / "training.v3.ktrace")._survey
    left_out = Coverage(survey).left_out
    picked = [each.stratum.kernel for each in left_out.log.picks]
    for kernel, others in zip(picked, (55, 2154, 747, 746), strict=True):
        found = left_out.representatives(kernel)
        _first, pick = (survey.launches["kernel"] == kernel).nonzero()[0]
        assert (found.launches.tolist(), found.stands_for.tolist()) == ([pick], [others])


def test_real_picks_that_the_drain_thinned_give_a_planted_share_and_a_slowdown():
    """Seven warps in eight wait for the other, for nearly all of their time."""
    found = summary(DATA / "sifted.v3.ktrace")
    (kernel,) = found["kernels"]
    assert (found["lost"], found["unseen"], kernel["launches"]) == (0, [], 2000)
    assert kernel["waits"][0]["share"] == pytest.approx(7 / 8, abs=0.005)
    assert (kernel["slowdown"]["launches"], kernel["warps"]) == (11, kernel["whole_warps"])
    (note,) = kernel["notes"]
    assert "12 of 2,000 launches, 11 of them on 8 to 9 of 132 SMs" in note


def test_every_recording_can_be_made_again():
    present = {str(path.relative_to(DATA)).partition(".")[0] for path in DATA.rglob("*.ktrace")}
    assert present == set(map(record.stem_of, record.NAMES)) - {"attention"}
