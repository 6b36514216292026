"""Dense layers beyond the founding ones: other equations, ternary kernels and LoRA."""

from _catalogue_parts import WIDTH, chain, flags, sizes
from hypothesis import strategies as st
from keras import layers

import parity

# Equation: (input shape, output shape given the units, bias axes).
EQUATIONS = {
    "btd,dnh->btnh": ((5, WIDTH), lambda units: (5, 4, units), "nh"),
    "btd,ndh->btnh": ((5, WIDTH), lambda units: (5, 4, units), "h"),
    "btnh,nhd->btd": ((5, WIDTH, 3), lambda units: (5, units), "d"),
    "btd,ed->bet": ((5, WIDTH), lambda units: (units, 5), "e"),
    "bnd,nde->bne": ((WIDTH, 3), lambda units: (WIDTH, units), "ne"),
    "...d,de->...e": ((2, 3, WIDTH), lambda units: (units,), "e"),
}


@parity.case(
    op="EinsumDense",
    examples=[{"units": 13}, *({"equation": each} for each in list(EQUATIONS)[1:])],
    equation=st.sampled_from(list(EQUATIONS)),
    units=sizes,
)
def einsum_equation(equation="btd,dnh->btnh", units=8):
    shape, output_shape, bias_axes = EQUATIONS[equation]
    return chain(shape, layers.EinsumDense(equation, output_shape(units), bias_axes=bias_axes))


@parity.case(op="Dense", examples=[{"units": 13}], units=sizes, use_bias=flags)
def softmax_between_dense(units=WIDTH, use_bias=True):
    """The activation needs the whole axis, so these two are not a column/row pair."""
    first = layers.Dense(units, activation="softmax", use_bias=use_bias)
    return chain((WIDTH,), first, layers.Dense(WIDTH))


@parity.case(
    op="TernaryDense",
    examples=[{"units": 13}, {"threshold": 0.1}],
    units=sizes,
    threshold=st.sampled_from([None, 0.0, 0.1]),
)
def ternary_dense(units=WIDTH, threshold=None):
    """The default threshold and scale are means over the whole kernel."""
    return chain((WIDTH,), layers.TernaryDense(units, threshold))


def with_lora(model, rank):
    for layer in model.layers:
        # A zero second factor, the default, would hide the first from the output.
        layer.enable_lora(rank, lora_alpha=2 * rank, b_initializer="glorot_uniform")
    return model


@parity.case(op="LoRA", examples=[{"units": 13, "rank": 3}], units=sizes, rank=st.integers(1, 6))
def lora_dense(units=WIDTH, rank=2):
    model = chain((WIDTH,), layers.Dense(units, activation="tanh"), layers.Dense(WIDTH))
    return with_lora(model, rank)


@parity.case(op="LoRA", examples=[{"units": 13, "rank": 3}], units=sizes, rank=st.integers(1, 6))
def lora_einsum(units=6, rank=2):
    up = layers.EinsumDense("btd,dnh->btnh", (None, 4, units), activation="tanh")
    down = layers.EinsumDense("btnh,nhd->btd", (None, WIDTH))
    return with_lora(chain((5, WIDTH), up, down), rank)


@parity.case(
    op="LoRA", examples=[{"vocabulary": 13, "rank": 3}], vocabulary=sizes, rank=st.integers(1, 6)
)
def lora_embedding(vocabulary=WIDTH, rank=2):
    return with_lora(chain((5,), layers.Embedding(vocabulary, WIDTH), dtype="int32"), rank)


@parity.case(
    op="LoRA", examples=[{"filters": 13, "rank": 3}], filters=sizes, rank=st.integers(1, 6)
)
def lora_convolution(filters=WIDTH, rank=2):
    return with_lora(chain((7, WIDTH), layers.Conv1D(filters, 3)), rank)
