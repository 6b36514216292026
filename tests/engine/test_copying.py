"""The wrapper works on a copy that behaves as the model does and shares nothing with it."""

import pytest

pytestmark = pytest.mark.on_backends


def test_a_tangled_model_trains_alike_and_is_left_alone():
    import numpy as np
    from engine_models import Tangled, assert_close, keras, normal, values, wrap

    ids, y = np.array([[0, 11, 5], [6, 5, 5]], "int32"), normal(2, 3, 12)
    model = Tangled(object())
    model(ids, training=True)  # moves the seed state on from its start
    before = values(model.variables)
    tp = wrap(model)
    assert [v.path for v in tp.variables] == [v.path for v in model.variables]
    assert [v.path for v in tp.trainable_variables] == [v.path for v in model.trainable_variables]

    tp.compile(keras.optimizers.SGD(1.0), "mse")
    loss = tp.train_on_batch(ids, y)
    assert_close(values(model.variables), before, 0)
    assert not model.compiled

    model.compile(keras.optimizers.SGD(1.0), "mse")
    assert_close(loss, model.train_on_batch(ids, y))
    assert_close([tp.runtime.fetch(v.value) for v in tp.variables], values(model.variables))


def test_code_that_names_a_layer_from_outside_uses_the_copys():
    from engine_models import assert_close, keras, layers, normal, stack

    from tensor_parallel_keras.copying import copy_model

    first = layers.Dense(4)

    class Tied(layers.Layer):
        def call(self, x):
            return x + first.bias

    script = {"ops": keras.ops, "kept": [first]}
    exec("def transposed(): return ops.transpose(kept[0].kernel)", script)
    untie = eval("lambda x: ops.matmul(x, transposed())", script)
    model = stack((6,), first, Tied(), layers.Lambda(untie, output_shape=(6,)))
    x = normal(2, 6)
    expected, copy = model(x), copy_model(model)
    model.set_weights([0 * weight for weight in model.get_weights()])
    assert_close(copy(x), expected, 0)


@pytest.mark.on_backends("jax")
def test_a_deep_graph_is_copied_with_its_config():
    from engine_models import keras, layers

    from tensor_parallel_keras.copying import copy_model

    x = inputs = keras.Input((4,))
    shared = layers.Dense(4)
    for _ in range(150):
        x = shared(x) + 1
    model = keras.Model(inputs, x)
    assert copy_model(model).get_config() == model.get_config()


@pytest.mark.on_backends("torch")
def test_a_wrapped_torch_module_is_copied_with_its_parameters_and_buffers():
    import torch
    from engine_models import assert_trains_alike, layers, normal, stack

    module = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
    model = stack((6,), layers.Dense(4), layers.TorchModuleWrapper(module))
    before = int(module[1].num_batches_tracked)
    assert_trains_alike(model, normal(8, 6), normal(8, 4), steps=2, loss="mse")
    assert int(module[1].num_batches_tracked) <= before + 3  # its own steps, and one to build
