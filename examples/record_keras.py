"""Record the same Keras training on any two backends, then compare them.

KERAS_BACKEND=jax python examples/record_keras.py jax.safetensors
KERAS_BACKEND=tensorflow python examples/record_keras.py tensorflow.safetensors
parity compare jax.safetensors tensorflow.safetensors
"""

import sys

import keras
import numpy as np

import parity


def main(path):
    model = keras.Sequential(
        [keras.Input((8,)), keras.layers.Dense(16, "tanh", name="up"), keras.layers.Dense(4)]
    )
    model.compile(keras.optimizers.SGD(0.1), "mse")
    # Each backend draws its own random numbers, so NumPy draws the weights.
    rng = np.random.default_rng(0)
    x, y = (rng.standard_normal((16, width), "float32") for width in (8, 4))
    weights = [rng.standard_normal(each.shape, "float32") / 4 for each in model.weights]

    with parity.record(path) as trace:
        for _ in trace.runs():
            model.set_weights(trace.nudge(weights))
            inputs = trace.nudge(x)
            for step in (1, 2):
                trace.add("output", model(inputs), check="forward", step=step)
                model.train_on_batch(inputs, y)
                trace.add("up/kernel", model.get_layer("up").kernel, check="state", step=step)


if __name__ == "__main__":
    main(sys.argv[1])
