"""The blocks that real networks are made of."""

import keras
from _catalogue_layers import Experts, GatedMLP, Positions, RotaryAttention
from _catalogue_parts import WIDTH, chain, head_counts, sizes
from hypothesis import strategies as st
from keras import layers

import parity

LENGTH = 5
vocabularies = st.integers(2, 200)


def feed_forward(x, hidden):
    y = layers.Dense(hidden, activation="gelu")(layers.LayerNormalization()(x))
    return x + layers.Dense(WIDTH)(y)


def attend(x, heads, memory=None, **options):
    y = layers.LayerNormalization()(x)
    return x + layers.MultiHeadAttention(heads, 6)(y, y if memory is None else memory, **options)


def token_table(vocabulary, tied):
    initializer = keras.initializers.RandomNormal(0, 0.3)
    return layers.ReversibleEmbedding(vocabulary, WIDTH, tied, initializer)


def classifier(inputs, logits):
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    return parity.KerasModel(keras.Model(inputs, logits), loss=loss)


@parity.case(op="MLP block", thorough=True, examples=[{"hidden": 13}], hidden=sizes)
def mlp(hidden=48):
    x = keras.Input((LENGTH, WIDTH))
    return keras.Model(x, feed_forward(x, hidden))


@parity.case(op="SwiGLU block", thorough=True, examples=[{"hidden": 13}], hidden=sizes)
def swiglu(hidden=48):
    return chain((LENGTH, WIDTH), GatedMLP(hidden))


@parity.case(
    op="GPT block",
    thorough=True,
    examples=[{"vocabulary": 101, "heads": 3, "hidden": 13}],
    vocabulary=vocabularies,
    heads=head_counts,
    hidden=sizes,
)
def gpt(vocabulary=48, heads=4, hidden=48):
    ids = keras.Input((LENGTH,), dtype="int32")
    table = token_table(vocabulary, tied=True)
    x = feed_forward(attend(Positions()(table(ids)), heads, use_causal_mask=True), hidden)
    return classifier(ids, table(layers.LayerNormalization()(x), reverse=True))


@parity.case(
    op="Llama block",
    thorough=True,
    examples=[{"vocabulary": 101, "groups": 3, "per_group": 3, "hidden": 13}],
    vocabulary=vocabularies,
    groups=st.integers(1, 4),
    per_group=st.integers(1, 3),
    hidden=sizes,
)
def llama(vocabulary=48, groups=2, per_group=2, hidden=48):
    """At four ranks there are fewer key/value heads than ranks."""
    ids = keras.Input((LENGTH,), dtype="int32")
    table = token_table(vocabulary, tied=False)
    x = table(ids)
    x = x + RotaryAttention(groups, per_group, 6)(layers.RMSNormalization()(x))
    x = x + GatedMLP(hidden)(layers.RMSNormalization()(x))
    return classifier(ids, table(layers.RMSNormalization()(x), reverse=True))


@parity.case(
    op="ViT block",
    thorough=True,
    examples=[{"heads": 3, "hidden": 13}],
    heads=head_counts,
    hidden=sizes,
)
def vit(heads=4, hidden=48):
    image = keras.Input((8, 8, 3))
    patches = layers.Reshape((4, WIDTH))(layers.Conv2D(WIDTH, 4, strides=4)(image))
    x = feed_forward(attend(Positions()(patches), heads), hidden)
    return classifier(image, layers.Dense(8)(layers.GlobalAveragePooling1D()(x)))


@parity.case(
    op="ResNet block",
    thorough=True,
    examples=[{"filters": 13}],
    filters=sizes,
    stride=st.integers(1, 2),
)
def resnet(filters=WIDTH, stride=2):
    def normalized_conv(x, kernel, stride):
        x = layers.Conv2D(filters, kernel, stride, "same", use_bias=False)(x)
        return layers.BatchNormalization()(x)

    image = keras.Input((4, 4, WIDTH))
    x = normalized_conv(layers.ReLU()(normalized_conv(image, 3, stride)), 3, 1)
    return keras.Model(image, layers.ReLU()(x + normalized_conv(image, 1, stride)))


@parity.case(
    op="Mixture of experts block",
    thorough=True,
    examples=[{"experts": 3, "hidden": 13}],
    experts=st.integers(2, 8),
    hidden=sizes,
)
def mixture_of_experts(experts=4, hidden=WIDTH):
    return chain((LENGTH, WIDTH), Experts(experts, hidden))


@parity.case(
    op="Encoder-decoder block",
    thorough=True,
    examples=[{"heads": 3, "hidden": 13}],
    heads=head_counts,
    hidden=sizes,
)
def encoder_decoder(heads=4, hidden=WIDTH):
    source = keras.Input((7, WIDTH), name="source")
    target = keras.Input((LENGTH, WIDTH), name="target")
    memory = attend(source, heads)
    x = attend(attend(target, heads, use_causal_mask=True), heads, memory)
    return keras.Model([source, target], feed_forward(x, hidden))
