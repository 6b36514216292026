"""Keras models that are defined by their `train_step`: a VAE, a GAN, and the guides' others."""

import pytest
from judging import around, failing, judged

pytestmark = pytest.mark.on_backends
stateful = pytest.mark.on_backends("tensorflow", "torch")  # jax's steps have one optimizer


def subject(name):
    def build():
        from engine import own_step_models

        import parity

        return parity.KerasModel(getattr(own_step_models, name)(), x=own_step_models.rows())

    return build


def test_a_wrong_layer_in_a_model_with_no_call_is_found():
    def plant(side, recipe):
        around(side.inner.decoder.get_layer("up"), lambda y: y * 1.0001)

    result = judged(subject("vae"), plant)
    assert (result.first_divergence.check, result.first_divergence.layer) == (
        "forward",
        "decoder/up",
    )
    rows = {(row.check, row.name): row.status for row in result.tensors}
    assert rows["forward", "encoder/down"] == "pass"
    assert "inconclusive" not in result.checks.values()
    assert rows["gradient", "decoder/down/kernel"] == "fail"


@pytest.mark.slow
def test_a_right_model_with_no_call_passes():
    result = judged(subject("vae"), steps=2, checkpoint=True)
    assert result.status == "pass", str(result)


@stateful
def test_a_gan_passes_with_the_slots_of_both_optimizers():
    result = judged(subject("gan"), steps=2)
    assert result.status == "pass", str(result)
    names = {row.name for row in result.tensors if row.check == "state"}
    assert "critic/up/kernel:velocity (d_optimizer)" in names
    assert "generator/up/kernel:momentum (g_optimizer)" in names


@pytest.mark.on_backends("torch")
def test_a_fault_in_the_second_optimizer_fails_the_update():
    def plant(side, recipe):
        side.inner.g_optimizer.clipvalue = 1e-3

    result = judged(subject("gan"), plant)
    assert failing(result) == ["update", "state"]
    assert result.first_divergence.layer.startswith("generator/")


@pytest.mark.on_backends("torch")
def test_a_step_that_unpacks_a_pair_is_given_drawn_targets():
    def build():
        import keras
        from engine.own_step_models import descend, network

        class Pairs(keras.Model):
            def train_step(self, data):
                x, y = data
                weights = self.trainable_weights
                return {"loss": descend(self.optimizer, weights, lambda: error(self(x), y))}

        inputs, error = keras.Input((12,)), keras.losses.MeanSquaredError()
        return Pairs(inputs, network("body", 12, 4)(inputs))

    result = judged(build)
    assert result.status == "pass", str(result)
    assert any(row.name == "output" for row in result.tensors)


@pytest.mark.on_backends("torch")
def test_an_engine_that_cannot_run_such_a_step_is_a_skip():
    from parity.core.errors import Skip

    with pytest.raises(Skip, match="defined by its train_step"):
        judged(subject("vae"), engine="jit")


@pytest.mark.on_backends("torch")
@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_model_whose_compile_takes_other_arguments_stays_as_it_was_compiled(accumulate):
    def build():
        import keras

        class Distiller(keras.Model):
            def compile(self, optimizer, alpha):
                super().compile(optimizer=optimizer)
                self.alpha = alpha

            def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
                return self.alpha * keras.ops.mean(keras.ops.square(y_pred - y))

        inputs = keras.Input((12,))
        model = Distiller(inputs, keras.layers.Dense(4)(inputs))
        model.compile(keras.optimizers.SGD(0.1), alpha=0.5)
        return model

    result = judged(build, accumulate=accumulate)
    assert result.status == "pass", str(result)
