"""The float64 twin of a model that asks for float32 by name."""

import pytest
from judging import around, judged, mlp

pytestmark = pytest.mark.on_backends


def normalised(scale):
    def build():
        import keras
        from keras import ops

        class Norm(keras.Layer):
            def build(self, shape):
                self.calls = self.add_weight((), "zeros", trainable=False, name="calls")

            def call(self, x, training=False):
                if training:  # a pass that is given up must leave no trace
                    self.calls.assign_add(1.0)
                x = ops.cast(x + self.calls, "float32")
                x = x * ops.rsqrt(ops.mean(x * x, -1, keepdims=True)) * scale()
                return ops.cast(x, self.compute_dtype)

        return keras.Sequential([keras.Input((8,)), keras.layers.Dense(16), Norm()])

    return build


def ternary():
    import keras

    return keras.Sequential([keras.Input((32,)), keras.layers.TernaryDense(32, name="ternary")])


def test_a_cast_to_float32_does_not_narrow_the_twin():
    result = judged(normalised(lambda: 2.0))
    assert result.status == "pass", str(result)
    assert not any("twin" in note for note in result.notes)


@pytest.mark.on_backends("tensorflow")
def test_a_layer_that_needs_its_cast_keeps_it_and_the_twin_still_counts():
    import tensorflow as tf

    result = judged(normalised(lambda: tf.constant(2.0, tf.float32)))
    assert result.status == "pass", str(result)
    assert any("not float64 throughout" in note for note in result.notes), result.notes


@pytest.mark.on_backends("jax")
def test_a_mean_over_a_kernel_in_float32_raises_no_false_alarm():
    for seed in range(8):
        assert judged(ternary, mode="eager", seed=seed).status == "pass", seed


def test_an_error_of_1e_4_in_such_a_layer_still_fails():
    def plant(side, recipe):
        around(side.inner.get_layer("ternary"), lambda y: y * 1.0001)

    assert judged(ternary, plant).first_divergence.layer == "ternary"


@pytest.mark.on_backends("torch")
@pytest.mark.parametrize(
    ("factor", "shown", "words"),
    [(1.0002, "1.0002", "a bug, not rounding"), (1 + 4e-6, "1 + 4e-06", "computes in float32")],
)
def test_a_gap_that_survives_is_called_a_bug_only_above_float32s_rounding(factor, shown, words):
    def plant(side, recipe):
        around(side.inner.get_layer("down"), lambda y: y * factor)

    form, _, survival = judged(mlp, plant, rerun_in_float64=True).diagnosis
    assert f"constant factor, {shown}." in form
    assert words in survival


@pytest.mark.on_backends("tensorflow")
def test_the_twin_steps_on_dense_gradients_as_the_reference_does():
    def build():
        import keras

        layers = [keras.layers.Embedding(10, 4), keras.layers.Dense(4)]
        model = keras.Sequential([keras.Input((6,), dtype="int32"), *layers])
        model.compile("rmsprop", "mse")
        return model

    result = judged(build, rerun_in_float64=True, dtype="mixed_bfloat16")
    assert result.status != "fail", str(result)
    assert not any("own dtype only" in note for note in result.notes), result.notes


@pytest.mark.on_backends("torch")
def test_a_layer_made_inside_call_has_the_dtype_of_its_own_side():
    import keras

    def build():
        class Both(keras.Layer):
            def call(self, x):
                joined = keras.layers.concatenate([x, 1 - x], axis=1)
                assert joined.dtype == x.dtype
                return joined

        return keras.Sequential([keras.Input((8,)), keras.layers.Dense(8), Both()])

    result = judged(build, steps=2)
    assert result.status == "pass", str(result)
    assert not any("twin" in note for note in result.notes), result.notes
    assert keras.config.dtype_policy().name == "float32"
