"""`TorchModule` with micro-batches, schedules, flat parameters and a step of the user's own."""

from pathlib import Path

import pytest
from modules_support import EVERY_CHECK, EXAMPLES, first, judging, names, passed

from parity.core.mesh import Mesh

pytestmark = pytest.mark.needs("torch")
DATA = {"mesh": Mesh.named("data=2")}


@pytest.fixture(scope="module")
def judge():
    with judging(Path(__file__).with_name("step_cases.py")) as run:
        yield run


@pytest.mark.parametrize(
    ("file", "case", "mesh", "check", "place"),
    [
        ("data_parallel", "no_sync", "data=2", "gradient", "2.bias"),
        ("data_parallel", "fsdp1", "data=2", "update", "0.weight"),
        ("data_parallel", "zero1", "data=2", "update", "2.weight"),
        ("pipeline", "pipeline", "stage=2", "gradient", "3.down.bias"),
        pytest.param(
            *("pipeline", "three_axes", "stage=2,data=2,model=2", "gradient", "3.down.bias"),
            marks=pytest.mark.slow,
        ),
        ("experts", "experts", "expert=2", "gradient", "experts.3.bias"),
        ("sequence", "sequence_parallel", "model=2", "gradient", "1.weight"),
        ("sequence", "context_parallel", "context=2", "forward", "attend"),
    ],
)
def test_each_example_passes_and_its_twin_is_located(judge, file, case, mesh, check, place):
    where = (case, EXAMPLES / f"torch_{file}.py", {"mesh": Mesh.named(mesh)})
    right = passed(judge(*where))
    assert all(right.checks[each] == "pass" for each in ("forward", "gradient", "checkpoint"))
    assert first(judge(*where, wrong=True)) == (check, place)


@pytest.mark.needs("transformers")
def test_accumulation_finds_the_bug_in_qwen3s_own_plan(judge):
    where = ("qwen3", EXAMPLES / "torch_transformers.py")
    assert passed(judge(*where)).split_fraction > 0.8
    check, tensor = first(judge(*where, {"accumulate": 2}))
    assert (check, tensor) == ("gradient", "model.layers.1.self_attn.k_norm.weight")


def test_micro_batches_get_every_check(judge):
    result = passed(judge("plain", axes=DATA | {"accumulate": 2, "optimizer": "adam"}))
    assert result.checks == dict.fromkeys(EVERY_CHECK, "pass")
    assert names(result, "forward") == {"norm", "up", "down", "output"}
    assert "input:x" in names(result, "gradient")
    assert (result.accumulate, result.notes) == (2, [])


def test_micro_batches_that_cannot_be_right_say_why(judge):
    uneven = judge("plain", axes=DATA, samples=6, accumulate=2)
    assert (uneven.status, "3 samples don't make 2 equal" in uneven.message) == ("error", True)
    summed = judge("plain", accumulate=2, reduction="sum", split=False)
    assert first(summed) == ("loss", "loss")
    assert any("Even on one device" in each for each in summed.notes)


def test_whole_weights_on_the_whole_batch_need_a_word_and_get_a_note(judge):
    assert "split=False" in judge("plain").message
    assert "syncing of gradients was not tested" in passed(judge("plain", split=False)).notes[0]
    assert passed(judge("state_by_hand")).checks["state"] == "pass"


@pytest.mark.parametrize(("flat", "nested"), [(True, True), (True, False), (False, True)])
def test_flat_parameters_are_judged_weight_by_weight(judge, flat, nested):
    result = passed(judge("fsdp1", axes=DATA | {"optimizer": "adam"}, flat=flat, nested=nested))
    assert "up.weight:exp_avg" in names(result, "state") & names(result, "checkpoint")
    assert "poisoned shards" in names(result, "placement")


def test_a_policy_of_fsdps_makes_it_a_16_bit_run(judge):
    for result in (judge("policy", axes=DATA), judge("fsdp1", axes=DATA, narrow=True)):
        assert any("judged as a 16-bit run" in each for each in passed(result).notes)
        assert result.sensitivity["gradient"] > 1e-3
    assert first(judge("policy", axes=DATA, factor=1.25)) == ("forward", "up")


@pytest.mark.parametrize("dtype", ["float32", "mixed_bfloat16"])
def test_an_own_step_may_clip_and_recompute(judge, dtype):
    result = passed(judge("own_step", axes=DATA | {"dtype": dtype}, recomputes=True))
    assert names(result, "forward") == {"norm", "up", "down", "output"}


def test_micro_batches_in_another_order_and_no_loss_are_no_fault(judge):
    result = passed(judge("own_step", axes=DATA, strided=True, reports=False))
    assert result.checks["loss"] == "not-run"
    assert any("orders its micro-batches" in each for each in result.notes)


def test_faults_of_an_own_step_are_its_own(judge):
    assert first(judge("own_step", axes=DATA, limit=0.06))[0] == "gradient"
    stale = judge("own_step", axes=DATA, zeroes=False)
    assert (first(stale)[0], stale.first_divergence.step) == ("gradient", 2)
    for steps, words in [(0, "did not call step()"), (2, "called it again")]:
        result = judge("own_step", axes=DATA, steps=steps)
        assert (result.status, words in result.message) == ("error", True)


def test_a_schedule_is_followed_for_as_many_steps_as_it_has(judge):
    result = passed(judge("schedule", axes={"steps": 4}))
    assert {"scheduler:last_epoch", "scheduler:rate of norm.weight"} <= names(result, "state")
    assert result.checks["checkpoint"] == "pass"
    assert first(judge("schedule", late=True)) == ("state", "scheduler:last_epoch")
    passed(judge("schedule", axes={"steps": 4}, inside=True))


def test_the_backward_pass_runs_once_whatever_the_loss_has_done(judge):
    assert "up.weight" in names(passed(judge("gradient_left_by_the_loss")), "gradient")
    assert first(judge("gradient_left_by_the_loss", factor=2)) == ("gradient", "up.weight")
    passed(judge("backward_in_the_loss", axes=DATA | {"accumulate": 2}))


def test_a_job_that_trains_nothing_is_no_pass(judge):
    result = judge("detached")
    assert {result.status, result.checks["gradient"], result.checks["update"]} == {"inconclusive"}


def test_two_parameters_cannot_take_one_name(judge):
    assert "two parameters of one rank the name up.weight" in judge("renamed_alike").message


def test_a_key_bias_behind_a_cast_to_bfloat16_has_a_true_zero_for_a_gradient(judge):
    result = passed(judge("narrow_attention", axes=DATA))
    zeros = {t.name for t in result.tensors if (t.check, t.note) == ("gradient", "truly zero")}
    assert zeros == {"k.bias"}
