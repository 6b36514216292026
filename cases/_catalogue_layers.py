"""Subclassed layers for the blocks. The engine has no rule for them, only for their sublayers."""

import numpy as np
from keras import layers, ops


class Positions(layers.Layer):
    """Adds a learned vector for each position."""

    def build(self, shape):
        self.table = self.add_weight(name="table", shape=shape[1:], initializer="random_normal")

    def call(self, x):
        return x + self.table


class GatedMLP(layers.Layer):
    """SwiGLU: two projections up, multiplied, and one down."""

    def __init__(self, hidden, **kwargs):
        super().__init__(**kwargs)
        self.hidden = hidden

    def build(self, shape):
        self.gate = layers.Dense(self.hidden, use_bias=False, name="gate")
        self.up = layers.Dense(self.hidden, use_bias=False, name="up")
        self.down = layers.Dense(shape[-1], use_bias=False, name="down")
        self.gate.build(shape)
        self.up.build(shape)
        self.down.build((*shape[:-1], self.hidden))

    def call(self, x):
        return self.down(ops.silu(self.gate(x)) * self.up(x))


class RotaryAttention(layers.Layer):
    """Causal grouped-query attention with rotary positions, written out in `keras.ops`."""

    def __init__(self, groups, per_group, head_dim, **kwargs):
        super().__init__(**kwargs)
        self.groups, self.per_group, self.head_dim = groups, per_group, head_dim

    def build(self, shape):
        def projection(heads, name):
            layer = layers.EinsumDense("btd,dnh->btnh", (None, heads, self.head_dim), name=name)
            layer.build(shape)
            return layer

        self.query = projection(self.groups * self.per_group, "query")
        self.key = projection(self.groups, "key")
        self.value = projection(self.groups, "value")
        self.out = layers.EinsumDense("btnh,nhd->btd", (None, shape[-1]), name="out")
        self.out.build(self.query.compute_output_shape(shape))

    def rotate(self, x):
        """Turn pairs of features of `(batch, time, heads, head_dim)` by each step's angles."""
        speeds = 100.0 ** -np.linspace(0, 1, self.head_dim // 2, endpoint=False)
        angles = np.arange(x.shape[1])[:, None, None] * speeds
        cos, sin = (ops.convert_to_tensor(f(angles), self.compute_dtype) for f in (np.cos, np.sin))
        left, right = ops.split(x, 2, axis=-1)
        return ops.concatenate([left * cos - right * sin, right * cos + left * sin], axis=-1)

    def call(self, x):
        key = ops.repeat(self.rotate(self.key(x)), self.per_group, axis=2)
        value = ops.repeat(self.value(x), self.per_group, axis=2)
        scores = ops.einsum("bqnh,bknh->bnqk", self.rotate(self.query(x)), key)
        future = ops.convert_to_tensor(1 - np.tri(x.shape[1]), self.compute_dtype)
        weights = ops.softmax(scores * self.head_dim**-0.5 - 1e4 * future)
        return self.out(ops.einsum("bnqk,bknh->bqnh", weights, value))


class Experts(layers.Layer):
    """A dense mixture: every expert sees every token, and a router weighs their answers."""

    def __init__(self, experts, hidden, **kwargs):
        super().__init__(**kwargs)
        self.experts, self.hidden = experts, hidden

    def build(self, shape):
        inner, outer = (None, self.experts, self.hidden), (None, self.experts, shape[-1])
        self.router = layers.Dense(self.experts, activation="softmax", name="router")
        self.up = layers.EinsumDense("btd,edh->bteh", inner, "gelu", "eh", name="up")
        self.down = layers.EinsumDense("bteh,ehd->bted", outer, bias_axes="ed", name="down")
        self.router.build(shape)
        self.up.build(shape)
        self.down.build(self.up.compute_output_shape(shape))

    def call(self, x):
        return ops.einsum("bte,bted->btd", self.router(x), self.down(self.up(x)))
