"""keras-hub's mixtures of experts under our engine: parity run examples/engine_experts.py

Four experts are shared out among two ranks. Three don't divide, so each is cut by hidden unit.
"""

import keras_hub

import parity

case = parity.case(examples=[{"vocabulary": 101, "heads": 3, "hidden": 14, "experts": 3}])
WIDTH = 24


def key_value_heads(heads):
    return 1 if heads % 2 else heads // 2


@case
def mixtral(vocabulary=48, heads=4, hidden=24, experts=4):
    backbone = keras_hub.models.MixtralBackbone
    return backbone(vocabulary, 1, heads, WIDTH, hidden, key_value_heads(heads), experts)


@case
def qwen_moe(vocabulary=48, heads=4, hidden=24, experts=4):
    """Each expert's gate and up kernels are one matrix, and a shared expert sees every token."""
    backbone = keras_hub.models.QwenMoeBackbone
    widths = (WIDTH, hidden, hidden, hidden)
    return backbone(vocabulary, 1, heads, key_value_heads(heads), *widths, experts, top_k=2)
