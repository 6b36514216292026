"""A small MLP, and steps for it. Only a jax worker imports this."""

import jax
import jax.numpy as jnp
import optax
from functions_support import judged, normal
from jax import P

from parity import JaxModel
from parity.core.mesh import Mesh

GRID, DATA = "data=2,model=2", "data=2"
EVERY_CHECK = ("placement", "loss", "gradient", "update", "state", "replicas")
SPECS = {"up": P(None, "model"), "down": P("model")}
SGD = optax.sgd(0.05)
X, Y = normal(x=(8, 4), y=(8, 2)).values()
PARAMS = {name: each / 2 for name, each in normal(up=(4, 6), down=(6, 2)).items()}


def loss(params, x, y):
    return jnp.mean((jnp.tanh(x @ params["up"]) @ params["down"] - y) ** 2)


def mlp(**fields):
    return JaxModel(**{"params": PARAMS, "loss": loss, "inputs": (X, Y), "optimizer": SGD} | fields)


def run(subject, mesh=GRID, **axes):
    return judged(subject, "jax", mesh=Mesh.named(mesh), **axes)


def passed(result):
    assert result.status == "pass", result
    return result


def first(result):
    assert result.status == "fail", result
    return result.first_divergence.check


def updated(rule, params, opt_state, value, gradients):
    updates, opt_state = rule.update(gradients, opt_state, params)
    return optax.apply_updates(params, updates), opt_state, value, gradients


def data_parallel(batch=P("data"), combine=jax.lax.pmean, loss=loss):  # noqa: B008
    def step(params, opt_state, inputs, mesh):
        @jax.shard_map(mesh=mesh, in_specs=(P(), P(), batch), out_specs=P(), check_vma=False)
        def on_each_device(params, opt_state, inputs):
            value, gradients = jax.value_and_grad(loss)(params, *inputs)
            value, gradients = jax.lax.pmean(value, "data"), combine(gradients, "data")
            return updated(SGD, params, opt_state, value, gradients)

        return on_each_device(params, opt_state, inputs)

    return step


def plain(params, opt_state, inputs, mesh=None, loss=loss):
    return updated(SGD, params, opt_state, *jax.value_and_grad(loss)(params, *inputs))
