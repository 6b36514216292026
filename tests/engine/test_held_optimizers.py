"""A model that holds optimizers of its own, as a GAN does."""

import pytest

pytestmark = pytest.mark.on_backends("tensorflow", "torch")


def train(model):
    from own_step_models import rows

    return model.fit(rows(), batch_size=8, shuffle=False, verbose=0).history["g_loss"]


def test_a_gan_goes_on_from_its_state_with_split_slots_and_saves_them(tmp_path):
    from engine_models import assert_close, values, wrap
    from own_step_models import gan

    model, resumed = gan(seed=1), gan(seed=1)
    train(model)
    tp = wrap(model)
    model.g_optimizer.learning_rate = 0.3
    assert_close(train(tp), train(model))
    assert_close(tp.get_weights(), model.get_weights())
    slot = tp.d_optimizer.variables[2]
    assert [each.shape for each in tp.runtime.shards(slot.value)] == [(12, 8)] * 2

    tp.save_weights(tmp_path / "gan.weights.h5")
    resumed.d_optimizer.build(resumed.critic.trainable_weights)
    resumed.g_optimizer.build(resumed.generator.trainable_weights)
    resumed.load_weights(tmp_path / "gan.weights.h5")
    assert_close(values(resumed.d_optimizer.variables), values(model.d_optimizer.variables))


@pytest.mark.on_backends("torch")
@pytest.mark.parametrize("compiled", ["wrapper", "original"])
def test_a_gan_may_be_compiled_after_wrapping(compiled):
    from engine_models import assert_close, keras, wrap
    from own_step_models import Gan

    model = Gan(seed=1)
    tp = wrap(model)
    for each in (model, tp) if compiled == "wrapper" else (model,):
        each.compile(keras.optimizers.Adam(0.01), keras.optimizers.Adam(0.02))
    assert_close(train(tp), train(model))
    assert_close(tp.get_weights(), model.get_weights())
    assert tp.runtime.shards(tp.g_optimizer.variables[2].value)[0].shape == (4, 8)


@pytest.mark.on_backends("torch")
def test_a_torch_optimizer_is_refused():
    import torch
    from engine_models import wrap
    from own_step_models import gan

    model = gan()
    model.g_optimizer = torch.optim.SGD(model.generator.parameters())
    with pytest.raises(NotImplementedError, match="torch optimizer"):
        train(wrap(model))
