"""Attention: grouped and multi-query, cross, masked, and the kinds without heads."""

import keras
from _catalogue_parts import WIDTH, flags, head_counts, lengths, sizes
from hypothesis import strategies as st
from keras import layers

import parity

head_sizes = st.integers(1, 12)


@parity.case(
    op="GroupedQueryAttention",
    examples=[{"groups": 3, "per_group": 3, "head_dim": 5}, {"causal": True}, {"gate": True}],
    groups=st.integers(1, 4),
    per_group=st.integers(1, 4),
    head_dim=head_sizes,
    causal=flags,
    gate=flags,
)
def grouped_query_attention(groups=2, per_group=2, head_dim=6, causal=False, gate=False):
    x = keras.Input((5, WIDTH))
    layer = layers.GroupedQueryAttention(head_dim, groups * per_group, groups, use_gate=gate)
    return keras.Model(x, layer(x, x, use_causal_mask=causal))


@parity.case(
    op="GroupedQueryAttention", examples=[{"heads": 3}], heads=head_counts, head_dim=head_sizes
)
def multi_query_attention(heads=4, head_dim=6):
    """One key/value head: fewer than there are ranks."""
    x = keras.Input((5, WIDTH))
    return keras.Model(x, layers.GroupedQueryAttention(head_dim, heads, 1)(x, x))


@parity.case(
    op="MultiHeadAttention",
    examples=[{"heads": 3, "memory_width": 13, "value_dim": 5}],
    heads=head_counts,
    memory_length=lengths,
    memory_width=sizes,
    value_dim=head_sizes,
)
def cross_attention(heads=4, memory_length=7, memory_width=16, value_dim=4):
    query = keras.Input((5, WIDTH), name="query")
    memory = keras.Input((memory_length, memory_width), name="memory")
    mask = keras.Input((memory_length,), dtype="bool", name="memory_mask")
    layer = layers.MultiHeadAttention(heads, 6, value_dim)
    # Asking for the scores avoids jax's fused attention, which needs value_dim equal to key_dim.
    attended, _ = layer(query, memory, value_mask=mask, return_attention_scores=True)
    return keras.Model([query, memory, mask], attended)


@parity.case(
    op="MultiHeadAttention",
    examples=[{"heads": 3}, {"dropout": 0.25}, {"window": 2}, {"gate": True}],
    heads=head_counts,
    dropout=st.sampled_from([0.0, 0.25]),
    window=st.none() | st.integers(1, 4),
    gate=flags,
)
def causal_attention(heads=4, dropout=0.0, window=None, gate=False):
    x = keras.Input((5, WIDTH))
    layer = layers.MultiHeadAttention(
        heads, 6, dropout=dropout, sliding_window=window, use_gate=gate
    )
    return keras.Model(x, layer(x, x, use_causal_mask=True))


@parity.case(op="MultiHeadAttention", examples=[{"heads": 3}], heads=head_counts)
def attention_scores(heads=4):
    """Asking for the scores takes the unfused path, and puts the head axis in an output."""
    x = keras.Input((5, WIDTH))
    outputs = layers.MultiHeadAttention(heads, 6)(x, x, return_attention_scores=True)
    return keras.Model(x, list(outputs))


@parity.case(op="MultiHeadAttention", examples=[{"heads": 3}], heads=head_counts)
def image_attention(heads=4):
    x = keras.Input((3, 2, WIDTH))
    return keras.Model(x, layers.MultiHeadAttention(heads, 6, attention_axes=(1, 2))(x, x))


def between_projections(layer, units, causal):
    """These layers sum their scores over the axis that the projections split."""
    x = keras.Input((5, WIDTH))
    query, value = (layers.Dense(units, activation="tanh")(x) for _ in range(2))
    return keras.Model(x, layer([query, value], use_causal_mask=causal))


@parity.case(
    op="Attention",
    examples=[{"units": 13, "causal": True}, {"score_mode": "concat"}],
    units=sizes,
    score_mode=st.sampled_from(["dot", "concat"]),
    causal=flags,
)
def dot_attention(units=WIDTH, score_mode="dot", causal=False):
    layer = layers.Attention(use_scale=True, score_mode=score_mode)
    return between_projections(layer, units, causal)


@parity.case(
    op="AdditiveAttention", examples=[{"units": 13, "causal": True}], units=sizes, causal=flags
)
def additive_attention(units=WIDTH, causal=False):
    return between_projections(layers.AdditiveAttention(), units, causal)
