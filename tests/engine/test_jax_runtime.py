"""What XLA makes of a plan, read from the compiled program."""

import re

import pytest

pytestmark = pytest.mark.on_backends("jax")
COLLECTIVE = r"= (.*?) (all-\w+(?:-all)?|collective-permute|reduce-scatter)(?:-start)?\("


def forward_and_backward(model, x):
    """The compiled program for the outputs and all gradients, and its arguments."""
    import jax

    def run(weights, x):
        state = [v.value for v in model.non_trainable_variables]
        outputs, pull_back = jax.vjp(lambda w: model.stateless_call(w, state, x)[0], weights)
        return outputs, pull_back(jax.numpy.cos(outputs))

    arguments = [v.value for v in model.trainable_variables], x
    return jax.jit(run).lower(*arguments).compile(), arguments


@pytest.mark.needs("keras_hub")
@pytest.mark.parametrize("name", ["GPT2", "Llama3", "Gemma", "DistilBert"])
def test_a_two_block_backbone_takes_nine_all_reduces_and_its_share_of_memory(name):
    import numpy as np
    from engine_models import keras, numpy_weights, wrap

    from parity.frameworks.keras.hub import import_keras_hub

    options = {"vocabulary_size": 64, "num_layers": 2, "hidden_dim": 16, "intermediate_dim": 32}
    if name in ("GPT2", "DistilBert"):
        options.update(num_heads=4, max_sequence_length=8)
    else:
        options.update(num_query_heads=4, num_key_value_heads=2)
    if name == "Gemma":
        options.update(head_dim=4)
    with numpy_weights():
        tp = wrap(getattr(import_keras_hub().models, f"{name}Backbone")(**options))
    x = dict.fromkeys(["token_ids", "padding_mask"], np.ones((2, 6), "int32"))
    program, _ = forward_and_backward(tp, x)
    assert [kind for _, kind in re.findall(COLLECTIVE, program.as_text())] == ["all-reduce"] * 9

    tp.compile(keras.optimizers.Adam())
    tp.optimizer.build(tp.trainable_variables)
    variables = *tp.weights, *tp.optimizer.variables[2:]  # after the step count and the rate
    for rank in tp.runtime.ranks:
        held = sum(tp.runtime.shards(v.value)[rank].nbytes for v in variables)
        assert held == 3 * tp.plan.bytes_per_rank
    assert tp.plan.split_fraction > 0.9


@pytest.mark.parametrize("data_format", ["channels_last", "channels_first"])
def test_grouped_convolutions_are_right_and_gather_no_kernel(data_format):
    from engine_models import assert_close, layers, normal, stack, wrap

    options = {"padding": "same", "data_format": data_format}
    model = stack(
        (6, 6),
        layers.Conv1D(12, 5, groups=3, **options),  # each rank has a group and a half
        layers.DepthwiseConv1D(5, depth_multiplier=2, activation="softmax", **options),
        layers.SeparableConv1D(4, 5, depth_multiplier=2, activation="tanh", **options),
    )
    tp, x = wrap(model), normal(3, 6, 6)
    program, arguments = forward_and_backward(tp, x)
    reference, reference_arguments = forward_and_backward(model, x)
    assert_close(program(*arguments), reference(*reference_arguments))
    assert all(p.state == "split" for p in tp.plan.placements if "kernel" in p.name)
    moved = [shape for shape, _ in re.findall(COLLECTIVE, program.as_text())]
    assert moved and not any(re.search(r"\[(5|1,48),", shape) for shape in moved), moved


@pytest.mark.parametrize(
    ("width", "units", "layout"), [(4, 3, None), (3, 4, {".*/recurrent_kernel": ["model"]})]
)
@pytest.mark.parametrize(("kind", "gates"), [("SimpleRNN", 1), ("GRU", 3)])
def test_a_recurrent_kernel_split_by_row_is_not_gathered(kind, gates, width, units, layout):
    from engine_models import layers, normal, stack, wrap

    tp = wrap(stack((2, width), getattr(layers, kind)(units)), layout=layout)
    (split,) = (p for p in tp.plan.placements if p.state == "split")
    assert split.axis == 0
    # With so large a batch, XLA would rather move the weight than the activation.
    program, _ = forward_and_backward(tp, normal(64, 2, width))
    moved = [shape for shape, _ in re.findall(COLLECTIVE, program.as_text())]
    assert moved and not any(f"[4,{gates * units}]" in shape for shape in moved), moved


def test_a_kernel_that_xla_would_gather_is_declared_so():
    from engine_models import layers, stack

    from tensor_parallel_keras import plan_model

    plan = plan_model(stack((2, 6, 3), layers.ConvLSTM1D(4, 3)), 2)
    assert [p.state for p in plan.placements] == ["gathered", "split", "replicated"]
    for regularizer, state in (("orthogonal_regularizer", "gathered"), ("l2", "split")):
        plan = plan_model(stack((6,), layers.Dense(4, kernel_regularizer=regularizer)), 2)
        assert plan.placements[0].state == state


def test_later_steps_reuse_the_first_ones_program():
    from engine_models import keras, mlp, normal, wrap

    tp, x, y = wrap(mlp()), normal(4, 8), normal(4, 4)
    tp.compile(keras.optimizers.Adafactor(), "mse", metrics=["mae"])
    traces, compute_loss = [], tp.sharded_model.compute_loss
    tp.train_on_batch(x, y)
    tp.sharded_model.compute_loss = lambda *a, **k: traces.append(a) or compute_loss(*a, **k)
    for _ in range(2):
        tp.train_on_batch(x, y)
    assert not traces


def test_float64_weights_stay_float64():
    import numpy as np
    from engine_models import assert_close, layers, stack, wrap

    model = stack((8,), layers.Dense(4, dtype="float64"), dtype="float64")
    thirds = [np.full(weight.shape, 1 / 3) for weight in model.weights]
    model.set_weights(thirds)
    assert_close(wrap(model).get_weights(), thirds, 0)


def test_reading_a_split_weight_leaves_no_whole_copy_behind():
    from engine_models import mlp, wrap

    tp = wrap(mlp())
    tp.get_weights()
    assert tp.weights[0].value._npy_value is None


def test_shards_can_be_set_apart_and_devices_named():
    from engine_models import assert_close, mlp, wrap

    tp = wrap(mlp(), device_ids=["CPU:3", 1])
    assert [device.id for device in tp.runtime.mesh.devices] == [3, 1]
    bias = tp.weights[-1]
    first, second = tp.runtime.shards(bias.value)
    tp.runtime.set_shards(bias, [first, second + 1])
    assert_close(tp.local_shards()["down/bias"], [first, second + 1], 0)
    for options, message in [
        ({"device_ids": ["gpu:7", "cpu:0"]}, "no device 'gpu:7'"),
        ({"device_ids": [0, 0]}, "as many different devices"),
    ]:
        with pytest.raises(ValueError, match=message):
            wrap(mlp(), **options)
