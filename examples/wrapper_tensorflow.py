"""Split attention by heads on TensorFlow. Asking for another backend only draws a warning.

Run: python examples/wrapper_tensorflow.py
"""

import os

os.environ["KERAS_BACKEND"] = "tensorflow"

import keras
import numpy as np

from tensor_parallel_keras import TensorParallelKeras

keras.utils.set_random_seed(0)
inputs = keras.Input((10, 32))
hidden = keras.layers.MultiHeadAttention(num_heads=4, key_dim=32)(inputs, inputs)
model = keras.Model(inputs, keras.layers.Dense(16, activation="softmax")(hidden))
tp = TensorParallelKeras(model=model, world_size=2, distributed_backend="jax")

x = np.random.normal(size=(32, 10, 32)).astype("float32")
y = keras.utils.to_categorical(np.random.randint(16, size=(32, 10)), 16)
np.testing.assert_allclose(tp(x).numpy(), model(x).numpy(), atol=1e-5)
np.testing.assert_allclose(tp.predict(x, verbose=0), model.predict(x, verbose=0), atol=1e-5)

for each in (model, tp):
    each.compile(optimizer="adam", loss="categorical_crossentropy")
one, split = model.train_on_batch(x, y), tp.train_on_batch(x, y)
print(f"loss on one device {one:.6f}, on two {split:.6f}")
np.testing.assert_allclose(split, one, atol=1e-5)

expected = model.get_weights()  # first, since reading `original_model` overwrites them
for weight, reference in zip(tp.original_model.get_weights(), expected, strict=True):
    np.testing.assert_allclose(weight, reference, atol=1e-5)
print("agrees with one device within 1e-5")
