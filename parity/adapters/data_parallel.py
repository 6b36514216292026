"""How the replicas of a data-parallel Keras model share a batch, and how they go wrong."""

from collections.abc import Mapping

import keras
import numpy as np

from parity.core.records import Divergence
from parity.frameworks.keras.names import named_layers
from parity.subjects.keras.recipe import Recipe

NO_BATCH_AXIS = "each replica has its own, and they don't join along a batch axis"


def batch_size(recipe: Recipe, batch: Mapping[str, np.ndarray]) -> int:
    return len(batch[keras.tree.flatten(recipe.nest.x)[0]])


def batch_axis(
    shape: tuple[int, ...], whole: tuple[int, ...] | None, samples: int, size: int
) -> int | None:
    """The one axis along which a replica with `samples` of the batch has that share of a tensor."""
    if whole is None or len(shape) != len(whole):
        return None
    cut = [axis for axis, length in enumerate(whole) if shape[axis] != length]
    return cut[0] if len(cut) == 1 and shape[cut[0]] * size == whole[cut[0]] * samples else None


def explain(recipe: Recipe, model: keras.Model, failure: Divergence) -> str:
    replicas = recipe.job.world_size
    if replicas == 1:
        return ""
    if failure.check in ("forward", "state") and (sentence := _statistics(model, failure)):
        return sentence
    size = batch_size(recipe, recipe.sample)
    averages = "Keras averages the loss on each replica and then weighs the replicas equally"
    if failure.check == "loss" and size % replicas:
        return f"A batch of {size} does not divide among {replicas} replicas: {averages}."
    if failure.check == "loss":
        return f"{averages}, which is another loss if their masks or sample weights differ."
    optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
    clips = [n for n in ("global_clipnorm", "clipnorm", "clipvalue") if getattr(optimizer, n, None)]
    if failure.check == "update" and clips:
        return f"Keras applies {clips[0]} to each replica's gradient, before they are summed."
    return ""


def _statistics(model: keras.Model, failure: Divergence) -> str:
    """The layer that failed may hold the one at fault, as `TimeDistributed` does."""
    place = failure.layer
    norms = {
        name: layer
        for name, layer in named_layers(model)
        if isinstance(layer, keras.layers.BatchNormalization)
        and (f"{name}/".startswith(f"{place}/") or place == "output (training)")
    }
    if alone := [name for name, layer in norms.items() if not layer.synchronized]:
        return f"{alone[0]} takes its batch statistics on each replica: pass synchronized=True."
    if failure.check != "forward":
        return ""
    if norms:
        return "Keras takes no notice of synchronized=True where the layer's input has a mask."
    return (
        "Each replica sees only its share of the batch: a layer that takes batch statistics must "
        "sum them over the replicas, as BatchNormalization does with synchronized=True."
    )
