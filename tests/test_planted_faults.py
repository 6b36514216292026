"""The harness goes red at the right check when our engine is broken on purpose, and only then."""

import contextlib

import numpy as np
import pytest

pytestmark = pytest.mark.on_backends


def judged(build, plant=None, **axes):
    """The result of one job, on the ranks of this process (simulated ones on torch)."""
    import warnings
    from dataclasses import replace
    from unittest import mock

    import cloudpickle
    import keras

    from parity.engines import built_in, tensor_parallel
    from parity.jobs import Case, Job, Source
    from parity.running.job import run_job
    from parity.workers import hygiene

    def candidate(recipe):
        with warnings.catch_warnings(action="ignore"):
            side = tensor_parallel.wrapped(recipe)
        if plant:
            plant(side, recipe)
        return contextlib.nullcontext(side)

    case = Case("", "case", "case", "case", Source("pickle", payload=cloudpickle.dumps(build)))
    job = Job(case, keras.backend.backend(), **{"steps": 1, "checkpoint": False, **axes})
    engine = replace(tensor_parallel.ENGINE, candidate=candidate)
    with (
        mock.patch.dict(built_in.ENGINES, {engine.name: engine}),
        mock.patch("parity.running.training.survival", return_value=""),
        mock.patch.object(hygiene, "end"),
    ):
        return run_job(job, hygiene.context())


def mlp():
    import keras

    layers = [keras.layers.Dense(16, "tanh", name="up"), keras.layers.Dense(8, name="down")]
    return keras.Sequential([keras.Input((8,)), *layers])


def around(layer, change):
    call = layer.call
    vars(layer)["call"] = lambda *args, **kwargs: change(call(*args, **kwargs))


def failing(result):
    return [check for check, status in result.checks.items() if status == "fail"]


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


def test_a_weight_that_counts_only_in_training_is_proven_there():
    def build():
        import keras

        class WithAuxiliaryHead(keras.Layer):
            def __init__(self):
                super().__init__()
                self.main, self.auxiliary = keras.layers.Dense(8), keras.layers.Dense(8)

            def build(self, shape):
                self.main.build(shape)
                self.auxiliary.build(shape)

            def call(self, x, training=False):
                return self.main(x) + self.auxiliary(x) if training else self.main(x)

        return keras.Sequential([keras.Input((8,)), WithAuxiliaryHead()])

    assert judged(build).status == "pass"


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
@pytest.mark.parametrize(("world_size", "optimizer"), [(2, "adam"), (4, "sgd")])
def test_the_founding_cases_pass_on_the_simulated_ranks_of_a_plain_script(world_size, optimizer):
    from parity.running.loading import import_file
    from parity.selection.targets import CATALOGUE

    def founding(name):
        return lambda: getattr(import_file(CATALOGUE / "founding.py"), name)()

    module = vars(import_file(CATALOGUE / "founding.py"))
    names = [name for name, each in module.items() if hasattr(each, "parity_case")]
    assert len(names) >= 12
    for name in names:
        result = judged(founding(name), world_size=world_size, optimizer=optimizer)
        assert result.status == "pass", str(result)
        assert result.split_fraction >= 0.9


@pytest.mark.on_backends("torch")
def test_samples_on_a_relu_tie_are_moved_off_it_and_counted():
    def on_a_tie():
        import keras

        import parity

        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(4, "relu", use_bias=False)])
        model.set_weights([np.float32([[0.3, 1, 2, 0.5], [-0.3, 2, 1, 0.25]])])
        return parity.KerasModel(model, x=np.float32([[0.7, 0.7], [0.5, 1.5], [1.25, 0.5]]))

    result = judged(on_a_tie)
    assert result.status == "pass", str(result)
    assert any("tie" in note and note.endswith(": 1.") for note in result.notes)
    assert result.sensitivity["gradient"] < 1e-5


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


@pytest.mark.on_backends("torch")
def test_a_step_that_loss_scaling_skips_is_judged_by_the_skip():
    def overflowing():
        import keras

        import parity

        scaled = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1), 2.0**40)
        return parity.KerasModel(mlp(), optimizer=scaled)

    result = judged(overflowing, dtype="mixed_float16")
    assert result.status == "pass", str(result)
    assert (result.checks["gradient"], result.checks["state"]) == ("not-run", "pass")
    assert "Loss scaling skips step 1" in " ".join(result.notes)


def test_nadams_untracked_variable_is_put_back_between_the_references_runs():
    assert failing(judged(mlp, dtype="mixed_float16", optimizer="nadam")) == []


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_a_weight_that_the_forward_pass_assigns_to_raises_no_false_alarm(optimizer):
    def build():
        import keras

        layer = keras.layers.SpectralNormalization(keras.layers.Dense(16))
        return keras.Sequential([keras.Input((16,)), layer])

    assert failing(judged(build, dtype="mixed_bfloat16", optimizer=optimizer)) == []


def test_batch_statistics_of_narrow_shards_raise_no_false_alarm():
    def build():
        import keras
        from keras import layers

        stack = [layers.Conv2D(12, 3, activation="tanh"), layers.BatchNormalization()]
        stack += [layers.GlobalAveragePooling2D(), layers.Dense(12)]
        return keras.Sequential([keras.Input((64, 64, 3)), *stack])

    assert failing(judged(build, world_size=3, steps=2)) == []
