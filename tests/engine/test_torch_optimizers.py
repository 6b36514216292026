import pytest


@pytest.mark.on_backends("torch")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Adam", {}),
        ("AdamW", {"amsgrad": True}),
        ("SGD", {}),
        ("SGD", {"momentum": 0.9}),
        ("SGD", {"momentum": 0.9, "nesterov": True}),
    ],
)
def test_the_step_in_blocks_is_keras_own_to_the_bit(name, options):
    from unittest import mock

    import torch
    from engine_models import assert_close, keras, layers, normal, stack, values, wrap

    model = stack((320,), layers.Dense(448), layers.Dense(64))  # shards of more than one block
    tp = wrap(model)
    for each in (tp, model):
        each.compile(getattr(keras.optimizers, name)(0.1, **options), "mse")
    for step, scale in enumerate((1, 0.01, 3)):
        gradients = [scale * torch.tensor(normal(*w.shape, seed=step)) for w in model.weights]
        model.optimizer.apply(gradients, model.weights)
        with mock.patch.object(torch, "_foreach_mul", side_effect=AssertionError):
            tp.optimizer.apply(gradients, tp.weights)
    ours, theirs = (values([*each.weights, *each.optimizer.variables]) for each in (tp, model))
    assert_close(ours, theirs, 0)
