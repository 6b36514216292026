"""Files are ordinary ones, and training resumes from them at another world size."""

import pytest

pytestmark = pytest.mark.on_backends


def test_training_resumes_from_both_kinds_of_file(tmp_path):
    from engine_models import assert_close, keras, mlp, normal, values, wrap

    def optimizer():
        return keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.1, 4))

    model, x, y = mlp(), normal(4, 8), normal(4, 4)
    before, tp = model.get_weights(), wrap(model)
    tp.compile(optimizer(), "mse", metrics=[keras.metrics.MeanAbsoluteError()])
    checkpoint = keras.callbacks.ModelCheckpoint(tmp_path / "model.keras")
    tp.fit(x, y, callbacks=[checkpoint], verbose=0)
    tp.save_weights(tmp_path / "model.weights.h5")
    assert_close(model.get_weights(), before, 0)

    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert type(loaded) is keras.Sequential
    state = [tp.runtime.fetch(v.value) for v in (*tp.weights, *tp.optimizer.variables)]
    assert_close(values([*loaded.weights, *loaded.optimizer.variables]), state, 0)

    rewrapped, reloaded = wrap(loaded, 4), wrap(mlp(), 4)
    reloaded.compile(optimizer(), "mse", metrics=["mae"])
    reloaded.load_weights(tmp_path / "model.weights.h5")
    logs = tp.train_on_batch(x, y)
    for resumed in (rewrapped, reloaded):
        assert resumed.runtime.shards(resumed.optimizer.variables[1].value)[0].shape == (8, 4)
        assert_close(resumed.train_on_batch(x, y), logs)
        assert_close(resumed.get_weights(), tp.get_weights())


def test_a_file_without_optimizer_state_loads_and_frozen_layers_are_saved_frozen(tmp_path):
    from engine_models import assert_close, keras, mlp, wrap

    source, tp = mlp(), wrap(mlp())
    source.save_weights(tmp_path / "plain.weights.h5")
    tp.get_layer("up").trainable = False
    tp.compile("adam", "mse")
    with pytest.warns(UserWarning, match="Skipping variable loading for optimizer"):
        tp.load_weights(tmp_path / "plain.weights.h5")
    assert_close(tp.get_weights(), source.get_weights(), 0)

    tp.save(tmp_path / "frozen.keras")
    loaded = keras.saving.load_model(tmp_path / "frozen.keras")
    assert [layer.trainable for layer in loaded.layers] == [False, True]
    assert len(loaded.optimizer.variables) == len(tp.optimizer.variables)
