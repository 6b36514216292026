"""Trains with optax on all of jax's devices, as the words in form.txt say.

A library, a way to spread the step, and any habits and faults. Faults need several devices.
"""

import functools
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

library, way, *words = Path("form.txt").read_text().split()
devices = jax.device_count()
faults = words if devices > 1 else []
kind = AxisType.Explicit if "explicit" in words else AxisType.Auto
mesh = jax.make_mesh((devices,), ("data",), (kind,))
if "explicit" in words:
    jax.set_mesh(mesh)
axis = None if way in ("jit", "eager") else "data"
key = jax.random.key(devices if "own-seed" in words else 0)
dtype = jnp.bfloat16 if "bf16" in words or "narrow" in faults else None
rate = 0.25 if "other-rate" in faults else 0.5 if "dropout" in words else 0.0


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        return nn.tanh(nn.Dense(16, dtype=dtype)(x)), None


class Linen(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Dense(16, name="up", use_bias="norm" not in words, dtype=dtype)(x)
        if "norm" in words:
            over = None if "local-norm" in faults or self.is_initializing() else axis
            x = nn.BatchNorm(False, momentum=0.8 if "momentum" in faults else 0.9, axis_name=over)(
                x
            )
        x = nn.Dropout(rate, deterministic=False)(nn.relu(x))
        if "layers" in words:
            stack = nn.scan(
                nn.remat(Block), variable_axes={"params": 0}, split_rngs={"params": True}, length=2
            )
            x, _ = stack(name="blocks")(x, None)
        return nn.Dense(4, name="down", dtype=dtype)(x)


class Nnx(nnx.Module):
    def __init__(self, rngs):
        self.up, self.down = nnx.Linear(8, 16, rngs=rngs), nnx.Linear(16, 4, rngs=rngs)

    def __call__(self, x):
        return self.down((nnx.gelu if "gelu" in faults else nnx.relu)(self.up(x)))


state = {}
if library == "pytree":
    up, down = jax.random.split(key)
    params = {"up": jax.random.normal(up, (8, 16)) / 3, "down": jax.random.normal(down, (16, 4))}
elif library == "linen":
    state = Linen().init(key, jnp.ones((1, 8)))
    params = state.pop("params")
elif library == "nnx":
    graph, params = nnx.split(Nnx(nnx.Rngs(key)))
elif "norm" in words:
    norm = eqx.nn.BatchNorm(4, "rows", momentum=0.8 if "momentum" in faults else 0.9, mode="batch")
    model = eqx.nn.Sequential([eqx.nn.Linear(8, 4, use_bias=False, key=key), norm])
    state = eqx.nn.State(model)
    params, static = eqx.partition(eqx.nn.delete_init_state(model), eqx.is_array)
else:
    params, static = eqx.partition(eqx.nn.MLP(8, 4, 16, 1, key=key), eqx.is_array)


def loss_of(params, state, x, y):
    if library == "pytree":
        found = jnp.tanh(x @ params["up"]) @ params["down"]
    elif library == "linen":
        variables = {"params": params, **state}
        found, state = Linen().apply(variables, x, mutable=[*state], rngs={"dropout": key})
    elif library == "nnx":
        found = nnx.merge(graph, params)(x)
    elif "norm" in words:
        rows = jax.vmap(eqx.combine(params, static), (0, None), (0, None), axis_name="rows")
        found, state = rows(x, state)
    else:
        found = jax.vmap(eqx.combine(params, static))(x)
    if "noise" in words:
        found += jax.random.normal(jax.random.fold_in(key, jax.lax.axis_index(axis)), found.shape)
    return ((found - y) ** 2).mean() * (0.7 if "smaller-loss" in faults else 1), state


schedule = optax.linear_schedule(0, 1e-2, 2, 1) if "warm-up" in words else 1e-2
optimizer = optax.chain(optax.clip_by_global_norm(0.1), optax.adamw(schedule))
if "fast" in faults:
    optimizer = optax.chain(optimizer, optax.scale(1.01))
if "multi-steps" in faults:
    optimizer = optax.MultiSteps(optimizer, 2)


def step(params, slots, state, x, y):
    differentiate = functools.partial(jax.value_and_grad(loss_of, has_aux=True), params, state)
    if "micro-batches" in faults:
        parts = x.reshape(2, -1, 8), y.reshape(2, -1, 4)
        gradients = jax.lax.map(lambda part: differentiate(*part)[1], parts)
        gradients = jax.tree.map(lambda each: each.mean(0), gradients)
    else:
        (_, state), gradients = differentiate(x, y)
    if axis:
        gradients = (jax.lax.psum if "sum" in faults else jax.lax.pmean)(gradients, axis)
    if "clip-by-hand" in words:
        norm = optax.tree.norm(gradients)
        gradients = jax.tree.map(lambda each: each * jnp.minimum(1, 0.01 / norm), gradients)
    updates, slots = optimizer.update(gradients, slots, params)
    if "by-hand" in words:
        return jax.tree.map(jnp.add, params, updates), slots, state
    apply = eqx.apply_updates if library == "equinox" else optax.apply_updates
    return apply(params, updates), slots, state


@nnx.jit
def step_in_place(model, own, x, y):
    own.update(model, nnx.grad(lambda model: ((model(x) - y) ** 2).mean())(model))


def placed(tree, *spec):
    return jax.device_put(tree, NamedSharding(mesh, P(*spec)))


if way == "jit" and "whole" not in words:
    params = jax.tree.map(lambda each: placed(each, "data"), params)
carried = params, optimizer.init(params), state
if way == "pmap":
    carried = jax.tree.map(lambda each: np.stack([each] * devices), carried)
    run = jax.pmap(step, axis, donate_argnums=0)
elif "in-place" in words:
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.merge(graph, params), nnx.Dropout(0.5, rngs=rngs))
    model = nnx.Sequential(nnx.BatchNorm(8, rngs=rngs), model)
    run = functools.partial(step_in_place, model, nnx.Optimizer(model, optimizer, wrt=nnx.Param))
elif way == "shard_map":
    specs = P(), P(), P(), P(axis), P(axis)
    run = jax.jit(jax.shard_map(step, mesh=mesh, in_specs=specs, out_specs=P(), check_vma=False))
else:
    run = step if way == "eager" else jax.jit(step)

for seed in range(8):
    draw = np.random if "no-seed" in words else np.random.default_rng(seed)
    rows = 4 * devices if "rows-for-each" in words else 8
    batch = draw.normal(size=(rows, 8)).astype("f"), draw.normal(size=(rows, 4)).astype("f")
    if way == "pmap":
        batch = [each.reshape(devices, -1, each.shape[1]) for each in batch]
    else:
        batch = placed(batch, "data")
    if "scan" in words:
        jax.lax.scan(lambda c, _, batch=batch: (run(*c, *batch), None), carried, length=2)
    elif "ahead-of-time" in words:
        run.lower(*carried, *batch).compile()(*carried, *batch)
    elif "in-place" in words:
        run(*batch)
    elif "thrown-away" in words:
        run(*carried, *batch)
    else:
        carried = run(*carried, *batch)
