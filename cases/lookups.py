"""Embeddings beyond the founding one: masked, tied and reversible."""

import keras
from _catalogue_parts import WIDTH, chain, flags, lengths
from hypothesis import strategies as st
from keras import layers, ops

import parity

vocabularies = st.integers(2, 2000)


def language_model(ids, logits):
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    return parity.KerasModel(keras.Model(ids, logits), loss=loss)


@parity.case(
    op="Masked embedding", examples=[{"vocabulary": 13}], vocabulary=vocabularies, length=lengths
)
def masked_embedding(vocabulary=WIDTH, length=6):
    """The mask must outlive the split layers to reach the pooling."""
    return chain(
        (length,),
        layers.Embedding(vocabulary, WIDTH, mask_zero=True),
        layers.Dense(WIDTH, activation="tanh"),
        layers.GlobalAveragePooling1D(),
        dtype="int32",
    )


@parity.case(
    op="ReversibleEmbedding",
    examples=[{"vocabulary": 50257, "length": 2}, {"tied": False}, {"soft_cap": 0.5}],
    vocabulary=vocabularies,
    length=lengths,
    tied=flags,
    soft_cap=st.sampled_from([None, 0.5, 30.0]),
)
def reversible_embedding(vocabulary=48, length=5, tied=True, soft_cap=None):
    table = layers.ReversibleEmbedding(
        vocabulary, WIDTH, tied, keras.initializers.RandomNormal(0, 0.3), logit_soft_cap=soft_cap
    )
    ids = keras.Input((length,), dtype="int32")
    return language_model(ids, table(ops.tanh(table(ids)), reverse=True))


class TiedTable(layers.Layer):
    """Ties by hand: reads the embedding's weight without calling that layer."""

    def __init__(self, vocabulary, **kwargs):
        super().__init__(**kwargs)
        self.table = layers.Embedding(vocabulary, WIDTH, keras.initializers.RandomNormal(0, 0.3))

    def build(self, shape):
        self.table.build(shape)

    def call(self, ids):
        hidden = ops.tanh(self.table(ids))
        return ops.einsum("btd,vd->btv", hidden, ops.cast(self.table.embeddings, hidden.dtype))


@parity.case(op="Embedding", examples=[{"vocabulary": 13}], vocabulary=vocabularies, length=lengths)
def tied_embedding(vocabulary=48, length=5):
    ids = keras.Input((length,), dtype="int32")
    return language_model(ids, TiedTable(vocabulary)(ids))
