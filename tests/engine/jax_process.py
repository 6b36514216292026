"""One process of test_jax_distributed.py. Arguments: port, process index, folder."""

import sys
from pathlib import Path

sys.modules["tensorflow"] = None  # Keras would spend seconds importing it

import jax  # noqa: E402
import numpy as np  # noqa: E402
from engine_models import assert_close, keras, layers, normal, stack, wrap  # noqa: E402

port, index, folder = sys.argv[1], int(sys.argv[2]), Path(sys.argv[3])
address = f"127.0.0.1:{port}"
jax.distributed.initialize(address, 2, index, coordinator_bind_address=address)


def build(seed):
    keras.utils.set_random_seed(seed)
    return stack((8,), layers.Dense(16, name="up"), layers.Dropout(0.2))


def fit(model, seed):
    model.compile(keras.optimizers.Adam(0.01), "mse", steps_per_execution=2)
    np.random.seed(seed)
    return model.fit(x, y, batch_size=4, verbose=0).history


# Each process draws its own weights and its own order of batches, and the first one's must win.
x, y = normal(12, 8), normal(12, 16)
tp, reference = wrap(build(index), 4), build(0)
assert tp.runtime.ranks == (2 * index, 2 * index + 1)
mine = np.split(reference.get_weights()[0], 4, axis=1)[2 * index : 2 * index + 2]
assert_close(tp.local_shards()["up/kernel"], mine, 0)
assert_close(tp(x), reference(x))

assert_close(fit(tp, index), fit(reference, 0))
assert_close(tp.get_weights(), reference.get_weights())
assert_close(tp.predict(x, verbose=0), reference(x))

tp.save_weights(folder / "both.weights.h5")
tp.set_weights([0 * weight for weight in reference.get_weights()])
tp.load_weights(folder / "both.weights.h5")
assert_close(tp.original_model.get_weights(), reference.get_weights())
print("agreed")
