"""`exact=True`: the outputs of one device, bit for bit."""

import pytest

pytestmark = pytest.mark.on_backends


def language_model():
    from engine_models import keras, layers, numpy_weights

    with numpy_weights():
        ids, table = keras.Input((6,), dtype="int32"), layers.ReversibleEmbedding(256, 128)
        x = table(ids)
        h = layers.LayerNormalization()(x)
        x = x + layers.MultiHeadAttention(4, 32)(h, h, use_causal_mask=True)
        x = x + layers.Dense(128)(layers.Dense(256, "gelu")(layers.RMSNormalization()(x)))
        return keras.Model(ids, table(x, reverse=True))


def wide():
    from engine_models import layers, stack

    return stack((64,), layers.Dense(256, "tanh", name="up"), layers.Dense(128, name="down"))


@pytest.mark.parametrize("ranks", [pytest.param((1, 2), marks=pytest.mark.slow), (4,)])
def test_logits_are_those_of_one_device_on_any_number_of_ranks(ranks):
    from engine_models import np, wrap

    model, ids = language_model(), np.random.default_rng(0).integers(256, size=(4, 6))
    expected = model.predict_on_batch(ids)
    for world_size in ranks:
        tp = wrap(model, world_size, exact=True)
        np.testing.assert_array_equal(tp.predict_on_batch(ids), expected)
        assert tp.plan.split_fraction > 0.1, tp.plan


@pytest.mark.on_backends("torch")
def test_pairs_do_not_give_those_bits():
    from engine_models import np, wrap

    model, ids = language_model(), np.random.default_rng(0).integers(256, size=(4, 6))
    assert (wrap(model, 4, exact=False).predict_on_batch(ids) != model.predict_on_batch(ids)).any()


@pytest.mark.on_backends("torch")
@pytest.mark.parametrize("filters", [24, 64])
def test_a_strided_input_takes_the_kernel_that_it_takes_on_one_device(filters):
    from engine_models import layers, normal, np, stack, wrap

    model, x = stack((4, 4, 24), layers.Conv2D(filters, 1, 2)), normal(8, 4, 4, 24)
    outputs = [each.predict_on_batch(x) for each in (wrap(model, exact=True), model)]
    np.testing.assert_array_equal(*outputs)


@pytest.mark.on_backends("tensorflow")
def test_a_second_shape_is_still_computed_in_shards():
    from engine_models import normal, np, wrap

    model, x = wide(), normal(12, 64)
    tp = wrap(model, exact=True)
    for each in (x[:8], x):
        np.testing.assert_array_equal(tp.predict_on_batch(each), model.predict_on_batch(each))
    assert not any("not known" in each.reason for each in tp.plan.placements), tp.plan


@pytest.mark.on_backends("jax")
def test_no_sum_of_the_forward_pass_is_split_in_training():
    """The backward pass has split cotangents, and XLA would spread those into the norms."""
    import jax
    from engine_models import np, wrap

    tp, ids = wrap(language_model(), exact=True), np.arange(24).reshape(4, 6)

    def loss(weights):
        return (tp.stateless_call(weights, [], ids)[0] ** 2).mean()

    program = jax.jit(jax.grad(loss)).lower([each.value for each in tp.weights]).compile()
    sums = [line for line in program.as_text().splitlines() if " all-reduce(" in line]
    assert sums and not any("normalization" in line for line in sums), sums


@pytest.mark.on_backends("torch")
@pytest.mark.parametrize("dtype", ["float32", "mixed_bfloat16"])
def test_a_layer_whose_shards_round_otherwise_is_computed_whole_and_the_plan_says_so(dtype):
    from unittest import mock

    import torch
    from engine_models import keras, layers, normal, np, stack, wrap

    matmul = keras.src.ops.matmul

    def by_width(x, kernel):
        """A backend whose kernel for 64 columns sums from the other end."""
        kernel = keras.ops.convert_to_tensor(kernel)
        if type(kernel) is not torch.Tensor and kernel.shape[1] == 256:
            return matmul(x, kernel)
        terms = x.float()[:, :, None] * kernel.float()
        terms = terms.flip(1) if kernel.shape[1] == 64 else terms
        return sum(terms.unbind(1)).to(x.dtype)

    up, down = (layers.Dense(n, name=name, dtype=dtype) for n, name in [(32, "up"), (128, "down")])
    model, x = stack((64,), up, down), normal(2, 64)
    tp = wrap(model, exact=True)
    with mock.patch.object(keras.src.ops, "matmul", by_width):
        np.testing.assert_array_equal(tp.predict_on_batch(x), model.predict_on_batch(x))
    plan = {each.name: each for each in tp.plan.placements}
    assert plan["up/kernel"].state == "split"
    assert plan["down/kernel"].state == "gathered"
    assert plan["down/kernel"].reason == "a shard rounds otherwise on inputs of shape (2, 32)"


@pytest.mark.on_backends("torch")
def test_code_that_reads_or_assigns_a_kernel_itself_gets_all_of_it():
    from engine_models import assert_close, keras, layers, normal, np, stack, wrap

    model, x = stack((64,), layers.SpectralNormalization(layers.Dense(64))), normal(4, 64)
    tp, before = wrap(model, exact=True), model.get_weights()
    outputs = [keras.ops.convert_to_numpy(each(x, training=True)) for each in (tp, model)]
    np.testing.assert_array_equal(*outputs)
    assert_close(tp.get_weights(), model.get_weights(), 0)
    assert not all(map(np.array_equal, before, model.get_weights()))
    assert any("read outside" in each.reason for each in tp.plan.placements)


@pytest.mark.on_backends("torch")
def test_an_exact_model_takes_lora_trains_and_saves(tmp_path):
    from engine_models import assert_close, keras, normal, np, wrap

    model, x, y = wide(), normal(8, 64), normal(8, 128)
    tp = wrap(model, exact=True)
    model.get_layer("up").enable_lora(2)
    for each in (tp, model):
        each.compile(keras.optimizers.SGD(0.1), "mse")
        each.train_on_batch(x, y)
    assert_close(tp.get_weights(), model.get_weights())
    assert tp.plan.exact and "LoRA" in str(tp.plan)
    np.testing.assert_array_equal(tp.predict_on_batch(x), tp.original_model.predict_on_batch(x))
    tp.save(tmp_path / "m.keras")
    assert_close(keras.saving.load_model(tmp_path / "m.keras")(x), tp(x))


@pytest.mark.on_backends("torch")
def test_the_default_is_exact_for_a_small_model_that_stays_split():
    from unittest import mock

    from engine_models import layers, mlp, stack, wrap

    from tensor_parallel_keras import plan_model

    model = wide()
    assert plan_model(model, 2).exact and "exact" in str(wrap(model, exact=None).plan)
    assert not plan_model(model, 2, exact=False).exact
    assert not plan_model(model, 2, layout={"up/kernel": [None, "model"]}).exact
    assert not plan_model(mlp(), 2).exact  # its shards are too narrow
    assert not plan_model(stack((4, 64), layers.LSTM(64)), 2).exact
    with mock.patch("tensor_parallel_keras.planning.planner.SMALL_MODEL", 1000):
        assert not plan_model(model, 2).exact and plan_model(model, 2, exact=True).exact

    by_row = plan_model(model, 2, layout={"down/kernel": ["model", None]}, exact=True)
    assert [each.state for each in by_row.placements[::2]] == ["split", "gathered"]
    with pytest.raises(TypeError, match="exact must be"):
        plan_model(model, 2, exact="yes")
    with pytest.raises(ValueError, match="no data axis"):
        wrap(model, None, mesh={"data": 2, "model": 2}, exact=True)
