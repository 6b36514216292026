"""A script on jax and optax. It reads from a file which fault to plant when it has two devices.

Under `pmap` it splits the batch, and under `shard_map` the hidden layer.
"""

import json
import sys
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import PartitionSpec as P

wanted, devices = json.loads(Path(sys.argv[1]).read_text()), jax.device_count()
fault = wanted["fault"] if devices > 1 else "none"
splits_batch = wanted["case"] == "pmap"
draw = np.random.default_rng(wanted["seed"])
shapes = {"embedding": (32, 16), "up": (16, 24), "down": (24, 32)}
weights = {name: (draw.normal(size=shape) / 4).astype("f") for name, shape in shapes.items()}
optimizer = optax.adam(1e-2 * (devices if fault == "rate_times_n" else 1))


def loss_of(weights: Any, ids: Any, labels: Any, mask: Any) -> Any:
    logits = jnp.tanh(weights["embedding"][ids] @ weights["up"]) @ weights["down"]
    tokens = mask.sum()
    if not splits_batch:
        logits = (jax.lax.pmean if fault == "mean_for_sum" else jax.lax.psum)(logits, "devices")
    elif fault != "mean_of_means":
        tokens = jax.lax.pmean(tokens, "devices")
    return (optax.softmax_cross_entropy_with_integer_labels(logits, labels) * mask).sum() / tokens


def step(weights: Any, slots: Any, batch: Any) -> Any:
    gradients = jax.grad(loss_of)(weights, *batch)
    if splits_batch:
        reduce = jax.lax.psum if fault == "sum_for_mean" else jax.lax.pmean
        gradients = reduce(gradients, "devices")
    updates, slots = optimizer.update(gradients, slots, weights)
    return optax.apply_updates(weights, updates), slots


carried = weights, optimizer.init(weights)
if splits_batch:
    carried = jax.tree.map(lambda each: np.stack([each] * devices), carried)
    run = jax.pmap(step, "devices")
else:
    cuts = {shapes["up"]: P(None, "devices"), shapes["down"]: P("devices")}
    specs = jax.tree.map(lambda each: cuts.get(each.shape, P()), carried)
    mesh = jax.sharding.Mesh(jax.devices(), ("devices",))
    run = jax.jit(jax.shard_map(step, mesh=mesh, in_specs=(*specs, P()), out_specs=specs))

for _ in range(4):
    mask = (np.arange(10) < np.array([[10], [9], [3], [5]])).astype("f")
    batch = [*draw.integers(32, size=(2, 4, 10)), mask]
    if splits_batch:
        batch = [each.reshape(devices, -1, 10) for each in batch]
    if fault == "same_rows":
        batch = [each[[0] * devices] for each in batch]
    carried = run(*carried, batch)
