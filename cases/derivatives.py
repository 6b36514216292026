"""Derivatives worked out by hand, against autodiff. They use `keras.ops`, so run on any backend.

A name that begins with d is a tangent in a JVP, and a cotangent in a VJP.
"""

import math

import keras
import numpy as np
from hypothesis import strategies as st
from keras import ops

import parity
from parity import frameworks

BACKEND = frameworks.load(keras.backend.backend())
EPSILON = 1e-5
rows_of = st.integers(1, 12)
widths = st.integers(3, 48)


def normal(**shapes):
    """Unit-scale arrays. A matrix named w… keeps the scale of what it multiplies."""
    rng = np.random.default_rng(np.random.randint(2**31))
    return {
        name: rng.standard_normal(shape) / (math.sqrt(shape[0]) if name[0] == "w" else 1)
        for name, shape in shapes.items()
    }


def mean(x):
    return ops.mean(x, axis=-1, keepdims=True)


def over_rows(x):
    return ops.sum(ops.reshape(x, (-1, x.shape[-1])), axis=0)


def outer(x, dy):
    """The cotangent of w in y = x w."""
    return ops.einsum("btd,bte->de", x, dy)


def back(dy, w):
    """The cotangent of x in y = x w."""
    return ops.matmul(dy, ops.transpose(w))


def rms(x):
    return x * ops.rsqrt(mean(x * x) + EPSILON)


def rms_derivative(x, dx):
    """With r = (mean(x²) + ε)^-½ and n = r x, J = r (I − n nᵀ / width), which is symmetric."""
    r = ops.rsqrt(mean(x * x) + EPSILON)
    return r * (dx - r * x * mean(r * x * dx))


def gelu_slope(x):
    """Of x (1 + tanh s) / 2, where s = √(2/π) (x + 0.044715 x³)."""
    c = math.sqrt(2 / math.pi)
    tanh = ops.tanh(c * (x + 0.044715 * x * x * x))
    return 0.5 * (1 + tanh) + 0.5 * x * (1 - tanh * tanh) * c * (1 + 3 * 0.044715 * x * x)


def gelu(x):
    return 0.5 * x * (1 + ops.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


@parity.case(
    op="LayerNorm derivatives",
    engine="derivatives",
    examples=[{"rows": 1, "width": 13}],
    rows=rows_of,
    width=widths,
)
def layer_norm(rows=8, width=16):
    """LayerNorm is RMSNorm after centring, and centring is linear and symmetric."""

    def f(t):
        return rms(t["x"] - mean(t["x"])) * t["gain"] + t["bias"]

    def jvp(t, v):
        centred = t["x"] - mean(t["x"])
        dn = rms_derivative(centred, v["x"] - mean(v["x"]))
        return dn * t["gain"] + rms(centred) * v["gain"] + v["bias"]

    def vjp(t, u):
        centred = t["x"] - mean(t["x"])
        dx = rms_derivative(centred, u * t["gain"])
        return {"x": dx - mean(dx), "gain": over_rows(u * rms(centred)), "bias": over_rows(u)}

    tensors = normal(x=(rows, width), gain=(width,), bias=(width,))
    return parity.Derivatives(f, tensors, jvp=jvp, vjp=vjp)


@parity.case(
    op="RMSNorm derivatives",
    engine="derivatives",
    examples=[{"rows": 1, "width": 13}],
    rows=rows_of,
    width=widths,
)
def rms_norm(rows=8, width=16):
    def jvp(t, v):
        return rms_derivative(t["x"], v["x"]) * t["gain"] + rms(t["x"]) * v["gain"]

    def vjp(t, u):
        return {"x": rms_derivative(t["x"], u * t["gain"]), "gain": over_rows(u * rms(t["x"]))}

    tensors = normal(x=(rows, width), gain=(width,))
    return parity.Derivatives(lambda t: rms(t["x"]) * t["gain"], tensors, jvp=jvp, vjp=vjp)


@parity.case(
    op="GELU derivatives",
    engine="derivatives",
    examples=[{"width": 13, "scale": 6.0}],
    width=widths,
    scale=st.floats(0.1, 8),
)
def tanh_gelu(width=16, scale=1.0):
    return parity.Derivatives(
        lambda t: gelu(t["x"]),
        {"x": scale * normal(x=(8, width))["x"]},
        jvp=lambda t, v: gelu_slope(t["x"]) * v["x"],
        vjp=lambda t, u: {"x": gelu_slope(t["x"]) * u},
    )


class Block:
    """h = x + attention(rms x); y = h + MLP(rms h). Queries and keys are RMS-normed per head."""

    def __init__(self, t, heads):
        self.t, self.heads = t, heads
        self.a = rms(t["x"])
        self.q, self.k, self.v = (self.split(ops.matmul(self.a, t[w])) for w in ("wq", "wk", "wv"))
        self.scale = self.q.shape[-1] ** -0.5
        scores = self.scores(rms(self.q), rms(self.k))
        position = ops.arange(t["x"].shape[1])
        causal = ops.greater_equal(position[:, None], position[None, :])
        self.p = ops.softmax(ops.where(causal, scores, -1e4 * ops.ones_like(scores)))
        self.o = self.merge(self.mix(self.p, self.v))
        self.h = t["x"] + ops.matmul(self.o, t["wo"])
        self.m = rms(self.h)
        self.z = ops.matmul(self.m, t["w1"])
        self.y = self.h + ops.matmul(gelu(self.z), t["w2"])

    def split(self, x):
        return ops.reshape(x, (*x.shape[:2], self.heads, -1))

    def merge(self, x):
        return ops.reshape(x, (*x.shape[:2], -1))

    def scores(self, q, k):
        return ops.einsum("bqhd,bkhd->bhqk", q, k) * self.scale

    def mix(self, p, v):
        return ops.einsum("bhqk,bkhd->bqhd", p, v)

    def mix_back(self, p, dy):
        return ops.einsum("bhqk,bqhd->bkhd", p, dy)

    def softmax_derivative(self, d):
        """J = diag(p) − p pᵀ, which is symmetric, and zero where the mask made p zero."""
        return self.p * (d - ops.sum(self.p * d, axis=-1, keepdims=True))

    def jvp(self, d):
        def product(x, dx, w):
            return ops.matmul(dx, self.t[w]) + ops.matmul(x, d[w])

        da = rms_derivative(self.t["x"], d["x"])
        dq, dk, dv = (self.split(product(self.a, da, w)) for w in ("wq", "wk", "wv"))
        dq, dk = rms_derivative(self.q, dq), rms_derivative(self.k, dk)
        dp = self.softmax_derivative(self.scores(dq, rms(self.k)) + self.scores(rms(self.q), dk))
        do = self.merge(self.mix(dp, self.v) + self.mix(self.p, dv))
        dh = d["x"] + product(self.o, do, "wo")
        dz = product(self.m, rms_derivative(self.h, dh), "w1")
        return dh + product(gelu(self.z), gelu_slope(self.z) * dz, "w2")

    def vjp(self, dy):
        t = self.t
        dz = back(dy, t["w2"]) * gelu_slope(self.z)
        dh = dy + rms_derivative(self.h, back(dz, t["w1"]))
        do = self.split(back(dh, t["wo"]))
        ds = self.softmax_derivative(ops.einsum("bqhd,bkhd->bhqk", do, self.v)) * self.scale
        projected = {
            "wq": self.merge(rms_derivative(self.q, self.mix(ds, rms(self.k)))),
            "wk": self.merge(rms_derivative(self.k, self.mix_back(ds, rms(self.q)))),
            "wv": self.merge(self.mix_back(self.p, do)),
        }
        da = sum(back(each, t[w]) for w, each in projected.items())
        return {
            "w2": outer(gelu(self.z), dy),
            "w1": outer(self.m, dz),
            "wo": outer(self.o, dh),
            **{w: outer(self.a, each) for w, each in projected.items()},
            "x": dh + rms_derivative(t["x"], da),
        }


@parity.case(
    op="Block derivatives",
    engine="derivatives",
    # One token attends to itself alone, so the gradients of wq and wk are truly zero.
    examples=[{"length": 1, "heads": 3, "head_width": 5}],
    length=st.integers(1, 9),
    heads=st.integers(1, 4),
    head_width=st.integers(3, 12),
)
def block(length=6, heads=2, head_width=8):
    width = heads * head_width
    square = dict.fromkeys(("wq", "wk", "wv", "wo"), (width, width))
    return parity.Derivatives(
        lambda t: Block(t, heads).y,
        normal(x=(2, length, width), **square, w1=(width, 2 * width), w2=(2 * width, width)),
        jvp=lambda t, v: Block(t, heads).jvp(v),
        vjp=lambda t, u: Block(t, heads).vjp(u),
    )


def force(z, t):
    return ops.matmul(gelu(ops.matmul(rms(z), t["w1"])), t["w2"]) - z


def by_hand(z, v, t):
    """Jv and Jᵀv, for the Jacobian J of `force` at z."""
    slope = gelu_slope(ops.matmul(rms(z), t["w1"]))
    jv = ops.matmul(slope * ops.matmul(rms_derivative(z, v), t["w1"]), t["w2"]) - v
    return jv, rms_derivative(z, back(slope * back(v, t["w2"]), t["w1"])) - v


def by_autodiff(z, v, t):
    arguments = (lambda at: {"z": force(at["z"], t)}, {"z": z}, {"z": v})
    return BACKEND.jvp(*arguments)["z"], BACKEND.vjp(*arguments)["z"]


def update(products, rate):
    """z ← z + ε (f(z) − (Jv − Jᵀv)), where v is z's offset from a fixed anchor."""

    def step(t):
        jv, jtv = products(t["z"], t["z"] - t["anchor"], t)
        return {"z": t["z"] + rate * (force(t["z"], t) - (jv - jtv))}

    return step


def iterated(reference, candidate, steps, width):
    def trajectory(step, t):
        found = {}
        for index in range(1, steps + 1):
            found[f"z{index}"] = t["z"] = step(t)["z"]
        return found

    return parity.Pair(
        normal(z=(4, width), anchor=(4, width), w1=(width, 2 * width), w2=(2 * width, width)),
        lambda t: trajectory(reference, t),
        lambda t, world: trajectory(candidate, t),
    )


iterated_case = parity.case(
    op="Iterated update",
    engine="pair",
    world_size=1,
    examples=[{"steps": 7, "width": 13, "rate": 0.25}],
    steps=st.integers(1, 8),
    width=widths,
    rate=st.floats(0.01, 0.3),
)


@iterated_case
def iterated_update(steps=4, width=16, rate=0.1):
    sides = (BACKEND.as_keras_runs(update(each, rate)) for each in (by_autodiff, by_hand))
    return iterated(*sides, steps, width)


@iterated_case
def iterated_update_compiled(steps=4, width=16, rate=0.1):
    step = update(by_hand, rate)
    return iterated(step, BACKEND.compiled(step), steps, width)
