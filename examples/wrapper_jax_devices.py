"""Choose the number of CPU devices yourself, and split an embedding by vocabulary over four.

Run: python examples/wrapper_jax_devices.py
"""

import os

os.environ["KERAS_BACKEND"] = "jax"

import jax

# jax reads this at its first operation, so it may come after the import.
os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=4"

import keras
import numpy as np

from tensor_parallel_keras import TensorParallelKeras

keras.utils.set_random_seed(0)
model = keras.Sequential(
    [
        keras.Input((10,), dtype="int32"),
        keras.layers.Embedding(1000, 64, name="table"),
        keras.layers.Dense(32, activation="relu"),
        keras.layers.Dense(16, activation="softmax"),
    ]
)
tp = TensorParallelKeras(model=model, device_ids=jax.devices("cpu"))
print("each rank's table:", [shard.shape for shard in tp.local_shards()["table/embeddings"]])

ids, labels = np.random.randint(1000, size=(32, 10)), np.random.randint(16, size=(32, 10))
np.testing.assert_allclose(tp(ids), model(ids), atol=1e-5)
np.testing.assert_allclose(tp.predict(ids, verbose=0), model.predict(ids, verbose=0), atol=1e-5)

for each in (model, tp):
    each.compile(optimizer="adam", loss="sparse_categorical_crossentropy")
one, split = model.train_on_batch(ids, labels), tp.train_on_batch(ids, labels)
print(f"loss on one device {one:.6f}, on {tp.world_size} {split:.6f}")
np.testing.assert_allclose(split, one, atol=1e-5)

expected = model.get_weights()  # first, since reading `original_model` overwrites them
for weight, reference in zip(tp.original_model.get_weights(), expected, strict=True):
    np.testing.assert_allclose(weight, reference, atol=1e-5)
print("agrees with one device within 1e-5")
