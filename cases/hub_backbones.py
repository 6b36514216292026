"""Two-block keras-hub backbones with random weights, split with no hand-written layout."""

from _catalogue_parts import WIDTH, sizes
from hypothesis import strategies as st

import parity
from parity.frameworks.keras.hub import import_keras_hub

common = {
    "needs": "keras_hub",
    "examples": [{"vocabulary": 101, "heads": 3, "hidden": 13}],
    "vocabulary": st.integers(2, 200),
    "heads": st.sampled_from([1, 2, 3, 4, 6]),  # each leaves an even head size, as rotation needs
    "hidden": sizes,
}


def key_value_heads(heads):
    return 1 if heads % 2 else heads // 2


@parity.case(op="GPT2Backbone", **common)
def gpt2(vocabulary=48, heads=4, hidden=48):
    backbone = import_keras_hub().models.GPT2Backbone
    return backbone(vocabulary, 2, heads, WIDTH, hidden, max_sequence_length=WIDTH)


@parity.case(op="Llama3Backbone", **common)
def llama3(vocabulary=48, heads=4, hidden=48):
    backbone = import_keras_hub().models.Llama3Backbone
    return backbone(vocabulary, 2, heads, WIDTH, hidden, key_value_heads(heads))


@parity.case(op="GemmaBackbone", **common)
def gemma(vocabulary=48, heads=4, hidden=24):
    """Its attention kernels have the head axis first, and its width counts both gates."""
    backbone = import_keras_hub().models.GemmaBackbone
    return backbone(vocabulary, 2, heads, key_value_heads(heads), WIDTH, 2 * hidden, head_dim=6)


@parity.case(op="DistilBertBackbone", **common)
def distilbert(vocabulary=48, heads=4, hidden=48):
    backbone = import_keras_hub().models.DistilBertBackbone
    return backbone(vocabulary, 2, heads, WIDTH, hidden, max_sequence_length=WIDTH)
