"""`JaxModel`: pytrees and modules, under `NamedSharding` and in the user's own step."""

import os
import subprocess
import sys

import pytest

pytestmark = [pytest.mark.needs("jax", "optax")]
on_jax = pytest.mark.on_backends("jax")


@on_jax
def test_the_examples_pass_every_check_and_their_twins_fail_where_they_are_wrong():
    from functions_support import said
    from jax_model_support import EVERY_CHECK, GRID, first, passed, run

    def example(name, mesh):
        return run(f"examples/jax_model.py:{name}", mesh)

    sharded, mapped = example("named_sharding", GRID), example("shard_map", "data=4")
    for result in (sharded, mapped):
        assert passed(result).checks == dict.fromkeys(EVERY_CHECK, "pass")
        assert result.collectives["all-reduce"] and not result.notes
    assert {each.name: each.local_shapes[0] for each in sharded.plan} == {
        "up": (16, 16),
        "down": (16, 8),
    }
    assert first(example("wrong_never_shards", GRID)) == "placement"
    summed = example("wrong_psum_for_pmean", "data=4")
    assert first(summed) == "gradient" and "factor, 4" in said(summed)
    assert example("wrong_never_synced", "data=4").checks["replicas"] == "fail"


@on_jax
def test_a_step_that_does_not_share_the_batch_never_passes():
    import jax
    from functions_support import said
    from jax_model_support import DATA, data_parallel, first, mlp, plain, run

    result = run(mlp(step=data_parallel(batch=jax.P())), DATA, steps=1)
    assert first(result) == "placement" and "gathers the batch" in said(result)

    def on_one_device(*arguments):
        return jax.jit(plain)(*jax.device_put(arguments[:3], jax.devices()[0]))

    result = run(mlp(step=on_one_device), DATA, steps=1)
    assert first(result) == "placement" and "only some of the devices" in said(result)

    def untraceable(*arguments):
        params, opt_state, value, gradients = jax.jit(plain)(*arguments[:3])
        return params, opt_state, float(value), gradients

    result = run(mlp(step=untraceable), DATA, steps=1)
    assert (result.status, result.checks["placement"]) == ("inconclusive", "inconclusive")


@on_jax
def test_a_norm_of_each_shard_alone_fails_the_update():
    import jax
    import optax
    from jax_model_support import SPECS, first, loss, mlp, run, updated

    rule = optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(0.5))

    def step(params, opt_state, inputs, mesh):
        value, gradients = jax.value_and_grad(loss)(params, *inputs)

        @jax.shard_map(mesh=mesh, in_specs=(SPECS, SPECS), out_specs=SPECS)
        def on_each_device(params, gradients):
            return updated(rule, params, opt_state, None, gradients)[0]

        return on_each_device(params, gradients), opt_state, value, gradients

    result = run(mlp(optimizer=rule, step=step))
    assert first(result) == "update" and result.split_fraction == 1


@on_jax
def test_schedules_accumulators_and_integer_leaves_are_state():
    import numpy as np
    import optax
    from functions_support import rows
    from jax_model_support import PARAMS, SPECS, loss, mlp, passed, run

    inner = optax.chain(optax.clip_by_global_norm(100), optax.sgd(optax.linear_schedule(1, 0, 9)))
    subject = mlp(
        params=PARAMS | {"order": np.arange(4)[::-1], "name": "mlp"},
        loss=lambda params, x, y: loss(params, x[:, params["order"]], y),
        optimizer=optax.MultiSteps(inner, 2),
        shardings=SPECS,
    )
    result = passed(run(subject))
    assert {"order", "up:acc_grads", "optimizer:mini_step"} <= rows(result, "state").keys()
    assert "order" not in rows(result, "gradient")


@on_jax
def test_micro_batches_show_a_loss_that_is_not_a_mean():
    from functions_support import said
    from jax_model_support import DATA, SPECS, data_parallel, first, loss, mlp, passed, run

    assert passed(run(mlp(shardings=SPECS), accumulate=2, steps=1)).accumulate == 2
    summed = mlp(loss=lambda params, x, y: loss(params, x, y) * len(x) / 8, shardings=SPECS)
    assert first(run(summed, accumulate=2, steps=1)) == "loss"
    own = passed(run(mlp(step=data_parallel()), DATA, accumulate=2, steps=1))
    assert own.accumulate == 1 and "accumulate=2 is not applied" in said(own)


@on_jax
def test_a_job_that_compared_no_gradient_is_no_pass():
    import jax
    from jax_model_support import SPECS, loss, mlp, run

    detached = mlp(loss=lambda *given: jax.lax.stop_gradient(loss(*given)), shardings=SPECS)
    assert run(detached, steps=1).status == "inconclusive"
    ignored = run(mlp(), "data=2", steps=1, ignore={"^(up|down)$": "to leave none"})
    assert (ignored.status, ignored.message) == ("inconclusive", "No gradient was compared.")


@on_jax
def test_a_loss_in_bfloat16_is_judged_so_and_still_shows_a_sum():
    import jax
    from functions_support import said
    from jax_model_support import DATA, data_parallel, first, loss, mlp, passed, run

    def narrow(params, x, y):
        return loss(*jax.tree.map(lambda each: each.astype("bfloat16"), (params, x)), y)

    def judged(combine):
        step = data_parallel(combine=combine, loss=narrow)
        return run(mlp(loss=narrow, step=step), DATA, steps=1)

    assert "judged as a bfloat16 run" in said(passed(judged(jax.lax.pmean)))
    assert first(judged(jax.lax.psum)) == "gradient"


@on_jax
@pytest.mark.needs("flax")
def test_an_nnx_module_is_sharded_as_annotated_and_its_statistics_are_state():
    from flax import nnx
    from functions_support import rows
    from jax_model_support import mlp, passed, run

    rngs, split = nnx.Rngs(0), nnx.with_partitioning(nnx.initializers.normal(1), (None, "model"))
    with nnx.use_eager_sharding(False):
        dense = nnx.Linear(4, 2, use_bias=False, kernel_init=split, rngs=rngs)
    module = nnx.Sequential(dense, nnx.BatchNorm(2, rngs=rngs))
    result = passed(run(mlp(params=module, loss=lambda m, x, y: ((m(x) - y) ** 2).mean())))
    assert [each.name for each in result.plan if each.state != "replicated"] == ["layers/0/kernel"]
    assert {"layers/1/mean", "layers/1/var"} <= rows(result, "state").keys()
    assert "layers/1/mean" not in rows(result, "gradient")


@on_jax
@pytest.mark.needs("equinox")
def test_an_equinox_module_keeps_its_functions():
    import equinox as eqx
    import jax
    from functions_support import rows
    from jax_model_support import mlp, passed, run

    module = eqx.nn.MLP(4, 2, 6, 1, jax.nn.tanh, key=jax.random.key(0))
    subject = mlp(
        params=module,
        loss=lambda m, x, y: ((jax.vmap(m)(x) - y) ** 2).mean(),
        shardings=jax.P("model"),
    )
    assert len(rows(passed(run(subject, steps=1)), "gradient")) == 4


@on_jax
def test_bad_input_is_refused_in_a_line():
    import jax
    import optax
    from jax import P
    from jax_model_support import DATA, X, Y, data_parallel, loss, mlp, run

    from parity.core.errors import CaseError

    def on_its_own_mesh(*given):
        return data_parallel()(*given[:3], jax.make_mesh((2,), ("data",)))

    for fields, message in [
        ({"shardings": {"upp": P("data")}}, "a spec at upp, where params has no array"),
        ({"shardings": {"up": P("model")}}, "name the axis model"),
        ({"shardings": {"up": P(None, None, "data")}}, "too short for its spec"),
        ({"shardings": {"up": "data"}}, "takes PartitionSpecs"),
        ({"shard_inputs": {"rows": 0}}, "names the axis 'rows'"),
        ({"inputs": (X[:7], Y[:7])}, "length 7, which jax can't cut into 2"),
        ({"inputs": (X,)}, "can't be called"),
        ({"params": {"n": 3}}, "has no float array"),
        ({"loss": lambda p, x, y: x @ p["up"]}, "must be a float scalar"),
        ({"loss": lambda p, x, y: (loss(p, x, y), {"accuracy": y.sum()})}, "returns accuracy"),
        ({"loss": lambda p, x, y: (loss(p, x, y), {"up": y.sum()})}, "in another shape"),
        ({"optimizer": optax.adam}, "call it"),
        ({"step": data_parallel(), "optimizer": None}, "pass the transformation"),
        ({"step": lambda *given: given[:2]}, "it returned 2 values"),
        ({"step": lambda p, o, *_: (p, o, 0.0, None)}, "nothing for down, up"),
        ({"step": on_its_own_mesh}, "a mesh of its own"),
    ]:
        with pytest.raises(CaseError, match=message):
            run(mlp(**fields), DATA, steps=1)
    with pytest.raises(CaseError, match="8 samples don't make 3 equal micro-batches"):
        run(mlp(), DATA, accumulate=3)


def test_fewer_devices_than_ranks_is_never_a_pass(tmp_path):
    from functions_support import ROOT

    from parity.core.results import Results

    cases = ["examples/pair_jax.py:mlp_with_shard_map", "examples/jax_model.py:shard_map"]
    finished = subprocess.run(
        [sys.executable, "-m", "parity", "run", *cases, "-n", "1", "--out", tmp_path],
        cwd=ROOT,
        env=os.environ | {"XLA_FLAGS": "--xla_force_host_platform_device_count=1"},
        capture_output=True,
    )
    results = Results.model_validate_json((tmp_path / "results.json").read_text()).results
    assert [each.status for each in results] == ["skip", "skip"] and finished.returncode
    assert all("jax has 1 device" in each.message for each in results)


@on_jax
@pytest.mark.needs("flax")
def test_a_flax_layer_that_differs_on_a_mesh_fails_forward():
    import jax
    from flax import linen as nn
    from jax_model_support import DATA, X, Y, first, mlp, passed, run

    class Centred(nn.Module):
        over_all: bool

        def __call__(self, x):
            @jax.shard_map(in_specs=jax.P("data"), out_specs=jax.P("data"))
            def centred(rows):
                return rows - (jax.lax.pmean(rows, "data") if self.over_all else rows).mean(0)

            return centred(x)

    def subject(over_all):
        model = nn.Sequential([nn.Dense(6, use_bias=False), Centred(over_all), nn.Dense(2)])
        with jax.set_mesh(jax.sharding.Mesh(jax.devices()[:1], "data")):
            variables = jax.device_get(model.init(jax.random.key(0), X))
        return mlp(params=variables, loss=lambda v, x, y: ((model.apply(v, x) - Y) ** 2).mean())

    assert passed(run(subject(True), DATA)).checks["forward"] == "pass"
    wrong = run(subject(False), DATA)
    assert (first(wrong), wrong.first_divergence.tensor) == ("forward", "layers_1")


@on_jax
def test_a_checkpoint_is_reloaded_on_another_mesh():
    import pickle

    import jax
    import optax
    from jax_model_support import SPECS, first, mlp, passed, run

    from parity.core.errors import CaseError

    def save(params, opt_state, folder):
        (folder / "state").write_bytes(pickle.dumps(jax.device_get((params, opt_state))))

    def load(params, opt_state, folder):
        assert dict(params["up"].sharding.mesh.shape) == {"data": 2, "model": 1}
        return pickle.loads((folder / "state").read_bytes())

    def load_only_weights(params, opt_state, folder):
        return load(params, opt_state, folder)[0], opt_state

    def judged(**hooks):
        return run(mlp(shardings=SPECS, optimizer=optax.adam(1e-2), save=save, **hooks))

    assert passed(judged(load=load)).checks["checkpoint"] == "pass"
    assert first(judged(load=load_only_weights)) == "checkpoint"
    with pytest.raises(CaseError, match="give both"):
        judged()


@on_jax
def test_a_step_may_call_pmap_over_the_meshes_one_axis():
    import jax
    from jax_model_support import DATA, SGD, loss, mlp, passed, run, updated

    def on_each_device(params, opt_state, inputs):
        found = jax.lax.pmean(jax.value_and_grad(loss)(params, *inputs), "data")
        return updated(SGD, params, opt_state, *found)

    def step(params, opt_state, inputs, mesh):
        mapped = jax.pmap(on_each_device, "data", in_axes=(None, None, 0), out_axes=None)
        return mapped(params, opt_state, [each.reshape(2, 4, -1) for each in inputs])

    passed(run(mlp(step=step), DATA))
