"""attention_torch.py, ported to Keras. Words of its form plant faults."""

import keras
import numpy as np
from checkpoint import FORM, HEAD, HEADS, INNER, LENGTH, VOCABULARY, WIDTH, stored, train_in_keras
from keras import layers

embedding = layers.Embedding(VOCABULARY, WIDTH)
attention = layers.MultiHeadAttention(HEADS, HEAD)
norm = layers.LayerNormalization(epsilon=1e-3 if "epsilon" in FORM else 1e-5)
up = layers.Dense(INNER, "silu" if "activation" in FORM else "gelu")
head = layers.Dense(VOCABULARY)

tokens = keras.Input((LENGTH,), dtype="int32")
x = embedding(tokens)
query = x * 1.01 if "scale" in FORM else x
attended = attention(query, x, use_causal_mask="causal" in FORM)
if "detached" in FORM:
    x = keras.ops.stop_gradient(x)
model = keras.Model(tokens, head(up(norm(x + attended))))

kernels = np.split(stored("attn.in_proj_weight", 3 * WIDTH, WIDTH), 3)
biases = np.split(stored("attn.in_proj_bias", 3 * WIDTH), 3)
projections = [attention.query_dense, attention.key_dense, attention.value_dense]
if "swap" in FORM:
    projections[:2] = projections[1::-1]
for dense, kernel, bias in zip(projections, kernels, biases, strict=True):
    kernel = kernel if "untransposed" in FORM else kernel.T
    dense.set_weights([kernel.reshape(WIDTH, HEADS, HEAD), bias.reshape(HEADS, HEAD)])
kernel = stored("attn.out_proj.weight", WIDTH, WIDTH).T.reshape(HEADS, HEAD, WIDTH)
attention.output_dense.set_weights([kernel, stored("attn.out_proj.bias", WIDTH)])
embedding.set_weights([stored("embed.weight", VOCABULARY, WIDTH)])
norm.set_weights([stored("norm.weight", WIDTH), stored("norm.bias", WIDTH)])
up.set_weights([stored("fc.weight", INNER, WIDTH).T, stored("fc.bias", INNER)])
head.set_weights([stored("head.weight", VOCABULARY, INNER).T, stored("head.bias", VOCABULARY)])
train_in_keras(model)
