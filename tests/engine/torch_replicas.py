"""What each of four processes does on a mesh of two replicas."""

import os
import sys
import warnings

from parity.processes.startup import start

MESH = {"data": 2, "model": 2}


def check_fit_on_uneven_batches(mesh):
    """Batches of 5, 5 and 1, with masks and sample weights, against steps on one device."""
    import keras
    import numpy as np
    import torch
    from torch_models import assert_close, transformer, wrap

    keras.utils.set_random_seed(0)
    model, random = transformer(), np.random.default_rng(0)
    x = random.integers(1, 13, (11, 6)) * (np.arange(6) < random.integers(1, 7, (11, 1)))
    y, weights = random.integers(0, 13, (11, 6)), random.random((11, 6), "float32")
    tp, loss = wrap(model, None, mesh=mesh), keras.losses.SparseCategoricalCrossentropy(True)
    for each in (tp, model):
        optimizer = keras.optimizers.SGD(0.1, 0.9, global_clipnorm=0.5)
        each.compile(optimizer, loss, weighted_metrics=["sparse_categorical_accuracy"])
    torch.manual_seed(0)
    found = tp.fit(x, y, 5, sample_weight=weights, shuffle=False, verbose=0).history

    torch.manual_seed(0)
    torch.empty((), dtype=torch.int64).random_()  # as each of fit's two loaders does
    torch.empty((), dtype=torch.int64).random_()
    for rows in (slice(0, 5), slice(5, 10), slice(10, 11)):
        model.train_step([keras.ops.convert_to_tensor(each[rows]) for each in (x, y, weights)])
    assert_close(tp.get_weights(), model.get_weights())
    expected = [model.metrics[0].result(), *model.metrics[1].result().values()]
    assert_close([each[0] for each in found.values()], expected)
    return tp


def check_layers_that_need_the_batch():
    import keras
    import torch
    from keras import layers, ops
    from torch_models import check_training, stack

    class Gated(layers.Layer):
        """Its gate starts at zero, so at first no value shows that it mixes rows."""

        def build(self, shape):
            self.gate = self.add_weight(initializer="zeros")

        def call(self, x):
            return x + self.gate * ops.mean(x, 0)

    class Penalty(layers.Layer):
        def call(self, x):
            self.add_loss(ops.sum(x**2, -1) / 100)
            return x

    class Prior(layers.Layer):
        """Here and below no operation goes across the rows, but their number counts."""

        def build(self, shape):
            self.shift = self.add_weight(initializer="ones")

        def call(self, x):
            self.add_loss(self.shift**2 / len(x))
            return x + self.shift

    class Counter(layers.Layer):
        def build(self, shape):
            self.seen = self.add_weight(initializer="zeros", trainable=False)

        def call(self, x, training=False):
            if training:
                self.seen.assign_add(len(x))
            return x

    class Late(layers.Layer):
        """It mixes rows from its second step on."""

        def build(self, shape):
            self.step = self.add_weight(initializer="zeros", trainable=False)

        def call(self, x, training=False):
            if training:
                self.step.assign_add(1)
            return ops.cond(self.step > 1, lambda: x - ops.mean(x, 0), lambda: x)

    def build():
        with keras.RematScope():
            recomputed = stack((6,), layers.Dense(6), layers.BatchNormalization())
        return stack(
            (4,),
            layers.Dense(6, name="first"),
            layers.RepeatVector(2),
            layers.SimpleRNN(6, name="loop"),
            Gated(name="gated"),
            layers.Lambda(lambda x: x / ops.shape(x)[0], name="size"),
            layers.Dense(6, activity_regularizer="l2", name="active"),
            Penalty(name="penalty"),
            Prior(name="prior"),
            Counter(name="counter"),
            keras.Sequential([keras.Input((6,)), recomputed], name="outer"),
            layers.TorchModuleWrapper(torch.nn.Linear(6, 6), output_shape=(None, 6)),
            Late(name="late"),
            layers.Dense(3, kernel_regularizer="l2"),
        )

    tp = check_training(build, None, mesh=MESH)
    rows, first = [], tp.get_layer("first")
    first.register_forward_hook(lambda layer, args, output: rows.append(len(output)))
    tp(torch.ones(7, 4), training=True)
    assert rows[-1] == 4 - torch.distributed.get_rank() // 2
    whole = tp.runtime.batches.whole
    assert {"gated", "size", "active", "penalty", "prior", "counter", "late"} < whole.keys()
    assert "loop" not in whole


def check_a_model_that_changes_after_its_trial():
    import keras
    import pytest
    import torch
    from torch_models import assert_close, wrap

    class Centred(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense, self.centre, self.keep = keras.layers.Dense(4), False, False

        def call(self, x):
            y = self.dense(x)
            self.kept = y if self.keep else None
            return y - self.centre * y.mean(0) if self.centre else y

    keras.utils.set_random_seed(0)
    model, x = Centred(), torch.linspace(-1, 1, 16).reshape(4, 4) ** 3
    model(x)
    tp = wrap(model, None, mesh=MESH)
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert_close([tp(x)], [model(x)])
    for name, reason in [("centre", "`mean` across the batch"), ("keep", "keeps a tensor")]:
        setattr(model, name, True)
        with pytest.warns(UserWarning, match=reason):
            assert_close([tp(x)], [model(x)])


def main():
    import keras
    import torch
    from torch_models import assert_close, check_training, convolutions, sequences

    rank = int(os.environ["RANK"])
    tp = check_fit_on_uneven_batches({"model": 2, "data": 2})
    table = tp.local_shards()[tp.plan.placements[0].name]
    assert [shard.size for shard in table] in ([[56], [48]][rank // 2], [52])
    tp.save(path := os.path.join(sys.argv[1], "model.keras"))
    assert_close(keras.saving.load_model(path).get_weights(), tp.get_weights())
    for build in (convolutions, sequences):
        assert "" not in check_training(build, None, mesh=MESH).runtime.batches.whole
    check_layers_that_need_the_batch()
    check_a_model_that_changes_after_its_trial()
    torch.distributed.destroy_process_group()
    print(f"rank {rank} passed")


if __name__ == "__main__":
    start("torch")
    main()
