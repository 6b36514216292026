"""An MLP sharded in jax's two ways: parity run examples/pair_jax.py"""

import numpy as np

import parity


def tensors():
    rng = np.random.default_rng(0)
    shapes = {"x": (8, 16), "up": (16, 24), "down": (24, 16)}
    return {name: rng.standard_normal(shape) for name, shape in shapes.items()}


def mlp(t):
    import jax

    return {"y": jax.nn.relu(t["x"] @ t["up"]) @ t["down"]}


def layout(world):
    import jax

    mesh = jax.sharding.Mesh(jax.devices()[: world.size], ("model",))
    return mesh, {"x": jax.P(), "up": jax.P(None, "model"), "down": jax.P("model", None)}


@parity.case(backend="jax")
def mlp_with_shard_map():
    import jax

    def candidate(t, world):
        mesh, specs = layout(world)

        @jax.jit
        @jax.shard_map(mesh=mesh, in_specs=(specs,), out_specs=jax.P())
        def on_each_device(shards):
            return jax.lax.psum(mlp(shards), "model")

        return on_each_device(t)

    return parity.Pair(tensors(), mlp, candidate)


@parity.case(backend="jax")
def mlp_with_named_sharding():
    import jax

    def candidate(t, world):
        mesh, specs = layout(world)
        shardings = {name: jax.NamedSharding(mesh, spec) for name, spec in specs.items()}
        return jax.jit(mlp)(jax.device_put(t, shardings))

    return parity.Pair(tensors(), mlp, candidate)
