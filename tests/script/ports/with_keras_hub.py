"""with_transformers.py, ported to keras-hub. Words of its form plant faults."""

# ruff: noqa: E402
import sys

sys.modules["tensorflow"] = None  # keras-hub would import it, which only costs time
import tensor_parallel_keras  # noqa: F401  (it restores names that keras-hub needs)

# isort: split
import keras
import keras_hub
import numpy as np
from checkpoint import FORM, HEAD, HEADS, INNER, LENGTH, VOCABULARY, WIDTH, stored, train_in_keras

SIZES = {"vocabulary_size": VOCABULARY, "hidden_dim": WIDTH, "intermediate_dim": INNER}


def load(layer, *arrays):
    layer.set_weights([a.reshape(w.shape) for a, w in zip(arrays, layer.weights, strict=True)])


def gpt2():
    def pair(name, *shape):
        name = f"transformer.{name}"
        return stored(f"{name}.weight", *shape), stored(f"{name}.bias", shape[-1])

    backbone = keras_hub.models.GPT2Backbone(
        **SIZES, num_layers=2, num_heads=HEADS, max_sequence_length=LENGTH, dropout=0
    )
    load(backbone.token_embedding, stored("transformer.wte.weight", VOCABULARY, WIDTH))
    load(backbone.position_embedding, stored("transformer.wpe.weight", LENGTH, WIDTH))
    load(backbone.layer_norm, *pair("ln_f", WIDTH))
    for number, block in enumerate(backbone.transformer_layers):
        attention, name = block._self_attention_layer, f"h.{number}"
        kernels, biases = (
            np.split(a, 3, -1) for a in pair(f"{name}.attn.c_attn", WIDTH, 3 * WIDTH)
        )
        denses = [attention.query_dense, attention.key_dense, attention.value_dense]
        if "swap" in FORM and number == 1:
            denses[:2] = denses[1::-1]
        for dense, kernel, bias in zip(denses, kernels, biases, strict=True):
            load(dense, kernel, bias)
        load(attention.output_dense, *pair(f"{name}.attn.c_proj", WIDTH, WIDTH))
        load(block._self_attention_layer_norm, *pair(f"{name}.ln_1", WIDTH))
        load(block._feedforward_layer_norm, *pair(f"{name}.ln_2", WIDTH))
        load(block._feedforward_intermediate_dense, *pair(f"{name}.mlp.c_fc", WIDTH, INNER))
        load(block._feedforward_output_dense, *pair(f"{name}.mlp.c_proj", INNER, WIDTH))
    if "activation" in FORM:  # GPT-2 has the approximation by tanh
        block._feedforward_intermediate_dense.activation = keras.activations.gelu
    return backbone


def llama():
    backbone = keras_hub.models.LlamaBackbone(
        **SIZES,
        num_layers=2,
        num_query_heads=HEADS,
        num_key_value_heads=HEADS // 2,
        rope_max_wavelength=500_000 if "wavelength" in FORM else 10_000,
        layer_norm_epsilon=1e-5 if "epsilon" in FORM else 1e-6,
    )
    tables = (
        stored(f"{each}.weight", VOCABULARY, WIDTH) for each in ("model.embed_tokens", "lm_head")
    )
    load(backbone.token_embedding, next(tables), next(tables).T)
    load(backbone.layer_norm, stored("model.norm.weight", WIDTH))
    for number, block in enumerate(backbone.transformer_layers):
        attention = block._self_attention_layer
        for layer, name, shape in [
            (attention._query_dense, "self_attn.q_proj", (WIDTH, WIDTH)),
            (attention._key_dense, "self_attn.k_proj", (HEADS // 2 * HEAD, WIDTH)),
            (attention._value_dense, "self_attn.v_proj", (HEADS // 2 * HEAD, WIDTH)),
            (attention._output_dense, "self_attn.o_proj", (WIDTH, WIDTH)),
            (block._self_attention_layernorm, "input_layernorm", (WIDTH,)),
            (block._feedforward_layernorm, "post_attention_layernorm", (WIDTH,)),
            (block._feedforward_gate_dense, "mlp.gate_proj", (INNER, WIDTH)),
            (block._feedforward_intermediate_dense, "mlp.up_proj", (INNER, WIDTH)),
            (block._feedforward_output_dense, "mlp.down_proj", (WIDTH, INNER)),
        ]:
            load(layer, stored(f"model.layers.{number}.{name}.weight", *shape).T)
    return backbone


backbone = llama() if "llama" in FORM else gpt2()
tokens = keras.Input((LENGTH,), dtype="int32")
hidden = backbone({"token_ids": tokens, "padding_mask": keras.ops.ones_like(tokens)})
train_in_keras(keras.Model(tokens, backbone.token_embedding(hidden, reverse=True)))
