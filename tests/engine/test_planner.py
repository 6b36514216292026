"""What the planner decides. No test here runs a model on values."""

import pytest

pytestmark = pytest.mark.on_backends


def test_pairs_are_found_inside_a_subclassed_layer():
    from engine_models import Block, axes, layers, stack

    from tensor_parallel_keras import plan_model

    model = stack((None, 6), layers.Dense(16, name="stem"), Block(name="one"), Block(name="two"))
    found = axes(plan_model(model, 2))
    for block in ("one", "two"):
        kernels = {name: found[f"{block}/{name}/kernel"] for name in "abcdefg"}
        assert kernels == {"a": 0, "b": 0, "c": 0, "d": 1, "e": 0, "f": 1, "g": 1}
    assert found["stem/kernel"] == 0  # a row split, so that the residual stream is whole


def test_a_pair_reaches_through_norms_and_layers_that_keep_the_split():
    from engine_models import axes, layers, stack

    from tensor_parallel_keras import plan_model

    model = stack(
        (6, 6, 4),
        layers.Conv2D(8, 1, name="widen"),
        layers.BatchNormalization(name="norm"),
        layers.DepthwiseConv2D(3, name="depthwise"),
        layers.PReLU(shared_axes=[1, 2], name="prelu"),
        layers.Conv2D(4, 1, name="shrink"),
    )
    found = axes(plan_model(model, 2))
    assert [found[f"{name}/kernel"] for name in ("widen", "depthwise", "shrink")] == [3, 2, 2]
    assert (found["prelu/alpha"], found["norm/gamma"], found["shrink/bias"]) == (2, None, None)


def test_sizes_that_do_not_divide():
    from engine_models import attend, axes, layers, stack

    from tensor_parallel_keras import plan_model, runtimes

    odd = stack((8,), layers.Dense(13, name="odd"))
    assert axes(plan_model(odd, 2, even=True)) == {"odd/kernel": 0, "odd/bias": None}
    assert axes(plan_model(odd, 2))["odd/kernel"] == int(runtimes.current().Runtime.uneven)
    kernel = plan_model(odd, 3, even=True).placements[0]
    assert (kernel.state, "3 ranks" in kernel.reason) == ("replicated", True)

    table = stack((5,), layers.Embedding(51, 8, name="table"), dtype="int32")
    assert axes(plan_model(table, 2, even=True)) == {"table/embeddings": 1}

    found = axes(plan_model(attend(layers.GroupQueryAttention(4, 4, 1, name="a")), 2))
    names = ("query", "key", "value", "attention_output")
    assert [found[f"a/{name}/kernel"] for name in names] == [1, 0, 0, 0]


def test_names_are_unique_and_in_the_order_of_the_weights():
    from engine_models import keras, layers, stack

    from tensor_parallel_keras import plan_model

    class Twins(layers.Layer):
        def __init__(self):
            super().__init__(name="twins")
            self.both = [layers.Dense(4, name="same", use_bias=False) for _ in range(2)]

        def call(self, x):
            return self.both[1](self.both[0](x))

    model = stack((6,), keras.Sequential([Twins()], name="inner"))
    placements = plan_model(model, 2).placements
    assert [p.name for p in placements] == ["inner/twins/same/kernel", "inner/twins/same~2/kernel"]
    assert [p.shape for p in placements] == [tuple(w.shape) for w in model.weights]


def test_a_layout_overrides_the_plan_and_the_rest_follows():
    from engine_models import axes, mlp

    from tensor_parallel_keras import plan_model

    plan = plan_model(mlp(), 2, {"up/kernel": ["model", None]})
    assert axes(plan) == {"up/kernel": 0, "up/bias": None, "down/kernel": 1, "down/bias": 0}
    assert plan_model(mlp(), 2, {".*/kernel": []}).split_fraction == 0
    for layout, message in [
        ({"up/kernal": [None, "model"]}, "matches no weight.*up/kernel"),
        ({"kernel": [None, "model"]}, "matches no weight.*up/kernel, down/kernel"),
        ({"up/bias": [None, "model"]}, "has 2 axes"),
        ({"up/kernel": ["model", "model"]}, "splits 2 axes"),
        ({"up/kernel": "model"}, "must list"),
        ({"up/(": []}, "regular expression"),
        ({"up/kernel": [], ".*/kernel": ["model"]}, "contradicts"),
    ]:
        with pytest.raises(ValueError, match=message):
            plan_model(mlp(), 2, layout)
    with pytest.raises(ValueError, match="length, 4, among 8 ranks"):
        plan_model(mlp(), 8, {"down/bias": ["model"]})


def test_the_plan_as_a_table_in_bytes_and_as_a_layout_map():
    from engine_models import axes, keras, mlp

    from tensor_parallel_keras import plan_model

    model = mlp()
    plan = plan_model(model, 2)
    assert plan.split_fraction == 208 / 212
    assert (plan.total_bytes, plan.bytes_per_rank) == (4 * 212, 4 * (104 + 4))
    assert str(plan).splitlines()[1].split()[:4] == ["up/kernel", "8×16", "8×8", "split"]

    mesh = keras.distribution.DeviceMesh((1, 2), ("batch", "model"), ["cpu:0", "cpu:1"])
    layout_map = plan.to_layout_map(mesh)
    assert layout_map[model.weights[0].path].axes == (None, "model")
    assert axes(plan_model(model, 2, layout_map)) == axes(plan)
    with pytest.raises(ValueError, match="of size 4"):
        plan_model(model, 4).to_layout_map(mesh)


def test_what_cannot_be_planned_says_what_to_do():
    from engine_models import Tangled, keras, layers, mlp

    from tensor_parallel_keras import plan_model

    for unbuilt in (keras.Sequential([layers.Dense(2)]), Tangled(None)):
        with pytest.raises(ValueError, match=r"not built.*call it on one batch"):
            plan_model(unbuilt, 2)
    with pytest.raises(TypeError, match="Keras 3 model"):
        plan_model("model.keras", 2)
    with pytest.raises(ValueError, match="at least 1"):
        plan_model(mlp(), 0)

    quantised = mlp()
    quantised.get_layer("up").quantize("int8")
    with pytest.raises(ValueError, match=r"quantised \(int8\).*layout=\{'up/\.\*': \[\]\}"):
        plan_model(quantised, 2)
    assert plan_model(quantised, 2, {"up/.*": []}).split_fraction > 0


def test_a_model_that_cannot_be_traced_is_planned_in_parts():
    from engine_models import Block, axes, keras, numpy_weights

    from tensor_parallel_keras import plan_model

    class Demanding(keras.Model):
        def __init__(self):
            super().__init__()
            self.block = Block(name="block")

        def call(self, x, *, scale):
            return self.block(x) * scale

    model = Demanding()
    with numpy_weights():
        model(keras.KerasTensor((2, 3, 16)), scale=2.0)
    with pytest.warns(UserWarning, match="Could not trace"):
        assert axes(plan_model(model, 2))["block/e/kernel"] == 0


@pytest.mark.on_backends("jax")
def test_each_keras_layer_alone_is_mostly_split():
    from engine_models import attend, layers, stack

    from tensor_parallel_keras import plan_model

    models = [
        stack((8,), layers.Dense(32)),
        stack((32,), layers.Dense(32, lora_rank=2)),
        stack((5, 8), layers.EinsumDense("...d,de->...e", 8, bias_axes="e")),
        stack((5,), layers.ReversibleEmbedding(12, 8, tie_weights=False), dtype="int32"),
        stack((6, 3), layers.Conv1D(8, 3)),
        stack((6, 6, 4), layers.Conv2D(8, 3, groups=2)),
        stack((6, 6, 3), layers.Conv2DTranspose(8, 3)),
        stack((6, 4), layers.DepthwiseConv1D(3)),
        stack((6, 4), layers.SeparableConv1D(8, 3)),
        stack((6, 4), layers.PReLU()),
        stack((6, 3), layers.Bidirectional(layers.GRU(4))),
        stack((6, 3), layers.TimeDistributed(layers.Dense(4))),
        stack((2, 6, 4), layers.ConvLSTM1D(4, 3)),
        attend(layers.MultiHeadAttention(4, 4)),
    ]
    for model in models:
        assert plan_model(model, 4).split_fraction >= 0.9, model.layers[-1]


@pytest.mark.needs("keras_hub")
@pytest.mark.on_backends("torch")
def test_a_bank_is_split_by_expert_or_else_by_hidden_unit():
    from parity.frameworks.keras.hub import import_keras_hub
    from tensor_parallel_keras import plan_model

    hub = import_keras_hub().models
    for experts, expected in [(4, {"gate": 0, "output": 0}), (3, {"gate": 2, "output": 1})]:
        for model in (
            hub.MixtralBackbone(48, 1, 4, 16, 24, 2, experts),
            hub.QwenMoeBackbone(48, 1, 4, 2, 16, 24, 24, 24, experts, top_k=2),
        ):
            plan = plan_model(model, 2)
            found = {each.name.rpartition("/")[2]: each.axis for each in plan.placements}
            assert {n: found[f"expert_feedforward_{n}_dense"] for n in expected} == expected
            assert plan.split_fraction > 0.9
