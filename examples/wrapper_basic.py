"""Split a model over two devices, with TensorFlow imported beside Keras' jax backend.

Run: python examples/wrapper_basic.py
"""

import os

os.environ.setdefault("KERAS_BACKEND", "jax")

import keras
import numpy as np
import tensorflow as tf

from tensor_parallel_keras import TensorParallelKeras

keras.utils.set_random_seed(0)
model = keras.Sequential(
    [
        keras.Input((16, 64)),
        keras.layers.Dense(256, activation="relu", name="up"),
        keras.layers.Dense(64, name="down"),
    ]
)
tp = TensorParallelKeras(model=model, world_size=2)
print(tp.plan)

x, y = (tf.random.normal((8, 16, 64)).numpy() for _ in range(2))
np.testing.assert_allclose(tp(x), model(x), atol=1e-5)
np.testing.assert_allclose(tp.predict(x, verbose=0), model.predict(x, verbose=0), atol=1e-5)

for each in (model, tp):
    each.compile(optimizer=keras.optimizers.Adam(1e-3), loss="mse")
one, split = model.train_on_batch(x, y), tp.train_on_batch(x, y)
print(f"loss on one device {one:.6f}, on two {split:.6f}")
np.testing.assert_allclose(split, one, atol=1e-5)

expected = model.get_weights()  # first, since reading `original_model` overwrites them
for weight, reference in zip(tp.original_model.get_weights(), expected, strict=True):
    np.testing.assert_allclose(weight, reference, atol=1e-5)
print("agrees with one device within 1e-5")
