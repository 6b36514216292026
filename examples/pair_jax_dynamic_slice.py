"""A silent bug in jax 0.10.2, beside its control: parity run examples/pair_jax_dynamic_slice.py

`dynamic_slice` moves a start that is out of range back until the window fits. When the operand and
the result are split along that axis, XLA's partitioner does so for each shard by itself
(https://github.com/openxla/xla/issues/49122).
"""

import numpy as np

import parity


def sliced(start):
    import jax

    def window(t):
        return {"window": jax.lax.dynamic_slice_in_dim(t["x"], t["start"], 6, axis=1)}

    def candidate(t, world):
        mesh = jax.sharding.Mesh(jax.devices()[: world.size], ("model",))
        by_column = jax.NamedSharding(mesh, jax.P(None, "model"))
        t["x"] = jax.device_put(t["x"], by_column)
        return jax.jit(window, out_shardings=by_column)(t)

    tensors = {"x": np.arange(16.0).reshape(2, 8), "start": np.int32(start)}
    return parity.Pair(tensors, window, candidate)


@parity.case(op="dynamic_slice out of range", backend="jax", world_size=2)
def start_out_of_range():
    """Fails: some values are off by 3."""
    return sliced(7)


@parity.case(op="dynamic_slice in range", backend="jax", world_size=2)
def start_in_range():
    """Passes, with the window that a start of 7 should give."""
    return sliced(2)
