"""What each process of the torchrun test does."""

import contextlib
import os
import sys

from parity.processes.startup import start


def check_ranks_that_start_apart(rank):
    """Weights, dropout masks and the order of batches all come from the first rank."""
    import keras
    import numpy as np
    import torch
    from keras import layers
    from torch_models import stack, wrap

    keras.utils.set_random_seed(rank)
    model = stack((4,), layers.Dense(7), layers.Dense(3), layers.Dropout(0.5))
    tp = wrap(model, 2)
    tp.compile("adam", "mse", metrics=[keras.metrics.TruePositives(thresholds=0.0)])
    x, y = np.linspace(-1, 1, 48).reshape(12, 4), np.ones((12, 3))
    torch.manual_seed(rank)
    history = tp.fit(x, y, batch_size=5, epochs=2, verbose=0).history

    seen = [None, None]
    torch.distributed.all_gather_object(seen, (history, [w.tolist() for w in tp.get_weights()]))
    assert seen[0] == seen[1]
    # A count would double if the ranks were taken for data-parallel replicas.
    assert tp.evaluate(x, y, verbose=0)[1] == (tp.predict(x, verbose=0) > 0).sum()

    kernel = tp.weights[0].value
    assert isinstance(kernel, torch.distributed.tensor.DTensor)
    assert kernel.to_local().shape == [(4, 4), (4, 3)][rank]
    return tp.runtime


def check_cost_of_a_block():
    import keras
    from keras import layers
    from torch_models import Collectives, batch, wrap

    x = inputs = keras.Input((5, 8))
    h = layers.LayerNormalization()(x)
    x = x + layers.MultiHeadAttention(4, 2)(h, h)
    x = x + layers.Dense(8)(layers.Dense(16, "gelu")(layers.LayerNormalization()(x)))
    model = keras.Model(inputs, x)
    tp = wrap(model, 2)
    tp.compile("adam", "mse")
    data = tuple(map(keras.ops.convert_to_tensor, batch(model)))
    with Collectives() as log:
        tp.train_step(data)
    assert log.counts == {"all_reduce": 4}, log.counts


def check_files(rank, folder):
    """The first rank asks the other for each variable, and lets it go if it fails."""
    import keras
    import numpy as np
    import pytest
    from keras import layers
    from torch_models import stack, wrap

    def build():
        model = stack((40,), layers.Dense(33), layers.Dense(3))
        model.compile("adam", "mse")
        return model

    keras.utils.set_random_seed(rank)
    tp, resumed = wrap(build, 2), wrap(build, 2)
    x, y = np.linspace(-1, 1, 80).reshape(2, 40), np.ones((2, 3))
    tp.train_on_batch(x, y)
    with contextlib.nullcontext() if rank else pytest.raises(OSError):
        tp.save_weights(os.path.join(folder, "missing", "m.weights.h5"))
    tp.save_weights(path := os.path.join(folder, "m.weights.h5"))
    resumed.load_weights(path)
    for each in (tp, resumed):
        each.train_on_batch(x, y)
    np.testing.assert_equal(resumed.get_weights(), tp.get_weights())


def main():
    import pytest
    import torch
    from torch_models import MODELS, check_training, wrap
    from torch_operations import check_operations

    rank = int(os.environ["RANK"])
    runtime = check_ranks_that_start_apart(rank)
    check_files(rank, sys.argv[1])
    check_cost_of_a_block()
    check_operations(runtime.mesh, [(0, 0), (1, None), (None, 2), (2, 1)])
    for build in MODELS:
        check_training(build, 2)
    with pytest.raises(ValueError, match="the job has 2 processes"):
        wrap(MODELS[0](), 3)
    torch.distributed.destroy_process_group()
    print(f"rank {rank} passed")


if __name__ == "__main__":
    start("torch")
    main()
