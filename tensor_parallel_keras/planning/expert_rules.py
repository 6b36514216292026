"""The rule for keras-hub's banks of experts, which hold all of their matrices in stacks."""

import keras

from tensor_parallel_keras.keras_private import own_weights
from tensor_parallel_keras.planning.rules import Split, register_hub_rule


@register_hub_rule("Gemma4MoEBlock")
def _experts_and_their_sum(layer: keras.Layer) -> list[Split]:
    return _splits(layer, output_axis=None)


@register_hub_rule(
    "GptOssExperts", "MixtralMoeExperts", "Qwen3MoeExperts", "Qwen3_5MoeExperts", "QwenMoeExperts"
)
def _experts(layer: keras.Layer) -> list[Split]:
    """Its output is stacked too: experts, tokens, width."""
    return _splits(layer, output_axis=0)


def _splits(layer: keras.Layer, output_axis: int | None) -> list[Split]:
    weights = own_weights(layer)
    *inward, outward = (each for each in weights if each.ndim == 3)
    by_expert = Split(
        {each.name: 0 for each in (*inward, *weights)},
        "by expert",
        output_axis=output_axis,
        even=True,
    )
    by_unit = {each.name: 2 for each in inward} | {outward.name: 1}
    return [by_expert, Split(by_unit, "by each expert's hidden units", last_resort=True)]
