"""A Keras script, which imports nothing of parity. Its arguments are words that choose its form."""

import contextlib
import os
import sys

FORM = set(sys.argv[1:])
os.environ["KERAS_BACKEND"] = next(each for each in ("jax", "tensorflow", "torch") if each in FORM)
os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2"

import keras  # noqa: E402
import numpy as np  # noqa: E402

scope = contextlib.nullcontext()
if "mirrored" in FORM:
    import tensorflow as tf

    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    scope = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope()
if "model-parallel" in FORM:
    layouts = keras.distribution.LayoutMap(keras.distribution.DeviceMesh((1, 2), ["data", "model"]))
    layouts[".*up/kernel"], layouts[".*down/kernel"] = (None, "model"), ("model", None)
    if "misspelt" in FORM:
        layouts = keras.distribution.LayoutMap(layouts.device_mesh)
        layouts[".*upp/kernel"] = (None, "model")
    keras.distribution.set_distribution(keras.distribution.ModelParallel(layout_map=layouts))

keras.utils.set_random_seed(0)
with scope:
    model = keras.Sequential(
        [
            keras.layers.Dense(32, "tanh", name="up"),
            keras.layers.Dropout(0.4 if "other-rate" in FORM else 0.2),
            keras.layers.Dense(8, name="down"),
        ]
    )
    optimizer = keras.optimizers.Adam(
        0.02 if "fast" in FORM else 0.01,
        global_clipnorm=0.1 if "clip" in FORM else None,
        gradient_accumulation_steps=2 if "accumulate" in FORM else None,
    )
    model.compile(optimizer, "mse")
x, y = np.random.default_rng(1).standard_normal((2, 64, 8), np.float32)
size = 4 if "accumulate" in FORM else 8
if "by-batch" in FORM:
    for start in range(0, len(x), size):
        model.train_on_batch(x[start : start + size], y[start : start + size])
else:
    model.fit(x, y, batch_size=size, epochs=3, shuffle=False)
