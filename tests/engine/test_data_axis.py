"""A data axis beside the model axis. On torch it needs processes: see torch_replicas.py."""

import re

import pytest

MESH = {"data": 2, "model": 2}


@pytest.mark.on_backends("jax")
@pytest.mark.slow
def test_fit_on_uneven_batches_is_that_of_one_device():
    import numpy as np
    from engine_models import assert_close, keras, layers, normal, stack, wrap

    model = stack(
        (5,),
        layers.Embedding(12, 8, name="table"),
        layers.Conv1D(8, 2, groups=2),
        layers.BatchNormalization(),
        layers.Dropout(0.3),
        layers.Dense(4, activity_regularizer="l2"),
        dtype="int32",
    )
    x, y = np.random.default_rng(0).integers(0, 12, (7, 5)), normal(7, 4, 4)
    tp, histories = wrap(model, None, mesh=MESH), []
    for each in (tp, model):
        each.compile(keras.optimizers.SGD(0.1, 0.9, global_clipnorm=0.5), "mse")
        fit = each.fit(x, y, 4, sample_weight=normal(7, 4) ** 2, shuffle=False, verbose=0)
        histories.append(fit.history)
    assert_close(*histories)
    assert_close(tp.get_weights(), model.get_weights())
    halves = np.split(model.get_weights()[0], 2)
    assert_close(tp.local_shards()["table/embeddings"], halves * 2)


@pytest.mark.on_backends("jax")
@pytest.mark.parametrize("mesh", [MESH, {"model": 2, "data": 2}], ids=["data_first", "model_first"])
def test_each_device_computes_on_its_rows_and_its_columns(mesh):
    import jax
    import numpy as np
    from engine_models import assert_close, mlp, normal, wrap

    model, x = mlp(), normal(6, 8)
    tp = wrap(model, None, mesh=mesh)
    weights = [each.value for each in tp.trainable_variables]
    program = jax.jit(lambda w, x: tp.stateless_call(w, [], x)[0]).lower(weights, x).compile()
    products = re.findall(r"f32\[(\d+,\d+)\]\S* dot\(", program.as_text())
    assert sorted(products) == ["3,4", "3,8"]

    first = next(iter(mesh)) == "data"
    rows, columns = np.split(np.array(model(x)), 2), np.split(model.get_weights()[0], 2, axis=1)
    by_row, by_column = ([0, 0, 1, 1], [0, 1, 0, 1])[:: 1 if first else -1]
    assert_close(tp.runtime.shards(tp(x)), [rows[i] for i in by_row])
    assert_close(tp.local_shards()["up/kernel"], [columns[i] for i in by_column])


@pytest.mark.on_backends
def test_a_mesh_is_taken_or_refused_with_the_reason():
    from engine_models import keras, mlp, wrap

    model = mlp()
    assert wrap(model, None, mesh={"data": 1, "model": 2}).plan.world_size == 2
    for world_size, mesh, error, message in [
        (None, (2, 2), TypeError, "sizes by axis name"),
        (None, {"stage": 2}, ValueError, "no 'stage'"),
        (None, {"data": 0}, ValueError, "whole size of 1 or more"),
        (2, MESH, ValueError, "4 ranks, but world_size is 2"),
    ]:
        with pytest.raises(error, match=message):
            wrap(model, world_size, mesh=mesh)
    error, message = {
        "jax": (RuntimeError, "world_size=128, but jax has"),
        "tensorflow": (NotImplementedError, "On TensorFlow a mesh has one axis"),
        "torch": (ValueError, "torchrun --nproc-per-node 128"),
    }[keras.backend.backend()]
    with pytest.raises(error, match=message):
        wrap(model, None, mesh={"data": 64, "model": 2})
