"""The torch runtime on simulated ranks."""

import pytest

pytestmark = pytest.mark.on_backends("torch")


@pytest.mark.parametrize("world_size", [2, 5])
def test_operations_on_every_layout(world_size):
    import keras
    from torch_models import stack, wrap
    from torch_operations import check_operations

    check_operations(wrap(stack((2,), keras.layers.Dense(2)), world_size).runtime.mesh)


@pytest.mark.parametrize("world_size", [2, 3, 5])
def test_models_train_as_on_one_device(world_size):
    from torch_models import MODELS, check_training

    for build in MODELS:
        check_training(build, world_size)


@pytest.mark.parametrize("kind", ["conv2d", "conv3d", "conv_transpose2d", "conv_transpose3d"])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_shard_of_one_channel_trains_outside_float32(kind, axis):
    import keras
    import torch
    from torch_models import stack, wrap

    from tensor_parallel_keras.runtimes.torch.moves import pack, shards_of, whole
    from tensor_parallel_keras.runtimes.torch.tensor import Cut

    cut = Cut.even(wrap(stack((2,), keras.layers.Dense(2)), 2).runtime.mesh, axis, 3)
    rank, convolve = int(kind[-2]), getattr(torch.nn.functional, kind)
    x, kernel = (
        torch.randn(3, *[size] * rank, 3, dtype=torch.float64).movedim(-1, 1).requires_grad_()
        for size in (4, 2)
    )
    found, expected = (
        torch.autograd.grad(whole(convolve(x, each)).square().sum(), [x, kernel])
        for each in (pack(shards_of(kernel, cut), cut), kernel)
    )
    torch.testing.assert_close(found, expected)


def test_every_optimizer_keeps_its_slots_split():
    from functools import partial

    import keras
    from torch_models import check_training, stack

    from tensor_parallel_keras.runtimes.torch.tensor import SplitWeight

    def build():
        return stack((4,), keras.layers.Dense(7, "tanh"), keras.layers.Dense(3))

    def loss_scaled():
        return keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(clipnorm=0.1))

    def several():
        return keras.optimizers.MultiOptimizer(
            keras.optimizers.OptimizerMap(loss_scaled().inner_optimizer)
        )

    wrappers = {"LossScaleOptimizer", "MultiOptimizer", "Optimizer"}
    built_in = [
        partial(cls, weight_decay=0.1, global_clipnorm=0.5, use_ema=True)
        for name, cls in vars(keras.optimizers).items()
        if isinstance(cls, type) and issubclass(cls, keras.Optimizer) and name not in wrappers
    ]
    accumulating = partial(keras.optimizers.Adam, gradient_accumulation_steps=2, clipvalue=0.1)
    for optimizer in [*built_in, accumulating, loss_scaled, several]:
        tp = check_training(build, 3, optimizer, steps=3)
        slots = [slot for slot in tp.optimizer.variables if slot.shape == (4, 7)]
        assert slots, optimizer
        assert all(isinstance(slot.value, SplitWeight) for slot in slots), optimizer


def test_only_gathered_weights_are_gathered():
    from unittest import mock

    import keras
    from torch_models import MODELS, batch, wrap

    from tensor_parallel_keras.runtimes.torch.tensor import Cut

    for build in MODELS:
        model = build()
        tp = wrap(model, 2)
        tp.compile(keras.optimizers.Lamb(clipnorm=1.0), "mse")
        with mock.patch.object(Cut, "join", autospec=True, side_effect=Cut.join) as join:
            tp.train_on_batch(*batch(model))
        joined = {call.args[1].untyped_storage().data_ptr() for call in join.call_args_list}
        for placement, weight in zip(tp.plan.placements, tp.weights, strict=True):
            if placement.axis is not None:
                gathered = weight.value.shards[0].untyped_storage().data_ptr() in joined
                assert gathered == (placement.state == "gathered"), placement


def test_ordinary_models_and_other_wrappers_share_the_process():
    import keras
    import torch
    from torch_models import assert_close, batch, stack, wrap

    from tensor_parallel_keras import TensorParallelKeras

    model = stack((4,), keras.layers.Dense(7, "tanh"), keras.layers.Dense(3))
    with pytest.warns(UserWarning, match="no gain in speed"):
        two = TensorParallelKeras(model, 2)
    three = wrap(model, 3)
    x, y = batch(model)
    for each in (two, model, three):
        each.compile("adam", "mse")
        each.fit(x, y, epochs=2, verbose=0)
    assert not torch.distributed.is_initialized()
    assert_close(two.get_weights(), model.get_weights())
    assert_close(three.get_weights(), model.get_weights())

    two.weights[0].assign(three.weights[0] * 2)
    assert_close(two.get_weights()[:1], [model.get_weights()[0] * 2])
    assert [shard.shape for shard in two.runtime.shards(two.weights[0].value)] == [(4, 4), (4, 3)]


def test_a_hand_written_loop_with_a_torch_optimizer():
    import keras
    import torch
    from torch_models import assert_close, batch, stack, wrap

    model = stack((4,), keras.layers.Dense(7, "tanh"), keras.layers.Dense(3))
    tp = wrap(model, 2)
    x, _ = batch(model)
    for each in (model, tp):
        optimizer = torch.optim.Adam(each.parameters())
        for _ in range(2):
            optimizer.zero_grad()
            each(x).square().sum().backward()
            each(2 * x).sum().backward()
            torch.nn.utils.clip_grad_norm_(each.parameters(), 0.1)
            optimizer.step()
    assert_close(tp.get_weights(), model.get_weights())


def test_rematerialised_layers_get_their_gradients():
    import keras
    import torch
    from torch_models import assert_close, batch, sequences, wrap

    with keras.RematScope("full"):
        model = sequences()
    x, _ = batch(model)
    expected, found = (
        torch.autograd.grad(each(x).sum(), [weight.value for weight in each.trainable_weights])
        for each in (model, wrap(model, 2))
    )
    assert_close(found, expected)


def test_a_step_frees_its_tensors_without_the_garbage_collector():
    import gc

    from torch_models import batch, transformer, wrap

    from tensor_parallel_keras.runtimes.torch.tensor import SplitTensor

    def alive():
        return sum(type(thing) is SplitTensor for thing in gc.get_objects())

    model = transformer()
    tp = wrap(model, 2)
    tp.compile("adam", "mse")
    tp.train_on_batch(*batch(model))
    gc.disable()
    try:
        before = alive()
        tp.train_on_batch(*batch(model))
        assert alive() == before
    finally:
        gc.enable()


def test_torch_conveniences():
    import copy
    import pickle

    import keras
    import torch
    from torch_models import stack, wrap

    model = stack((4,), keras.layers.Dense(7))
    tp = wrap(model, 2)
    kernel = tp.weights[0].value
    for other in (copy.deepcopy(kernel), pickle.loads(pickle.dumps(kernel))):
        assert torch.equal(other, model.weights[0].value)
    assert tp.to(kernel.device).float() is tp
    with pytest.raises(RuntimeError, match="cannot be moved or cast"):
        tp.half()


def test_an_id_outside_the_vocabulary_fails_as_on_one_device():
    import keras
    import numpy as np
    from torch_models import stack, wrap

    tp = wrap(stack((1,), keras.layers.Embedding(6, 4)), 2)
    assert tp.plan.placements[0].axis == 0
    with pytest.raises(IndexError):
        tp(np.array([[6]]))


def test_a_device_of_another_kind_is_refused():
    from tensor_parallel_keras.runtimes.torch import Runtime

    with pytest.raises(ValueError, match="Keras computes on"):
        Runtime(2, ["meta:0", "meta:1"])
    with pytest.raises(ValueError, match="is not a device"):
        Runtime(2, ["first", "second"])
