"""A layer's `tf.function`, traced or loaded, computes with the shards and not with the original."""

import pytest

pytestmark = pytest.mark.on_backends("tensorflow")


@pytest.mark.parametrize("held", ["decorated", "bound", "attribute", "concrete", "weightless"])
def test_a_layer_that_has_traced_its_own_function_trains_alike(held):
    import keras
    import tensorflow as tf
    from tensorflow_models import assert_close, mlp, normal, train_both

    class Traced(keras.Layer):
        def build(self, shape):
            self.dense = keras.layers.Dense(12, "tanh")
            self.dense.build(shape)
            if held == "bound":
                self.run = self.decorated
            elif held == "attribute":
                self.run = tf.function(self.plain)
            elif held == "concrete":
                self.run = tf.function(self.plain).get_concrete_function(tf.TensorSpec(shape))
            elif held == "weightless":
                self.run = tf.function(tf.sin)

        def plain(self, x):
            return self.dense(x)

        @tf.function
        def decorated(self, x):
            return self.dense(x)

        def call(self, x):
            if held == "decorated":
                return self.decorated(x)
            return self.run(self.dense(x) if held == "weightless" else x)

    model, x = mlp(Traced()), normal(5, 6)
    model(x)
    tp, _ = train_both(model, x)
    expected = model(x)
    model.set_weights([0 * weight for weight in model.get_weights()])
    assert_close([tp(x), tp.predict_on_batch(x)], [expected, expected])


@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.parametrize("endpoint", ["serve", "serving_default"])
def test_a_saved_model_in_a_layer_trains_alike_and_is_exported(endpoint, eager, tmp_path):
    import keras
    import tensorflow as tf
    from tensorflow_models import assert_close, normal, train_both

    inner = keras.Sequential([keras.Input((12,)), keras.layers.Dense(12, "tanh")])
    inner.export(tmp_path / "inner", verbose=False)
    inputs = keras.Input((6,))
    loaded = keras.layers.TFSMLayer(str(tmp_path / "inner"), endpoint)
    (hidden,) = keras.tree.flatten(loaded(keras.layers.Dense(12)(inputs)))
    model, x = keras.Model(inputs, keras.layers.Dense(4)(hidden)), normal(5, 6)

    tp, _ = train_both(model, x, run_eagerly=eager)
    expected = model(x)
    model.set_weights([0 * weight for weight in model.get_weights()])
    tp.export(tmp_path / "trained", verbose=False)
    exported = tf.saved_model.load(tmp_path / "trained")
    assert_close([tp.predict_on_batch(x), exported.serve(x)], [expected, expected])
