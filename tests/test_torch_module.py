"""`TorchModule` subjects, end to end on real ranks. One worker serves the whole file."""

from pathlib import Path
from types import SimpleNamespace

import pytest
from modules_support import EVERY_CHECK, EXAMPLES, first, judging, names, passed

from parity.core.errors import CaseError
from parity.subjects.torch.hooks import call, read_hooks

CASES = Path(__file__).with_name("torch_module_cases.py")

on_ranks = pytest.mark.needs("torch")


@pytest.fixture(scope="module")
def judge():
    with judging(CASES) as run:
        yield run


@on_ranks
def test_parallelize_module_gets_every_check(judge):
    result = passed(judge("tensor_parallel", EXAMPLES / "torch_module.py", {"optimizer": "adam"}))
    assert result.engine == "torch-module"
    assert result.checks == dict.fromkeys(EVERY_CHECK, "pass")
    assert names(result, "forward") == {"norm", "up", "down", "output"}
    assert "input:x" in names(result, "gradient")
    assert result.collectives == {"all-reduce": 2}
    assert result.split_fraction == (2 * 16 * 48 + 48) / (2 * 16 * 48 + 48 + 3 * 16)


@on_ranks
def test_fsdp_parameters_are_gathered(judge):
    result = passed(judge("fsdp", EXAMPLES / "torch_module.py"))
    assert result.checks == dict.fromkeys(EVERY_CHECK, "pass")
    assert any("syncing of gradients was not tested" in note for note in result.notes)
    assert {weight.state for weight in result.plan} == {"gathered"}
    assert result.optimizer == "adamw"


@on_ranks
@pytest.mark.parametrize(
    ("dtype", "optimizer"),
    [("float32", "adam"), ("mixed_bfloat16", "sgd"), ("mixed_float16", "rmsprop")],
)
def test_nested_outputs_buffers_and_dropout(judge, dtype, optimizer):
    result = passed(judge("mixed", axes={"dtype": dtype, "optimizer": optimizer}))
    outputs = {"output:main", "output:extras:mean", "output:extras:pair:0", "self.output"}
    assert names(result, "forward") >= outputs
    assert "norm.running_var" in names(result, "state")
    assert "input:mask" not in names(result, "gradient")
    assert any("off on both sides" in note for note in result.notes)


@on_ranks
def test_dropout_that_is_said_to_be_reproduced_is_judged(judge):
    assert first(judge("mixed", reproduces_draws=True)) == ("forward", "self.output")


@on_ranks
def test_an_optimizer_object_keeps_its_groups(judge):
    result = passed(judge("own_optimizer"))
    slots = {name for name in names(result, "state") if ":" in name}
    assert {name.partition(".")[0] for name in slots} == {"up", "output"}


@on_ranks
def test_a_plan_key_that_matches_nothing_fails(judge):
    result = judge("mixed", plan_key="upp")
    assert first(result)[0] == "placement"
    assert "'upp'" in result.message


@on_ranks
def test_partial_sums_are_left_out_and_wrappers_seen_through(judge):
    result = passed(judge("by_hand", wrap=True))
    assert names(result, "forward") == {"0", "1", "2", "output"}
    assert any("1.down" in note and "partial sums" in note for note in result.notes)
    assert any("1.up" in note and "local shard" in note for note in result.notes)
    assert "checkpoint" not in result.checks


@on_ranks
@pytest.mark.parametrize(("second", "layer"), [("unsummed", "1.down"), ("twice", "1")])
def test_a_fault_among_partial_sums_is_located(judge, second, layer):
    assert first(judge("by_hand", second=second)) == ("forward", layer)


@on_ranks
def test_code_for_one_world_size_is_reloaded_at_that_size(judge):
    result = passed(judge("written_for_two_ranks"))
    assert result.checks["checkpoint"] == "pass"
    assert any("reloaded on 2 ranks" in note for note in result.notes)
    (waiver,) = result.waivers
    assert (waiver.name, waiver.tensors) == ("wrong on another mesh", ["the mesh 1"])


@on_ranks
def test_save_may_return_the_checkpoint(judge):
    assert passed(judge("saved_by_rank")).checks["checkpoint"] == "pass"


@on_ranks
def test_parallelize_module_breaks_a_tie(judge):
    result = judge("tied")
    assert first(result) == ("gradient", "0.weight")
    assert any("1.weight is tied to 0.weight" in note for note in result.notes)


@on_ranks
def test_an_output_left_in_shards_fails_on_its_shape(judge):
    result = judge("output_left_in_shards")
    assert first(result) == ("forward", "output")
    assert "(3, 4)" in result.message


@on_ranks
def test_the_hand_written_example(judge):
    file = EXAMPLES / "torch_module_by_hand.py"
    passed(judge("by_hand", file))
    assert first(judge("by_hand", file, sum_backward=False)) == ("gradient", "input:x")


@on_ranks
@pytest.mark.parametrize(
    ("bug", "control", "check"),
    [
        ("weighted_log_softmax", "cross_entropy", "gradient"),
        ("conv2d_of_dtensors", "conv2d_of_local_shards", "forward"),
    ],
)
def test_the_live_bugs_are_found(judge, bug, control, check):
    file = EXAMPLES / "torch_module_live_bugs.py"
    assert first(judge(bug, file))[0] == check
    passed(judge(control, file))


@on_ranks
@pytest.mark.parametrize(
    ("function", "words"),
    [
        ("no_gather", ["0.up.weight", "gather(name, shards)"]),
        ("wrong_gather", ["0.down.weight", "shape (16, 6)"]),
        ("renamed", ["has no 0.up.weight", "has no first.up.weight"]),
    ],
)
def test_a_parameter_that_cannot_be_matched_is_named(judge, function, words):
    result = judge(function)
    assert result.status == "error"
    assert all(each in result.message for each in words), result.message


@pytest.mark.parametrize("form", [dict, SimpleNamespace])
def test_an_unknown_hook_is_refused_with_the_nearest(form):
    with pytest.raises(CaseError, match="did you mean 'finish_gradients'"):
        read_hooks(form(finish_gradient=print))


def test_bad_hooks_are_refused():
    with pytest.raises(CaseError, match="go together"):
        read_hooks({"save": print})
    with pytest.raises(CaseError, match="must be a function"):
        read_hooks({"step": 3})
    with pytest.raises(CaseError, match="takes a dict or an object"):
        read_hooks(3)


def test_arguments_are_given_by_name_and_else_in_order():
    offers = {"module": "M", "optimizer": "O", "folder": "F"}
    assert call(lambda a: a, **offers) == "M"
    assert call(lambda a, b, c: a + b + c, **offers) == "MOF"
    assert call(lambda path, m: path + m, **offers) == "FM"
    assert call(lambda m, *, opt, rate="!": m + opt + rate, **offers) == "MO!"
    with pytest.raises(CaseError, match="can be given only module, optimizer, folder"):
        call(lambda a, b, c, d: None, **offers)
