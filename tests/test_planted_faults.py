"""The harness goes red at the right check when our engine is broken on purpose."""

import numpy as np
import pytest
from judging import around, failing, judged, mlp

pytestmark = pytest.mark.on_backends


def test_a_wrapper_that_runs_the_unsharded_model_fails_placement():
    def plant(side, recipe):
        whole = recipe.build().model
        vars(side.model)["predict_on_batch"] = whole.predict_on_batch
        vars(side.model)["call"] = lambda inputs, *args, **kwargs: whole.call(inputs)
        for layer in whole.layers:  # constants, which every way of tracing can read
            weights = [np.array(each) for each in layer.get_weights()]
            vars(layer)["call"] = lambda x, w=weights, f=layer.activation, **_: f(
                x @ tensor(w[0]) + tensor(w[1])
            )

    from keras.ops import convert_to_tensor as tensor

    result = judged(mlp, plant)
    assert result.first_divergence.check == "placement"
    assert "does not run on them" in result.message
    assert (result.checks["forward"], result.split_fraction) == ("pass", 0)


def test_a_wrapper_that_only_predicts_with_the_unsharded_model_fails_placement():
    def plant(side, recipe):
        vars(side.model)["predict_on_batch"] = recipe.build().model.predict_on_batch

    assert failing(judged(mlp, plant)) == ["placement"]


def test_a_bias_added_on_every_rank_fails_forward_at_its_layer():
    def plant(side, recipe):
        down = side.inner.get_layer("down")
        around(down, lambda y: y + down.bias)

    result = judged(mlp, plant)
    assert (result.first_divergence.check, result.first_divergence.layer) == ("forward", "down")
    assert "offset equal to 1 × down/bias" in result.diagnosis[0]
    assert all(word in result.message for word in ("forward", "down", "gap", "floor"))


@pytest.mark.parametrize(("factor", "optimizer"), [(2.0, "adam"), (1.0001, "sgd")])
def test_scaled_gradients_fail_gradient_though_the_loss_is_right(factor, optimizer):
    from keras import ops

    def plant(side, recipe):
        around(side.inner.get_layer("up"), lambda y: y + (factor - 1) * (y - ops.stop_gradient(y)))

    result = judged(mlp, plant, optimizer=optimizer)
    assert (result.first_divergence.check, result.first_divergence.layer) == ("gradient", "up")
    assert result.checks["forward"] == result.checks["loss"] == "pass"
    assert "constant factor" in result.diagnosis[0]


def test_missing_gradients_fail_gradient(backend):
    from keras import ops

    result = judged(mlp, lambda side, _: around(side.inner.get_layer("up"), ops.stop_gradient))
    assert (result.first_divergence.check, result.first_divergence.layer) == ("gradient", "up")
    assert "None" in result.message or "all zeros" in result.diagnosis[0]


@pytest.mark.parametrize("fault", ["no update", "NaN weights"])
def test_a_bad_step_fails_update_and_nothing_before_it(fault):
    def plant(side, recipe):
        model, train = side.model, side.model.train_on_batch

        def train_badly(*args, **kwargs):
            before = model.get_weights()
            logs = train(*args, **kwargs)
            model.set_weights(before if fault == "no update" else [w * np.nan for w in before])
            return logs

        vars(model)["train_on_batch"] = train_badly

    result = judged(mlp, plant)
    assert failing(result) == ["update"]
    assert ("all zeros" if fault == "no update" else "non-finite") in str(result)


@pytest.mark.on_backends("torch")
def test_a_long_run_judges_every_step_and_records_the_drift():
    def plant(side, recipe):
        train, calls = side.model.train_on_batch, []

        def skip_the_seventh(x, y, *args, **kwargs):
            calls.append(x)
            return train(x, y * (len(calls) != 7), *args, **kwargs)

        vars(side.model)["train_on_batch"] = skip_the_seventh

    result = judged(mlp, plant, steps=20)
    assert (result.first_divergence.step, len(result.drift)) == (7, 7)
    assert max(result.drift[:6]) < 1e-6 < result.drift[6]


def test_a_layer_named_output_is_not_taken_for_the_models():
    def build():
        import keras

        layers = [keras.layers.Dense(16, name="output"), keras.layers.Dense(8, name="down")]
        return keras.Sequential([keras.Input((8,)), *layers])

    assert judged(build).status == "pass"
    result = judged(build, lambda side, _: around(side.inner.get_layer("output"), lambda y: 2 * y))
    assert result.first_divergence.tensor == "self.output"


@pytest.mark.parametrize("dtype", ["mixed_bfloat16", "mixed_float16"])
def test_a_fault_is_caught_and_located_in_16_bits(dtype):
    from keras import ops

    def plant(side, recipe):
        around(side.inner.get_layer("up"), lambda y: 2 * y - ops.stop_gradient(y))

    first = judged(mlp, plant, dtype=dtype).first_divergence
    assert (first.check, first.layer) == ("gradient", "up")


@pytest.mark.on_backends("jax")
def test_a_weight_that_xla_gathers_is_not_taken_for_split():
    import jax

    def plant(side, recipe):
        up = side.inner.get_layer("up")
        whole = jax.NamedSharding(up.kernel.value.sharding.mesh, jax.P())

        def call(x, **_):
            kernel = jax.lax.with_sharding_constraint(up.kernel.value, whole)
            return up.activation(jax.lax.with_sharding_constraint(x @ kernel, whole) + up.bias)

        vars(up)["call"] = call

    result = judged(mlp, plant)
    assert (result.first_divergence.check, result.first_divergence.tensor) == (
        "placement",
        "up/kernel",
    )
    assert "gathers it whole" in result.message
