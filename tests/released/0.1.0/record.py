"""A user's script that records three traces in the working folder: two steps of a small MLP."""

import numpy as np

import parity


def start():
    rng = np.random.default_rng(0)
    shapes = {"x": (8, 6), "up": (6, 5), "down": (5, 4)}
    return {name: rng.normal(size=shape).astype("float32") for name, shape in shapes.items()}


def train(trace, t, shards=(slice(None),), rank=0, gradient_scale=1):
    x, up, down = t["x"], t["up"], t["down"]
    own, axis = shards[rank], 0 if len(shards) > 1 else None
    for step in (1, 2):
        hidden = np.tanh(x @ up)
        y = sum(hidden[:, each] @ down[each] for each in shards)
        gradient = hidden.T @ y * (2 / y.size)
        trace.add("y", y, step=step)
        trace.add("loss", np.mean(y**2), "loss", step)
        trace.add("down", gradient[own] * gradient_scale, check="gradient", step=step, axis=axis)
        down = down - 0.1 * gradient
    trace.add("up", None, check="gradient", step=2)
    trace.add("steps", np.int32(2), check="state", step=2)


with parity.record("reference.safetensors") as trace:
    for _ in trace.runs():
        train(trace, trace.nudge(start()))

for name, scales in {"right": (1, 1), "wrong": (1, 2)}.items():
    for rank, scale in enumerate(scales):
        with parity.record(f"{name}.safetensors", rank=rank, world_size=2) as trace:
            train(trace, start(), (slice(0, 3), slice(3, 5)), rank, scale)
