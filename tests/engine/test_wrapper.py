"""`TensorParallelKeras` does what the model does, on shards."""

import pytest

pytestmark = pytest.mark.on_backends


def test_weights_are_whole_outside_and_split_inside():
    import numpy as np
    from engine_models import assert_close, mlp, normal, wrap

    model, x = mlp(), normal(4, 8)
    tp = wrap(model, 4)
    assert_close(tp(x), model(x))
    new = [normal(*weight.shape) for weight in model.weights]
    tp.set_weights(new)
    shards = tp.local_shards()
    assert_close(shards["up/kernel"], np.split(new[0], 4, axis=1), 0)
    assert_close(shards["down/kernel"], np.split(new[2], 4, axis=0), 0)
    assert_close(shards["down/bias"], [new[3]] * 4, 0)
    assert_close(tp.get_weights(), new, 0)
    assert tp.original_model is model
    assert_close(model.get_weights(), new, 0)
    assert_close(tp.predict(x, verbose=0), model(x))


def test_fit_with_callbacks_validation_metrics_and_sample_weights():
    from engine_models import assert_close, keras, mlp, normal, wrap

    model = mlp(kernel_regularizer="l2", activity_regularizer="l1", kernel_constraint="unit_norm")
    tp, x, y = wrap(model), normal(12, 8), normal(12, 4)
    results = []
    for each in (tp, model):
        optimizer = keras.optimizers.AdamW(0.01, 0.5, global_clipnorm=0.1, use_ema=True)
        optimizer.exclude_from_weight_decay([model.get_layer("down").kernel])
        each.compile(optimizer, "mse", metrics=["mae"], weighted_metrics=["mse"])
        history = each.fit(
            x, y, batch_size=4, epochs=2, shuffle=False, verbose=0,
            sample_weight=abs(normal(12)), validation_data=(x[:4], y[:4]),
            callbacks=[
                keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2),
                keras.callbacks.EarlyStopping(patience=2, restore_best_weights=True),
            ],
        ).history  # fmt: skip
        results.append([history, each.evaluate(x[:4], y[:4], verbose=0), each.get_weights()])
    assert_close(*results)
    slots = [v for v in tp.optimizer.variables if "up_kernel" in v.path]
    assert [tp.runtime.shards(v.value)[0].shape for v in slots] == [(8, 8)] * 3


def test_named_inputs_and_outputs_and_masks():
    import numpy as np
    from engine_models import assert_trains_alike, keras, layers, normal

    inputs = {"ids": keras.Input((3,), dtype="int32", name="ids"), "x": keras.Input((4,), name="x")}
    words = layers.GlobalAveragePooling1D()(layers.Embedding(6, 4, mask_zero=True)(inputs["ids"]))
    outputs = [layers.Dense(2, name=name)(words + inputs["x"]) for name in ("left", "right")]
    x = {"ids": np.array([[1, 5, 0], [3, 0, 0]], "int32"), "x": normal(2, 4)}
    y = [normal(2, 2), normal(2, 2, seed=1)]
    loss = {"left": "mse", "right": "mae"}
    assert_trains_alike(keras.Model(inputs, outputs), x, y, loss=loss)


def test_the_models_own_loss_metrics_and_training_flag():
    from engine_models import assert_trains_alike, keras, layers, normal, ops

    class Penalised(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense, self.size = layers.Dense(4), keras.metrics.Mean(name="size")
            self.dropout = layers.Dropout(0.5, seed=0)

        def call(self, x):  # Keras does not tell a model without `training` that it is training
            x = self.dense(x)
            self.add_loss(ops.mean(x**2))
            return self.dropout(x)

        def compute_loss(self, x, y, y_pred, sample_weight):
            self.size.update_state(ops.mean(ops.abs(y_pred)))
            return super().compute_loss(x, y, y_pred, sample_weight) + ops.mean(y_pred**4)

    model, x = Penalised(), normal(4, 6)
    model(x)
    tp = assert_trains_alike(model, x, normal(4, 4), loss="mse")
    assert tp.metrics_names == ["loss", "size"]


def test_the_models_own_train_step_is_run():
    from engine_models import assert_trains_alike, keras, layers, normal

    class Contrary(keras.Model):
        def train_step(self, *args):
            x, y, *_ = args[-1]
            return super().train_step(*args[:-1], (x, -y))

    inputs, x, y = keras.Input((6,)), normal(4, 6), normal(4, 4)
    model = Contrary(inputs, layers.Dense(4)(inputs))
    assert_trains_alike(model, x, y, loss="mse")


def test_loss_scaling_skips_an_overflow_on_every_shard():
    from engine_models import assert_close, keras, mlp, normal, values, wrap

    keras.config.set_dtype_policy("mixed_float16")
    try:
        model = mlp()
    finally:
        keras.config.set_dtype_policy("float32")
    tp, x, before = wrap(model), normal(4, 8), model.get_weights()
    tp.compile(keras.optimizers.SGD(0.1), "mse")
    tp.train_on_batch(x, 1e3 * normal(4, 4))
    assert_close(tp.get_weights(), before, 0)
    assert tp.runtime.fetch(tp.optimizer.dynamic_scale.value) == 2**14

    model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1), 2.0**14), "mse")
    for each in (tp, model):
        each.train_on_batch(x, normal(4, 4))
    assert abs(tp.get_weights()[0] - before[0]).max() > 1e-2
    assert_close(tp.get_weights(), values(model.weights), 2e-4)  # a step times float16's epsilon


def test_a_registered_rule_splits_a_custom_layer():
    from engine_models import assert_trains_alike, axes, layers, normal, ops, stack

    from tensor_parallel_keras import Split, plan_model, register_rule

    class Linear(layers.Layer):
        def build(self, shape):
            self.w = self.add_weight(shape=(shape[-1], 8), name="w")

        def call(self, x):
            return ops.matmul(x, self.w)

    model = stack((6,), Linear(name="mine"), layers.Dense(4, name="next"))
    assert plan_model(model, 2).placements[0].reason == "no rule for Linear"
    register_rule(Linear)(lambda layer: [Split({"w": 1}, "by column", output_axis=-1)])
    tp = assert_trains_alike(model, normal(4, 6), normal(4, 4), loss="mse")
    assert axes(tp.plan) == {"mine/w": 1, "next/kernel": 0, "next/bias": None}


def test_misuse_is_named(backend):
    from engine_models import keras, mlp, wrap

    model = mlp()
    with pytest.raises(ValueError, match="distributed_backend must be one of"):
        wrap(model, distributed_backend="mpi")
    with pytest.warns(UserWarning, match=f"so {backend} is used"):
        tp = wrap(model, distributed_backend="pytorch" if backend == "jax" else "jax")
    with pytest.raises(TypeError, match="already split"):
        wrap(tp)
    optimizer = keras.optimizers.SGD()
    optimizer.build(model.trainable_variables)
    with pytest.raises(ValueError, match="another model's variables"):
        tp.compile(optimizer)
