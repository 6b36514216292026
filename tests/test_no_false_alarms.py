"""Correct runs that a simpler judge would fail."""

import numpy as np
import pytest
from judging import judged, mlp

pytestmark = pytest.mark.on_backends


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


@pytest.mark.on_backends("torch")
@pytest.mark.parametrize(("world_size", "optimizer"), [(2, "adam"), (4, "sgd")])
def test_the_founding_cases_pass_on_the_simulated_ranks_of_a_plain_script(world_size, optimizer):
    from parity.loop.loading import import_file
    from parity.session.selection.targets import CATALOGUE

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
def test_a_step_that_loss_scaling_skips_is_judged_by_the_skip():
    def overflowing():
        import keras

        import parity

        scaled = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1), 2.0**40)
        return parity.KerasModel(mlp(), optimizer=scaled)

    result = judged(overflowing, dtype="mixed_float16")
    assert result.status == "pass", str(result)
    assert (result.checks["gradient"], result.checks["state"]) == ("not-run", "pass")
    assert [each.name for each in result.waivers] == ["skipped step"]


def test_nadams_untracked_variable_is_put_back_between_the_references_runs():
    result = judged(mlp, dtype="mixed_float16", optimizer="nadam")
    assert result.status == "pass", str(result)


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_a_weight_that_the_forward_pass_assigns_to_raises_no_false_alarm(optimizer):
    def build():
        import keras

        layer = keras.layers.SpectralNormalization(keras.layers.Dense(16))
        return keras.Sequential([keras.Input((16,)), layer])

    result = judged(build, dtype="mixed_bfloat16", optimizer=optimizer)
    assert result.status == "pass", str(result)


def test_batch_statistics_of_narrow_shards_raise_no_false_alarm():
    def build():
        import keras
        from keras import layers

        stack = [layers.Conv2D(12, 3, activation="tanh"), layers.BatchNormalization()]
        stack += [layers.GlobalAveragePooling2D(), layers.Dense(12)]
        return keras.Sequential([keras.Input((64, 64, 3)), *stack])

    result = judged(build, world_size=3, steps=2)
    # The norm all but cancels the bias's gradient, of which TensorFlow's own sum loses 5%.
    unproven = {(row.name, row.status) for row in result.tensors if row.status != "pass"}
    assert unproven <= {("conv2d/bias", "inconclusive")}, str(result)


@pytest.mark.on_backends("tensorflow")
@pytest.mark.parametrize("seed", [None, 1])
def test_a_constant_that_the_build_draws_is_the_same_on_every_side(seed):
    def build():
        import keras
        import tensorflow as tf

        shift = tf.random.normal((8,), seed=seed).numpy()
        layers = [keras.layers.Dense(8), keras.layers.Rescaling(1.0, shift)]
        return keras.Sequential([keras.Input((8,)), *layers])

    result = judged(build)
    assert result.status == "pass", str(result)


@pytest.mark.on_backends("torch")
def test_a_keras_optimizer_is_made_to_clip_and_to_step():
    def build(own_targets):
        import keras

        import parity

        optimizer = keras.optimizers.SGD(0.01, global_clipnorm=50, gradient_accumulation_steps=3)
        x, y = np.random.default_rng(0).normal(size=(2, 8, 8)) if own_targets else (None, None)
        return parity.KerasModel(mlp(), x, y, optimizer=optimizer)

    result = judged(lambda: build(False), steps=2)
    assert (result.status, result.steps, result.unexercised) == ("pass", 3, [])
    listed = " ".join(judged(lambda: build(True), steps=1).unexercised)
    assert "never clipped" in listed
    assert "never stepped" in listed
