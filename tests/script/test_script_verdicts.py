"""Forms of one training script. In zoo.py a word with `!` is for the candidate only."""

from pathlib import Path

import pytest

from parity.core.mesh import Mesh

pytestmark = pytest.mark.needs("torch")
ALL = ("data", "placement", "forward", "loss", "gradient", "update", "state")


def where(result):
    assert result.status == "fail", result
    first = result.first_divergence
    return first.check, first.tensor, first.step


@pytest.mark.parametrize(
    "form",
    [
        "ddp! accumulate! clip",
        "by-hand! renamed! ddp! 2x2 zero-biases repeats",
        "fsdp1! tied other-seed!",
        "fsdp2! dtensor! 2x2 evaluates",
        "pipeline!",
        "flat-zero! all-reduce!",
        "ddp! two-optimizers accumulate",
    ],
)
def test_a_right_script_passes_with_every_layer_compared(zoo, form):
    result = zoo(form)
    assert result.status == "pass", result
    assert {check: result.checks.get(check) for check in ALL} == dict.fromkeys(ALL, "pass")
    assert all(judged == total for judged, total in result.compared.values())
    assert "Dropout is off" in result.notes[0]
    steps = {1, 2, 3} if "evaluates" in form else {1, 2}  # a second evaluation shows stale weights
    assert {row.step for row in result.tensors if row.check == "gradient"} == steps


@pytest.mark.parametrize(
    ("form", "first", "said"),
    [
        ("ddp! same-rows!", ("data", "the rows that enter the model", 1), "get the same rows"),
        ("by-hand! 1x2 same-shard!", ("placement", "1.qkv.weight", 0), "only 50%"),
        ("by-hand! 1x2 fused-as-one!", ("forward", "1.out", 1), ""),
        ("by-hand! 1x2 no-backward-sum!", ("gradient", "2.norm2.bias", 1), "sum over the ranks"),
        ("no-sync-at-all", ("gradient", "4.bias", 1), "a mean over the ranks is missing"),
        ("pipeline! unscaled!", ("gradient", "4.bias", 1), "constant factor, 4"),
        ("all-reduce! sum! clip", ("gradient", "4.bias", 1), "the world size"),
        ("all-reduce! sum! own-clip", ("gradient", "the norm before clipping", 1), "2 times"),
        ("ddp! schedule schedule-per-rank!", ("update", "0.weight", 2), "its lr is 0.0081"),
        ("flat-zero! all-reduce! stale!", ("replicas", "0.weight", 1), "rank 1 differs"),
        ("ddp! forgets-one!", ("update", "4.bias", 1), "no optimizer has it"),
        ("own-seed! all-reduce!", ("replicas", "0.weight", 0), "rank 1 differs"),
    ],
)
def test_a_fault_is_found_where_it_first_shows(zoo, form, first, said):
    result = zoo(form)
    assert where(result) == first
    assert said in " ".join([result.message, *result.diagnosis])


@pytest.mark.parametrize("form", ["sync-in-step!", "sync-in-step! in-own-memory! sgd"])
def test_a_reduction_may_be_put_off_until_the_optimizer(zoo, form):
    result = zoo(form)
    assert result.status == "pass", result


def test_a_script_may_end_with_its_last_step(zoo):
    result = zoo("ddp! short", steps=1)
    assert (result.status, result.checks["update"]) == ("pass", "pass"), result


def test_one_step_of_a_pipeline_is_judged(zoo):
    result = zoo("pipeline!", steps=1, timeout=90)
    assert (result.status, result.checks.get("update")) == ("pass", "pass"), result
    assert {row.step for row in result.tensors if row.check == "gradient"} == {1}
    assert where(zoo("pipeline! unscaled!", steps=1, timeout=90)) == ("gradient", "4.bias", 1)


def test_a_rate_that_rounding_hides_is_judged_in_float64(zoo):
    result = zoo("ddp! sgd small-rate")
    assert result.status == "pass", result
    assert (result.waivers, result.sensitivity["update"] < 1e-3) == ([], True)


def test_loss_scaling_must_skip_on_all_ranks(zoo):
    alike = zoo("ddp! scaler overflow")
    assert alike.status == "pass", alike
    assert min(row.step for row in alike.tensors if row.check == "gradient") == 2
    apart = zoo("by-hand! 1x2 scaler overflow overflow-on-one!")
    assert where(apart) == ("update", "the optimizer's step", 1)


def test_shards_with_other_values_may_need_a_layout(zoo):
    """Blocks in the order of the ranks are guessed. A fused kernel is not cut so."""
    form = "by-hand! blocks! ddp! 2x2 other-seed!"
    assert zoo(form).status == "pass"
    unplaced = zoo("by-hand! 1x2 other-seed!")
    assert unplaced.status == "error"
    assert "1.qkv.weight" in unplaced.message
    assert "--layout" in unplaced.message
    layout = {"up.weight": ["model", None], "up.bias": ["model"], "down.weight": [None, "model"]}
    placed = zoo(form, layout=layout, mesh=Mesh.named("data=2,model=2"))
    assert placed.status == "pass", placed


def test_a_gradient_that_jumps_at_a_tie_is_no_fault(zoo):
    result = zoo("by-hand! 1x2 relu on-the-edge")
    assert result.status == "pass", result
    assert any("tie of ReLU" in note for note in result.notes)


@pytest.mark.parametrize(
    ("form", "status", "said"),
    [
        ("ddp! crash!", "crash", "after 1 of 2 steps: RuntimeError: out of cheese"),
        ("ddp! never!", "error", "The candidate ended with no optimizer step"),
        ("ddp! short", "error", "The reference ended after 1 of 2 steps"),
    ],
)
def test_what_cannot_be_judged_says_why(zoo, form, status, said):
    result = zoo(form)
    assert (result.status, result.checks) == (status, {})
    assert said in result.message


def test_noise_inside_the_model_is_fed_to_the_rows_that_it_was_for(zoo):
    assert zoo("ddp! noise").status == "pass"


@pytest.mark.parametrize(
    ("form", "said"),
    [
        ("ddp! clock-data", "does not repeat itself: two runs differ in the data"),
        ("ddp! noise", "draws random numbers"),
    ],
)
def test_chance_prevents_a_verdict_unless_it_is_fed(zoo, form, said):
    result = zoo(form, same_data=True)
    assert (result.status, result.checks) == ("error", {})
    assert said in result.message


def test_stages_may_draw_their_layers_from_one_seed(zoo):
    result = zoo("pipeline! other-seed! stages-alike!")
    assert result.status == "pass", result.message
    assert "Layers in different stages start with the same values" in " ".join(result.notes)


def test_no_run_meets_the_checkpoint_of_another(zoo):
    result = zoo("ddp! resumes")
    assert result.status == "pass", result
    assert not Path("run").exists()
