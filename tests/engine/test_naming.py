"""Repeated names: the engine numbers them as reports do, and still reads `same_1` in a layout."""

import pytest

import parity

COLUMN, ROW = [None, "model"], ["model", None]


def chain(*names):
    """Dense layers of these names, side by side in one model."""
    import keras

    class Chain(keras.Model):
        def __init__(self):
            super().__init__()
            self.parts = [keras.layers.Dense(4, use_bias=False, name=name) for name in names]

        def call(self, x):
            for part in self.parts:
                x = part(x)
            return x

    model = Chain()
    model(keras.ops.ones((2, 4)))
    return model


def chosen_by(pattern, model):
    from tensor_parallel_keras import plan_model

    placements = plan_model(model, 2, {pattern: []}).placements
    return [each.name for each in placements if each.state == "replicated"]


@pytest.mark.needs("jax")
def test_the_names_in_a_result_are_the_engines_and_work_in_a_layout():
    expected = ["pair/same/kernel", "pair/same~2/kernel", "pair/same_1/kernel"]
    expected += [name.replace("pair", "pair~2") for name in expected]
    expected = ["gain", "gain~2", *expected]

    def build(layout=None):
        import keras

        from tensor_parallel_keras import plan_model

        class Repeats(keras.Model):
            def __init__(self, parts, gains=0, **options):
                super().__init__(**options)
                self.gains = [self.add_weight((4,), "ones", name="gain") for _ in range(gains)]
                self.entry = keras.layers.InputLayer((4,), name="same")  # which takes no number
                self.parts = parts

            def call(self, x):
                for part in self.parts:
                    x = part(x)
                return x * sum(self.gains, 1.0)

        def pair():
            names = ("same", "same", "same_1")
            parts = [keras.layers.Dense(4, use_bias=False, name=name) for name in names]
            return Repeats(parts, name="pair")

        model = Repeats([pair(), pair()], gains=2)
        model(keras.ops.ones((2, 4)))
        assert [each.name for each in plan_model(model, 2).placements] == expected
        return parity.KerasModel(model, layout=layout)

    plan = parity.assert_parity(build, backend="jax", steps=1).plan
    assert [each.name for each in plan] == expected

    copied = {each.name: [] for each in plan if each.name.startswith("pair~2/")}
    plan = parity.assert_parity(lambda: build(copied), backend="jax", steps=1).plan
    whole = [each.name for each in plan if each.state == "replicated"]
    assert whole == ["gain", "gain~2", *copied]


@pytest.mark.on_backends
def test_a_layout_may_number_repeats_in_either_way():
    from engine_models import assert_close, axes, normal, wrap

    model = chain("same", "same", "same")
    expected = {"same/kernel": None, "same~2/kernel": 0, "same~3/kernel": 1}
    for second, third in [("same~2", "same~3"), ("same_1", "same_2"), ("same_1", "same~3")]:
        layout = {"same/kernel": [], f"{second}/kernel": ROW, f"{third}/kernel": COLUMN}
        tp = wrap(model, layout=layout)
        assert axes(tp.plan) == expected
    assert list(tp.local_shards()) == list(expected)
    assert_close(tp(normal(2, 4)), model(normal(2, 4)))


@pytest.mark.on_backends("jax")
def test_a_pattern_finds_the_weights_that_it_was_written_for():
    model = chain("same", "same", "same")
    first, second, third = "same/kernel", "same~2/kernel", "same~3/kernel"
    for pattern, expected in {
        r"\w+/kernel": [first, second, third],
        r"same_\d/.*": [second, third],
        r".*2/kernel": [third],
        r".*3/kernel": [third],
        r"(?!same_1).*": [first, third],
        r"(?!same~2).*": [first, third],
    }.items():
        assert chosen_by(pattern, model) == expected, pattern
    with pytest.raises(ValueError, match=r"matches no weight.*same~3/kernel"):
        chosen_by("same_3/kernel", model)


@pytest.mark.on_backends("jax")
def test_a_layer_that_is_called_same_1_keeps_that_name():
    model = chain("same", "same", "same_1")
    assert chosen_by("same_1/.*", model) == ["same_1/kernel"]
    assert chosen_by("same_1_1/.*", model) == ["same_1/kernel"]
    assert chosen_by("same~2/.*", model) == ["same~2/kernel"]
    assert chosen_by(r"\w+/kernel", model) == ["same/kernel", "same~2/kernel", "same_1/kernel"]
