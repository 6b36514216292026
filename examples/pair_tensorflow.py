"""A loss and its gradient, summed over replicas: parity run examples/pair_tensorflow.py"""

import numpy as np

import parity


@parity.case(backend="tensorflow")
def data_parallel_gradient():
    import tensorflow as tf

    def reference(t):
        with tf.GradientTape() as tape:
            tape.watch(t["w"])
            loss = tf.reduce_sum(tf.tanh(t["x"] @ t["w"]) ** 2)
        return {"loss": loss, "gradient": tape.gradient(loss, t["w"])}

    def candidate(t, world):
        strategy = tf.distribute.MirroredStrategy(tf.config.list_logical_devices()[: world.size])
        rows = strategy.experimental_distribute_values_from_function(
            lambda replica: t["x"][replica.replica_id_in_sync_group :: world.size]
        )
        parts = strategy.run(lambda x: reference({**t, "x": x}), args=(rows,))
        return {name: strategy.reduce("sum", each, axis=None) for name, each in parts.items()}

    rng = np.random.default_rng(0)
    tensors = {"x": rng.standard_normal((24, 8)), "w": rng.standard_normal((8, 4)) / 3}
    return parity.Pair(tensors, reference, candidate)
