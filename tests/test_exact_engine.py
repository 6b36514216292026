"""The engine `tensor-parallel-exact`, under which any gap in `forward` fails."""

import pytest
from judging import around, failing, judged


@pytest.mark.on_backends("torch")
def test_the_harness_fails_the_exact_engine_for_one_bit():
    import torch

    def plant(side, recipe):
        def one_bit_up(y):
            return y + (torch.nextafter(y.detach(), y.detach() + 1) - y.detach())

        around(side.inner.get_layer("down"), one_bit_up)

    def build():
        from keras import Input, Sequential, layers

        return Sequential([Input((16,)), layers.Dense(64, "tanh"), layers.Dense(32, name="down")])

    right = judged(build, engine="tensor-parallel-exact", steps=2)
    assert right.status == "pass" and right.split_fraction > 0.9, str(right)
    wrong = judged(build, plant, engine="tensor-parallel-exact")
    assert failing(wrong) == ["forward"] and wrong.first_divergence.layer == "down"
    assert judged(build, plant).status == "pass"
