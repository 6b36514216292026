"""Norms and PReLU. Their statistics must be taken over the whole of a split axis."""

from _catalogue_parts import WIDTH, behind_dense, chain, flags, sizes
from hypothesis import strategies as st
from keras import layers

import parity

odd_units = [{"units": 13}, {"whole_sample": True}]


@parity.case(op="LayerNormalization", examples=odd_units, units=sizes, whole_sample=flags)
def layer_normalization(units=WIDTH, whole_sample=False):
    layer = layers.LayerNormalization(axis=[1, 2] if whole_sample else -1)
    return behind_dense(units, layer, outer=(3,))


@parity.case(op="RMSNormalization", examples=odd_units, units=sizes, whole_sample=flags)
def rms_normalization(units=WIDTH, whole_sample=False):
    layer = layers.RMSNormalization(axis=[1, 2] if whole_sample else -1)
    return behind_dense(units, layer, outer=(3,))


@parity.case(
    op="BatchNormalization",
    examples=[{"units": 13}, {"axis": 1}],
    units=sizes,
    axis=st.sampled_from([1, 2]),
)
def batch_normalization(units=WIDTH, axis=2):
    return behind_dense(units, layers.BatchNormalization(axis, momentum=0.5), outer=(3,))


@parity.case(
    op="GroupNormalization",
    examples=[{"groups": 1, "per_group": 13}, {"groups": 4, "per_group": 6}],
    groups=st.integers(1, 6),
    per_group=st.integers(2, 8),
)
def group_normalization(groups=3, per_group=8):
    """Of three groups on two ranks, the middle one lies on both."""
    return behind_dense(groups * per_group, layers.GroupNormalization(groups), outer=(3,))


@parity.case(
    op="SpectralNormalization",
    examples=[{"units": 13, "iterations": 3}],
    units=sizes,
    iterations=st.integers(1, 3),
)
def spectral_normalization(units=WIDTH, iterations=1):
    """Assigns to the split kernel in the forward pass."""
    return chain((WIDTH,), layers.SpectralNormalization(layers.Dense(units), iterations))


@parity.case(op="PReLU", examples=[{"units": 13}, {"shared": False}], units=sizes, shared=flags)
def prelu(units=WIDTH, shared=True):
    return behind_dense(units, layers.PReLU(shared_axes=[1] if shared else None), outer=(3,))
