"""A change made after wrapping holds for the wrapper as it does for a model, or is refused."""

import json

import pytest

pytestmark = pytest.mark.on_backends


def test_changes_to_the_wrapper_and_to_the_original():
    from engine_models import assert_alike_after, keras, normal

    def between(runner, original):
        runner.scale = 5.0
        original.shares["penalty"] = 2.0
        original.base.trainable = True
        original.base.get_layer("down").trainable = False
        original.head.activation = keras.activations.tanh
        original.head.kernel.regularizer = keras.regularizers.L2(0.1)
        original.head.bias.assign(normal(4))
        original.optimizer.learning_rate = 0.03
        original.optimizer.weight_decay = 0.5
        runner.fit(normal(4, 8), normal(4, 4), verbose=0, shuffle=False)
        return runner.scale, runner.beta, len(runner.trainable_weights)

    assert_alike_after(between)


def test_callbacks_that_change_the_model_or_the_original():
    from engine_models import assert_alike_after, keras, normal

    def fit(runner, original):
        class Anneal(keras.callbacks.Callback):
            def on_train_batch_begin(self, batch, logs=None):
                self.model.beta.assign(self.model.beta + 1)

            def on_train_batch_end(self, batch, logs=None):
                assert self.model.beta.numpy() == batch + 2
                original.gamma.assign(original.gamma * 2)
                original.stop_training = batch == 2

        x, y = normal(8, 8), normal(8, 4)
        history = runner.fit(x, y, 2, 2, verbose=0, shuffle=False, callbacks=[Anneal()]).history
        return history, runner.optimizer.iterations

    assert_alike_after(fit)


def test_the_original_trains_apart_and_a_stale_assignment_is_refused():
    from engine_models import assert_close, keras, normal, weighted, wrap

    class Grow(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            self.model.scale += 1

    model, x, y = weighted(), normal(4, 8), normal(4, 4)
    tp = wrap(model)
    model.beta.assign(3.0)
    model.compile(keras.optimizers.SGD(0.05, momentum=0.9), "mae")
    assert tp.beta.numpy() == 3
    for each in (model, tp):
        each.fit(x, y, epochs=2, verbose=0, shuffle=False, callbacks=[Grow()])
    assert (tp.scale, model.scale) == (3, 3)
    assert_close(tp.get_weights(), model.get_weights())

    tp.train_on_batch(x, y)
    trained = tp.get_weights()
    model.set_weights([0 * each for each in trained])
    with pytest.warns(UserWarning, match="trained apart"):
        assert_close(tp.get_weights(), trained, 0)
    model.head.kernel.assign(model.head.kernel / 2)
    with pytest.raises(RuntimeError, match=r"kernel was assigned in the original .* out of date"):
        tp.train_on_batch(x, y)
    halved = tp.get_weights()[-2] / 2
    tp.scale = 7.0
    assert tp.original_model.scale == 7
    model.head.kernel.assign(model.head.kernel / 2)
    assert_close(tp.get_weights()[-2], halved, 0)


@pytest.mark.parametrize("through", ["wrapper", "original"])
def test_lora_after_wrapping_is_split_trained_and_saved(through, tmp_path):
    from engine_models import assert_close, keras, mlp, normal, wrap

    model, x = mlp(), normal(4, 8)
    tp, before = wrap(model), model(x)
    {"wrapper": tp, "original": model}[through].get_layer("up").enable_lora(2)
    tp.get_layer("down").trainable = False
    tp.compile(keras.optimizers.SGD(1.0), "mse")
    tp.train_on_batch(x, normal(4, 4))
    assert [shard.shape for shard in tp.local_shards()["up/lora_kernel_b"]] == [(2, 8)] * 2
    assert abs(tp.local_shards()["up/lora_kernel_b"][0]).max() > 1e-3
    assert abs(keras.ops.convert_to_numpy(tp(x) - before)).max() > 1e-2
    tp.save(tmp_path / "lora.keras")
    assert_close(keras.saving.load_model(tmp_path / "lora.keras", compile=False)(x), tp(x))
    assert_close(tp.original_model(x), tp(x))


def test_what_cannot_be_followed_is_refused():
    from engine_models import keras, layers, mlp, normal, wrap

    model, x = mlp(), normal(4, 8)
    tp = wrap(model)
    with pytest.raises(AttributeError, match="Set it before wrapping"):
        tp.call = lambda x: x
    model.add(layers.Dense(2))
    with pytest.raises(RuntimeError, match="has other layers since the model was wrapped"):
        tp(x)

    class Stepper(keras.Sequential):
        def make_predict_function(self, force=False):
            raise AssertionError

    with pytest.raises(NotImplementedError, match="`make_predict_function` of its own"):
        wrap(Stepper([keras.Input((8,)), *mlp().layers])).predict(x)


def test_the_models_own_attributes_and_methods():
    import numpy as np
    from engine_models import assert_close, keras, layers, normal, wrap

    class Scorer(keras.Model):
        def compile(self, rate):
            super().compile(keras.optimizers.SGD(rate), "mse")

        def predict(self, x):
            return super().predict(2 * x, verbose=0)

        def score(self, x):
            return self.predict(x), self.layers[1](x)

    inputs, x = keras.Input((8,)), normal(4, 8)
    model = Scorer(inputs, layers.Dense(4)(layers.Dense(6)(inputs)))
    tp = wrap(model)
    for each in (tp, model):
        each.compile(rate=0.1)
        each.train_on_batch(x, normal(4, 4))
    assert_close(tp.score(x), model.score(x))
    assert (tp.inputs[0].shape, tp.input.shape, tp.output_shape) == ((None, 8),) * 2 + ((None, 4),)
    extra = tp.add_weight((2,), "ones", trainable=False, name="extra")
    assert tp.weights[0] is extra
    assert_close(tp.local_shards()["extra"], [np.ones(2, "float32")] * 2)
    assert len(model.weights) == len(tp.weights) - 1
    with pytest.raises(AttributeError, match="no attribute 'missing'"):
        _ = tp.missing


@pytest.mark.needs("keras_hub")
@pytest.mark.slow
def test_a_hub_model_is_fine_tuned_and_generates(tmp_path):
    import numpy as np
    from engine_models import assert_close, keras, numpy_weights, wrap

    from parity.frameworks.keras.hub import import_keras_hub

    hub = import_keras_hub()
    with numpy_weights():
        model = hub.models.GPT2CausalLM(hub.models.GPT2Backbone(20, 1, 2, 8, 16, 0.0, 6))
    ids = np.random.default_rng(0).integers(0, 20, (2, 6), "int32")
    x = {"token_ids": ids, "padding_mask": np.ones((2, 6), bool)}
    prompt = {**x, "padding_mask": np.arange(6) < [[2], [2]]}
    tp, results = wrap(model), []
    for each in (tp, model):
        each.compile(keras.optimizers.SGD(0.5), sampler=hub.samplers.TopKSampler(3, seed=1))
        logs = each.train_on_batch(x, np.roll(ids, -1, 1), return_dict=True)
        results.append([logs, each.generate(prompt, stop_token_ids=None)])
    assert_close(*results)
    assert tp.runtime.shards(tp.backbone.token_embedding.embeddings.value)[0].size == 80
    tp.save_to_preset(str(tmp_path))
    saved = keras.saving.deserialize_keras_object(json.loads((tmp_path / "task.json").read_text()))
    assert type(saved) is type(model)
    saved.backbone.load_weights(tmp_path / "model.weights.h5")
    assert_close(saved.get_weights(), tp.get_weights(), 0)
