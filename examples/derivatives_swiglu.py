"""SwiGLU's derivatives by hand, on every backend: parity run examples/derivatives_swiglu.py"""

import numpy as np
from keras import ops

import parity


def f(t):
    return t["gate"] * ops.sigmoid(t["gate"]) * t["up"]


def slopes(t):
    """The Jacobian is diagonal in each input, so one formula serves both directions."""
    s = ops.sigmoid(t["gate"])
    return {"gate": s * (1 + t["gate"] * (1 - s)) * t["up"], "up": t["gate"] * s}


def jvp(t, v):
    return sum(slope * v[name] for name, slope in slopes(t).items())


def vjp(t, u):
    return {name: slope * u for name, slope in slopes(t).items()}


@parity.case(op="SwiGLU derivatives", engine="derivatives")
def swiglu():
    gate, up = np.random.default_rng(0).standard_normal((2, 8, 16))
    return parity.Derivatives(f, {"gate": gate, "up": up}, jvp=jvp, vjp=vjp)
