"""`TorchModule` on meshes with named axes, and on a split batch."""

from pathlib import Path

import pytest
from modules_support import EVERY_CHECK, EXAMPLES, first, judging, names, passed

from parity.core.mesh import Mesh

pytestmark = pytest.mark.needs("torch")
GRID = "data=2,model=2"


def on(mesh, **axes):
    return {"mesh": Mesh.named(mesh), **axes}


@pytest.fixture(scope="module")
def judge():
    with judging(Path(__file__).with_name("mesh_cases.py")) as run:
        yield run


def test_ranks_have_torchruns_variables_and_neither_side_imports_keras(judge):
    result = passed(judge("plain_surroundings", axes=on("model=1,data=2")))
    assert (result.mesh, result.world_size) == ({"model": 1, "data": 2}, 2)


@pytest.mark.parametrize(
    ("case", "mesh", "reloaded"),
    [
        ("ddp", "data=2", "data=1"),
        ("fsdp", "data=4", "data=2"),
        ("hsdp", "replicate=2,shard=2", "replicate=2,shard=1"),
        ("fsdp_over_tensor_parallel", GRID, "data=2,model=1"),
    ],
)
def test_data_parallelism_passes_every_check_on_a_split_batch(judge, case, mesh, reloaded):
    result = passed(judge(case, EXAMPLES / "torch_module_meshes.py", on(mesh)))
    assert result.checks == dict.fromkeys(EVERY_CHECK, "pass")
    assert names(result, "forward") == {
        "tokens",
        "positions",
        "norm",
        "up",
        "down",
        "head",
        "output",
    }
    assert f"after a load on the mesh {reloaded}: local shapes" in names(result, "placement")
    assert not result.notes


@pytest.mark.parametrize("dtype", ["float32", "mixed_bfloat16"])
def test_uneven_blocks_and_shards_pass(judge, dtype):
    axes = on(GRID, dtype=dtype, optimizer="adam")
    result = passed(
        judge("fsdp_over_tp", axes=axes, samples=7, hidden=30, resume_mesh={"data": 3, "model": 1})
    )
    assert "input:input" in names(result, "gradient")
    assert result.checks["checkpoint"] == "pass"


@pytest.mark.parametrize("hybrid", [False, True])
def test_a_mesh_of_the_cases_own_making_passes(judge, hybrid):
    result = passed(judge("own_grid", axes={"mesh": Mesh((4,))}, hybrid=hybrid))
    assert result.checks["replicas"] == result.checks["checkpoint"] == "pass"


def test_losses_may_add_up_to_the_references(judge):
    passed(judge("summed_loss", axes=on(GRID)))


def test_a_mean_of_uneven_blocks_means_is_not_the_references_loss(judge):
    assert first(judge("mean_of_uneven_blocks", axes=on("data=2"))) == ("loss", "loss")


@pytest.mark.parametrize("dtype", ["float32", "mixed_bfloat16"])
def test_gradients_that_are_never_synced_fail(judge, dtype):
    result = judge("never_syncs", axes=on("data=2", dtype=dtype))
    assert first(result)[0] == "gradient"
    assert "a mean over the ranks is missing" in result.diagnosis[0]


def test_gradients_reduced_over_the_wrong_axis_fail_and_the_right_one_is_named(judge):
    passed(judge("synced_by_hand", axes=on(GRID)))
    result = judge("synced_by_hand", axes=on(GRID), axis="model")
    assert (first(result)[0], result.first_divergence.layer) == ("gradient", "3")
    assert "a mean over the mesh axis 'data' is missing" in result.diagnosis[0]


def test_partial_sums_reduced_over_the_wrong_axis_fail_at_their_layer(judge):
    passed(judge("cut_by_hand", axes=on(GRID)))
    result = judge("cut_by_hand", axes=on(GRID), axis="data")
    assert first(result) == ("forward", "1.down")
    assert "a sum over the mesh axis 'model' is missing" in result.diagnosis[0]


def test_a_replica_of_a_shard_that_drifts_on_the_last_rank_is_located(judge):
    result = judge("synced_by_hand", axes=on(GRID), drift=True)
    assert first(result) == ("replicas", "0.weight")
    assert "rank 3 (data=1, model=1) differs from rank 1 (data=0, model=1)" in result.message
    assert "only in the slice of rank 3 (data=1, model=1), along axis 0" in " ".join(
        result.diagnosis
    )


def test_a_rank_of_a_fused_kernel_is_blamed_by_where_gather_puts_its_shard(judge):
    result = judge("cut_by_hand", axes=on("data=1,model=2"), wrong_rank=1)
    assert first(result) == ("gradient", "1.up.weight")
    assert "only in the slice of rank 1 (data=0, model=1), along axis 0" in " ".join(
        result.diagnosis
    )
    (row,) = (each for each in result.tensors if each.heat_map and each.check == "gradient")
    assert row.heat_map.column_boundaries == [6, 12, 18]


LAYERS = {"constant", "time_major", "flat_by_time", "flat_by_sample", "output"}


def test_the_batch_is_found_wherever_a_layer_has_it(judge):
    result = passed(judge("reshaping", axes=on("data=2")))
    assert names(result, "forward") == LAYERS
    assert [note.partition(":")[0] for note in result.notes] == ["Left out pooled"]
    result = judge("reshaping", axes=on("data=2"), wrong_layer="flat_by_time")
    assert first(result) == ("forward", "flat_by_time")
    assert "only in the slice of rank 1," in " ".join(result.diagnosis)


def test_two_dimensions_are_split_at_once(judge):
    split = {"data": 0, "context": 1}
    result = passed(judge("reshaping", axes=on("data=2,context=2"), shard_inputs=split))
    assert names(result, "forward") == LAYERS


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"shard_inputs": {"date": 0}}, "names the axis 'date', but the mesh is data=2,model=2"),
        ({"shard_inputs": {"data": 2}}, "dimension 2, which no input has"),
        ({"shard_inputs": ["data"]}, "maps mesh axes to dimensions"),
        ({"samples": 1}, "too few for 2 blocks"),
        ({"resume_world_size": 2}, "say resume_mesh="),
        ({"resume_mesh": {"data": 2}}, "needs the axes of the mesh"),
    ],
)
def test_a_split_that_cannot_be_made_is_an_error_that_says_why(judge, fields, cause):
    result = judge("fsdp_over_tp", axes=on(GRID), **fields)
    assert (result.status, cause in result.message) == ("error", True), result.message


def test_state_is_read_on_every_rank(judge):
    assert passed(judge("counting")).checks["checkpoint"] == "pass"
    result = judge("counting", fault="last rank")
    assert first(result) == ("state", "4.seeded_total")
    assert "wrong on rank 1 only" in " ".join(result.diagnosis)


def test_a_buffer_is_in_the_checkpoint_check_whatever_its_name(judge):
    assert first(judge("counting", fault="not loaded")) == ("checkpoint", "4.seeded_total")


def test_a_weight_that_is_meant_to_be_split_but_is_gathered_fails(judge):
    result = judge("gathers_its_weight")
    assert first(result) == ("placement", "0.weight")
    assert "gathers it whole" in result.message


def test_missing_weight_decay_at_a_small_rate_fails(judge):
    passed(judge("decayed", rate=1e-5, decay=0.01))
    result = judge("decayed", rate=1e-5, decay=0.0)
    assert first(result)[0] == "update"
    assert "in float64" in result.message


def test_an_optimizer_that_rounds_in_16_bits_is_judged_in_exact_float64(judge):
    assert "judged in float64" in " ".join(passed(judge("muon")).notes)
    result = judge("muon", factor=1.001)
    assert (first(result)[0], "it is a bug" in " ".join(result.diagnosis)) == ("update", True)


def test_paths_that_never_ran_are_listed(judge):
    listed = " ".join(
        passed(judge("partly_idle", loss=lambda output: output.square().mean())).unexercised
    )
    assert "reached spare.bias, spare.weight" in listed
    assert "shard of tokens.weight on rank 1" in listed
    assert "index 2, 3 of experts" in listed
    assert "Clipping never clipped" in listed
    assert "Clipping" not in " ".join(
        passed(judge("partly_idle")).unexercised
    )  # drawn targets grow


def test_a_job_in_which_nothing_trains_is_no_pass(judge):
    result = judge("partly_idle", loss=lambda output: output.square().mean().detach())
    assert (result.status, result.checks["gradient"]) == ("inconclusive", "inconclusive")


def test_a_value_that_is_a_step_behind_is_named(judge):
    result = judge("stale_weights")
    assert (*first(result), result.first_divergence.step) == ("forward", "3", 2)
    assert "a step earlier" in result.diagnosis[0]
