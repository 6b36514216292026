import pytest


@pytest.mark.needs("keras_hub")
@pytest.mark.on_backends("torch")
@pytest.mark.parametrize("family", ["GPT2", "Llama3", "Gemma", "DistilBert"])
def test_a_backbone_of_two_blocks_is_right_in_few_collectives(family):
    from unittest import mock

    import keras
    import numpy as np
    import torch
    from torch_models import assert_close, wrap

    from parity.frameworks.keras.hub import import_keras_hub

    sizes = {
        "GPT2": (4, 16, 32),
        "Llama3": (4, 16, 32, 2),
        "Gemma": (4, 2, 16, 64, 4),
        "DistilBert": (4, 16, 32),
    }
    model = getattr(import_keras_hub().models, f"{family}Backbone")(50, 2, *sizes[family])
    tp = wrap(model, 2)
    random = np.random.default_rng(0)
    inputs = {
        "token_ids": random.integers(0, 50, (2, 6)),
        "padding_mask": np.arange(6) < [[6], [4]],
    }
    cotangent = keras.random.normal((2, 6, 16), stddev=0.01)

    def run(each):
        torch.manual_seed(0)
        output = each(inputs, training=True)
        weights = [weight.value for weight in each.trainable_weights]
        return [output, *torch.autograd.grad(output, weights, cotangent, materialize_grads=True)]

    mesh = tp.runtime.mesh
    with (
        mock.patch.object(mesh, "all_gather", wraps=mesh.all_gather) as gathers,
        mock.patch.object(mesh, "all_reduce", wraps=mesh.all_reduce) as sums,
    ):
        found = run(tp)
    assert_close(found, run(model))
    assert (sums.call_count, gathers.call_count) == (9, 0)
