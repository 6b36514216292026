"""A model is wrapped, saved and loaded without a second whole copy, or without a first."""

import sys

import pytest


@pytest.mark.on_backends
def test_a_function_gives_the_model_that_it_builds():
    from engine_models import Tangled, assert_close, keras, layers, normal, values, wrap

    ids, y = abs(normal(2, 3)).astype("int32"), normal(2, 3, 12)

    def build():
        keras.utils.set_random_seed(3)
        inner = Tangled(object())
        inner(ids)
        model = keras.Sequential([keras.Input((3,), dtype="int32"), inner, layers.Dense(128)])
        model.add(last := layers.Dense(12))
        last.kernel.assign(last.kernel * 2)
        return model

    tp, plain = wrap(build), build()
    assert_close(values(tp.original_model.variables), values(plain.variables), 0)
    for each in (tp, plain):
        each.compile(keras.optimizers.SGD(0.1), "mse")
    assert_close(tp.train_on_batch(ids, y), plain.train_on_batch(ids, y))
    assert_close(tp.original_model.get_weights(), plain.get_weights())
    with pytest.raises(TypeError, match="must return a Keras 3 model, not NoneType"):
        wrap(lambda: None)


@pytest.mark.on_backends
def test_the_wrapper_outlives_the_originals_values(backend):
    from engine_models import assert_close, keras, mlp, normal, wrap

    model, x = mlp(), normal(4, 8)
    tp, expected = wrap(model), keras.ops.convert_to_numpy(model(x))
    for weight in model.weights:
        if backend == "jax":
            weight.value.delete()
        elif backend == "torch":
            weight.value.detach().fill_(float("nan"))
        else:
            weight.value.assign_add(float("nan") * weight.value)
    assert_close(tp.predict_on_batch(x), expected)


@pytest.mark.on_backends
def test_a_file_that_does_not_fit_changes_nothing_unless_mismatches_are_skipped(tmp_path):
    from engine_models import assert_close, layers, mlp, stack, wrap

    source, tp = stack((8,), layers.Dense(16), layers.Dense(5)), wrap(mlp())
    source.save_weights(path := tmp_path / "other.weights.h5")
    before = tp.get_weights()
    with pytest.raises(ValueError, match="1 objects could not be loaded"):
        tp.load_weights(path)
    assert_close(tp.get_weights(), before, 0)
    with pytest.warns(UserWarning, match="1 objects could not be loaded") as caught:
        tp.load_weights(path, skip_mismatch=True)
    assert len([each for each in caught if "could not be loaded" in str(each.message)]) == 1
    assert_close(tp.get_weights(), [*source.get_weights()[:2], *before[2:]], 0)

    tp.save_weights(tmp_path / "parts.weights.json", max_shard_size=6e-7)
    tp.save(tmp_path / "all.keras")
    for name in ("parts.weights.json", "all.keras"):
        other = wrap(mlp())
        other.load_weights(tmp_path / name)
        assert_close(other.get_weights(), tp.get_weights(), 0)


@pytest.mark.on_backends
def test_what_a_layer_derives_from_loaded_weights_is_renewed(tmp_path):
    from engine_models import assert_close, layers, normal, stack, wrap

    source, model = (stack((8,), layers.Normalization(), layers.Dense(4)) for _ in range(2))
    source.layers[0].adapt(x := 3 + normal(4, 8))
    source.save_weights(tmp_path / "adapted.weights.h5")
    tp = wrap(model)
    tp.load_weights(tmp_path / "adapted.weights.h5")
    assert_close(tp.predict_on_batch(x), source(x))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.on_backends("torch")
def test_no_step_from_building_to_resuming_holds_a_whole_copy(tmp_path):
    """Simulated ranks hold all shards between them, so those count as one model."""
    import gc
    import re
    from pathlib import Path

    from engine_models import assert_close, keras, layers, wrap

    def resident(field):
        return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    def growth(step):
        """The most that it adds to the process, in models."""
        gc.collect()
        Path("/proc/self/clear_refs").write_text("5")  # starts the peak anew
        before, result = resident("VmRSS"), step()
        return (resident("VmHWM") - before) / (48 * 512 * 512 * 4), result

    def build():
        stack = [layers.Dense(512, use_bias=False) for _ in range(48)]
        return keras.Sequential([keras.Input((512,)), *stack])

    wrap(lambda: keras.Sequential([keras.Input((8,)), layers.Dense(8), layers.Dense(8)]))  # imports
    wrapping, tp = growth(lambda: wrap(build))
    assert wrapping < 1.3
    tp.compile(keras.optimizers.SGD(momentum=0.9), "mse")
    assert growth(lambda: tp.optimizer.build(tp.trainable_variables))[0] < 1.3
    assert growth(lambda: tp.save_weights(tmp_path / "m.weights.h5"))[0] < 0.6
    assert growth(lambda: tp.load_weights(tmp_path / "m.weights.h5"))[0] < 0.6
    assert growth(lambda: tp.save(tmp_path / "m.keras"))[0] < 0.6
    resuming, resumed = growth(lambda: wrap(lambda: keras.saving.load_model(tmp_path / "m.keras")))
    assert resuming < 2.8  # the weights and their slots
    assert_close(resumed.get_weights(), tp.get_weights(), 0)
