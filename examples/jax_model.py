"""An MLP sharded in jax's two ways. The cases named `wrong_*` fail.

Run: parity run examples/jax_model.py
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import P

import parity

SPECS = {"up": P(None, "model"), "down": P("model", None)}
ADAM = optax.adam(1e-2)


def loss(params, x, y):
    return jnp.mean((jax.nn.relu(x @ params["up"]) @ params["down"] - y) ** 2)


def subject(**fields):
    normal = np.random.default_rng(0).standard_normal
    params = {"up": normal((16, 32)) / 4, "down": normal((32, 8)) / 6}
    return parity.JaxModel(params, loss, (normal((8, 16)), normal((8, 8))), ADAM, **fields)


def data_parallel(combine):
    def step(params, opt_state, inputs, mesh):
        @jax.shard_map(mesh=mesh, in_specs=(P(), P(), P("data")), out_specs=P(), check_vma=False)
        def on_each_device(params, opt_state, inputs):
            value, gradients = jax.value_and_grad(loss)(params, *inputs)
            value, gradients = jax.lax.pmean(value, "data"), combine(gradients, "data")
            updates, opt_state = ADAM.update(gradients, opt_state, params)
            return optax.apply_updates(params, updates), opt_state, value, gradients

        return on_each_device(params, opt_state, inputs)

    return step


@parity.case(backend="jax", mesh={"data": 2, "model": 2})
def named_sharding():
    return subject(shardings=SPECS)


@parity.case(backend="jax", mesh={"data": 2, "model": 2})
def wrong_never_shards():
    return subject(shardings=P())


@parity.case(backend="jax", mesh={"data": 4})
def shard_map():
    return subject(step=data_parallel(jax.lax.pmean))


@parity.case(backend="jax", mesh={"data": 4})
def wrong_psum_for_pmean():
    """Adam's update hardly depends on the gradient's scale, so the weights don't show this."""
    return subject(step=data_parallel(jax.lax.psum))


@parity.case(backend="jax", mesh={"data": 4})
def wrong_never_synced():
    """jax shows the first device's copy of a replicated array, and the others have drifted."""
    return subject(step=data_parallel(lambda gradients, axis: gradients))
