"""Stands for the reader's jax script: data parallelism under `jit`."""

import jax
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

rng = np.random.default_rng(0)
params = {"w": rng.normal(size=(8, 4)).astype("float32")}
optimizer = optax.adam(1e-2)
state = optimizer.init(params)
by_row = NamedSharding(Mesh(jax.devices(), ("data",)), PartitionSpec("data"))


@jax.jit
def step(params, state, x):
    gradients = jax.grad(lambda p: (jax.numpy.tanh(x @ p["w"]) ** 2).mean())(params)
    updates, state = optimizer.update(gradients, state)
    return optax.apply_updates(params, updates), state


for _ in range(4):
    batch = rng.normal(size=(16, 8)).astype("float32")
    params, state = step(params, state, jax.device_put(batch, by_row))
