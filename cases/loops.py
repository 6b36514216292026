"""Custom training loops over a distributed dataset, with `tf.function` in three places."""

import numpy as np
import pytest
from hypothesis import strategies as st

import parity

NESTINGS = ("step", "run", "model")
"""What is inside `tf.function`: the replica's step, `strategy.run`, or the model as well."""

loop = {"op": "CustomLoop", "backend": "tensorflow", "engine": "pair"}


def per_replica_gradients(f, x, weights, batch_size, replicas, nesting):
    """For each batch of `x`, the gradients of sum(f(x, *weights)) by it and by the weights.

    Each replica's input gradient is laid after the last one's. The weights' are summed.
    """
    import tensorflow as tf

    if tf.inside_function():  # as under `--mode compiled`, where tracing the loop would never end
        pytest.skip("a Python loop over a dataset cannot be compiled whole")
    devices = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")
    strategy = tf.distribute.MirroredStrategy(devices[:replicas])
    with strategy.scope():
        variables = [tf.Variable(each) for each in weights]

    def forward(rows):
        return f(rows, *variables)

    model = tf.function(forward) if nesting == "model" else forward

    def step(rows):
        with tf.GradientTape() as tape:
            tape.watch(rows)
            loss = tf.reduce_sum(model(rows))
        return tape.gradient(loss, [rows, *variables])

    replica_step = tf.function(step) if nesting == "step" else step

    def run(batch):
        return strategy.run(replica_step, args=(batch,))

    distributed_step = run if nesting == "step" else tf.function(run)
    dataset = tf.data.Dataset.from_tensor_slices(x).batch(batch_size)
    for batch in strategy.experimental_distribute_dataset(dataset):
        gradients = distributed_step(batch)
        by_replica = [strategy.experimental_local_results(each) for each in gradients]
        complete = [all(part is not None for part in parts) for parts in by_replica]
        yield [
            tf.concat(by_replica[0], axis=0) if complete[0] else None,
            *(
                strategy.reduce("SUM", each, axis=None) if whole else None
                for each, whole in zip(gradients[1:], complete[1:], strict=True)
            ),
        ]


def dense_loop(nesting, samples, batch_size):
    import tensorflow as tf

    def f(x, kernel):
        return tf.tanh(x @ kernel) ** 2

    def named(batches):
        return {
            f"batch {index}/{name} gradient": gradient
            for index, gradients in enumerate(batches)
            for name, gradient in zip(("input", "kernel"), gradients, strict=True)
        }

    def on_one_device(x, kernel):
        with tf.GradientTape() as tape:
            tape.watch([x, kernel])
            loss = tf.reduce_sum(f(x, kernel))
        return tape.gradient(loss, [x, kernel])

    def reference(t):
        starts = range(0, samples, batch_size)
        return named(on_one_device(t["x"][at : at + batch_size], t["kernel"]) for at in starts)

    def candidate(t, world):
        weights = [t["kernel"]]
        return named(per_replica_gradients(f, t["x"], weights, batch_size, world.size, nesting))

    rng = np.random.default_rng(0)
    tensors = {"x": rng.standard_normal((samples, 8)), "kernel": rng.standard_normal((8, 8)) / 3}
    return parity.Pair(tensors, reference, candidate)


# In the example the first batch is uneven, and the last leaves a replica with nothing.
sizes = {
    "samples": st.integers(1, 24),
    "batch_size": st.integers(1, 12),
    "examples": [{"samples": 6, "batch_size": 5}],
}


@parity.case(**loop, **sizes)
def step_in_function(samples=16, batch_size=8):
    return dense_loop("step", samples, batch_size)


@parity.case(**loop, **sizes)
def run_in_function(samples=16, batch_size=8):
    return dense_loop("run", samples, batch_size)


@parity.case(**loop, **sizes)
def model_in_nested_function(samples=16, batch_size=8):
    return dense_loop("model", samples, batch_size)


@parity.case(
    **loop, nesting=st.sampled_from(NESTINGS), examples=[{"nesting": "step"}, {"nesting": "model"}]
)
def squares(nesting="run"):
    """x² on 5, 6, 7, 8 in batches of two, against gradients that are written out."""
    import tensorflow as tf

    def reference(t):
        gradients = tf.constant([[10, 12], [14, 16]], t["x"].dtype)
        return {"batch 0": gradients[0], "batch 1": gradients[1]}

    def candidate(t, world):
        batches = per_replica_gradients(tf.square, t["x"], [], 2, world.size, nesting)
        return {f"batch {index}": gradient for index, (gradient,) in enumerate(batches)}

    return parity.Pair({"x": np.array([5.0, 6.0, 7.0, 8.0])}, reference, candidate)
