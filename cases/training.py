"""What training adds to the loss, or does to the weights, beside the optimizer's step."""

import numpy as np
from _catalogue_parts import WIDTH, chain, flags, sizes
from hypothesis import strategies as st
from keras import constraints, layers, regularizers

import parity

PENALTIES = {
    "l1_l2": lambda: regularizers.L1L2(0.01, 0.02),
    "orthogonal": lambda: regularizers.OrthogonalRegularizer(1.0, "columns"),
}
LIMITS = {
    "max_norm": lambda axis: constraints.MaxNorm(0.5, axis),
    "unit_norm": constraints.UnitNorm,
    "min_max_norm": lambda axis: constraints.MinMaxNorm(0.2, 0.5, 0.5, axis),
    "non_neg": lambda axis: constraints.NonNeg(),
}


def pair(units, **options):
    up = layers.Dense(units, activation="tanh", **options)
    return chain((3, WIDTH), up, layers.Dense(WIDTH, **options))


def uneven_weights(steps):
    weights = np.random.default_rng(0).uniform(0.1, 3, (8, steps)).astype("float32")
    weights[2] = 0
    return weights


@parity.case(op="Training options", examples=[{"units": 13}], units=sizes)
def all_options(units=WIDTH):
    """A regulariser, a constraint and sample weights at once."""
    model = pair(
        units, kernel_regularizer=PENALTIES["l1_l2"](), kernel_constraint=LIMITS["max_norm"](0)
    )
    weights = uneven_weights(3)
    return parity.KerasModel(model, sample_weight=weights, batch_size=len(weights))


@parity.case(
    op="Training options",
    examples=[{"units": 13}, {"penalty": "orthogonal"}],
    units=sizes,
    penalty=st.sampled_from(list(PENALTIES)),
)
def regularized(units=WIDTH, penalty="l1_l2"):
    """Each penalty counts once, be its tensor split or replicated."""
    return pair(
        units,
        kernel_regularizer=PENALTIES[penalty](),
        bias_regularizer=regularizers.L2(0.1),
        activity_regularizer=regularizers.L2(0.002),
    )


@parity.case(
    op="Training options",
    examples=[{"units": 13, "axis": 1}, *({"limit": limit} for limit in list(LIMITS)[1:])],
    units=sizes,
    limit=st.sampled_from(list(LIMITS)),
    axis=st.integers(0, 1),
)
def constrained(units=WIDTH, limit="max_norm", axis=0):
    """Whichever the axis, one kernel of the pair is split along it."""
    return pair(units, kernel_constraint=LIMITS[limit](axis))


@parity.case(
    op="Training options", examples=[{"units": 13, "per_step": True}], units=sizes, per_step=flags
)
def sample_weights(units=WIDTH, per_step=False):
    weights = uneven_weights(3 if per_step else 1)
    return parity.KerasModel(pair(units), sample_weight=weights, batch_size=len(weights))
