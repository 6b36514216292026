"""`Pair` on each backend's ranks or devices, and the examples."""

import pytest

from parity import Pair

EXAMPLES = {
    "jax": ["mlp_with_shard_map", "mlp_with_named_sharding"],
    "tensorflow": ["data_parallel_gradient"],
    "torch": ["mlp_with_collectives", "mlp_with_dtensors"],
}


@pytest.mark.on_backends
def test_the_examples_pass(backend):
    from functions_support import NO_PLACEMENT, judged, said

    for name in EXAMPLES[backend]:
        result = judged(f"examples/pair_{backend}.py:{name}", backend)
        assert (result.status, result.notes) == ("pass", [NO_PLACEMENT]), said(result)


@pytest.mark.on_backends("jax")
def test_the_live_bug_in_dynamic_slice_is_found(backend):
    from functions_support import judged, rows

    file = "examples/pair_jax_dynamic_slice.py"
    assert judged(f"{file}:start_in_range", backend).status == "pass"
    result = judged(f"{file}:start_out_of_range", backend)
    assert result.status == "fail", "this release of jax may have mended it"
    assert rows(result)["window"].max_abs == 3


@pytest.mark.on_backends("jax")
def test_a_missing_psum_is_seen_on_every_device(backend):
    import jax
    from functions_support import failed, judged, normal, said

    def reference(t):
        return {"fine": 2 * t["x"], "y": t["x"] @ t["w"]}

    def candidate(t, world):
        mesh = jax.sharding.Mesh(jax.devices()[: world.size], ("i",))
        specs = (jax.P(None, "i"), jax.P("i"))
        product = jax.shard_map(
            jax.numpy.matmul, mesh=mesh, in_specs=specs, out_specs=jax.P(), check_vma=False
        )
        return {"fine": 2 * t["x"], "y": product(t["x"], t["w"])}

    result = judged(Pair(normal(x=(4, 8), w=(8, 4)), reference, candidate), backend)
    assert (failed(result), result.checks["replicas"]) == (["y"], "fail")
    assert "a sum over the ranks is missing" in said(result)


@pytest.mark.on_backends("tensorflow")
def test_tensorflow_s_distributed_values_are_read_whole(backend):
    import tensorflow as tf
    from functions_support import failed, judged, normal
    from tensorflow.experimental import dtensor

    def candidate(t, world):
        devices = [each.name for each in tf.config.list_logical_devices("CPU")[: world.size]]
        mesh = dtensor.create_mesh([("i", world.size)], devices=devices)
        strategy = tf.distribute.MirroredStrategy(devices)
        return {
            "split": dtensor.pack(tf.split(t["x"], world.size), dtensor.Layout(["i"], mesh)),
            "apart": strategy.experimental_distribute_values_from_function(
                lambda replica: t["x"] + replica.replica_id_in_sync_group
            ),
        }

    pair = Pair(normal(x=(8,)), lambda t: {"split": t["x"], "apart": t["x"]}, candidate)
    result = judged(pair, backend)
    assert (failed(result), result.checks["replicas"]) == (["apart"], "fail")


@pytest.mark.on_backends("torch")
def test_a_plain_tensor_must_be_right_on_every_rank(backend):
    from functions_support import failed, judged, normal, rows, said

    def candidate(t, world):
        found = {"fine": t["x"], "off": t["x"] + world.rank, "lost": t["x"]}
        return {name: each for name, each in found.items() if (name, world.rank) != ("lost", 1)}

    pair = Pair(normal(x=(8,)), lambda t: dict.fromkeys(["fine", "off", "lost"], t["x"]), candidate)
    result = judged(pair, backend)
    assert failed(result) == ["off", "lost"]
    assert "wrong on rank 1 only" in said(result)
    assert "rank 1" in rows(result, "outputs")["lost"].note
    assert [row.status for row in rows(result, "replicas").values()] == ["pass", "fail", "fail"]


@pytest.mark.on_backends("torch")
def test_an_exception_on_one_rank_is_reported_while_the_other_waits(backend):
    from functions_support import judged, normal

    from parity.processes.worker import RaisedError

    def candidate(t, world):
        import torch.distributed as dist

        if world.rank == 1:
            raise ValueError("planted")
        dist.all_reduce(t["x"])
        return t

    with pytest.raises(RaisedError, match="rank 1: ValueError: planted"):
        judged(Pair(normal(x=(8,)), dict, candidate), backend)
