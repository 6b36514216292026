"""Joins what the replicas of a data-parallel model computed, and explains how they go wrong."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import keras
import numpy as np

from parity.keras_models.names import named_layers
from parity.keras_models.recipe import Recipe
from parity.results import Divergence
from parity.running.sides import Observation
from parity.trace import Key, Trace, Value

Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Share:
    """One replica's part in a forward and backward pass."""

    forward: dict[str, np.ndarray]
    inputs: dict[str, np.ndarray | None]
    """The gradients of its share of the batch."""


@dataclass(frozen=True)
class Seen:
    """What one process saw of a pass."""

    shares: list[Share]
    summed: Trace
    """The loss and the weights' gradients, which the strategy has summed over all replicas."""
    predicted: dict[str, np.ndarray]


def joined(processes: Sequence[Seen], whole: Shapes) -> Observation:
    """`whole` gives the shape of each forward tensor on one device."""
    shares = [share for seen in processes for share in seen.shares]
    trace: Trace = {}
    left_out = {}
    for name in shares[0].forward:
        parts = [share.forward[name] for share in shares if name in share.forward]
        value = _side_by_side(parts, whole.get(name))
        if value is not None:
            trace[Key("forward", name)] = value
        elif name.startswith("output (training)"):
            trace[Key("forward", name)] = parts  # each must then be the whole
        else:
            left_out[name] = "each replica has its own, and they don't join along a batch axis"
    training = {key: trace.pop(key) for key in list(trace) if key.layer == "output (training)"}
    for name in processes[0].predicted:
        trace[Key("forward", name)] = agreed([seen.predicted[name] for seen in processes])
    trace |= training
    for key in processes[0].summed:
        trace[key] = agreed([seen.summed[key] for seen in processes])
    for name in shares[0].inputs:
        found = [each for share in shares if (each := share.inputs[name]) is not None]
        complete = len(found) == len(shares)
        trace[Key("gradient", f"input:{name}")] = np.concatenate(found) if complete else None
    return Observation(trace, left_out=left_out)


def agreed(copies: Sequence[Value]) -> Value:
    """One copy if all are the same; else all, for the judge."""
    arrays = [each for each in copies if isinstance(each, np.ndarray)]
    if len(arrays) < len(copies):
        return None
    return arrays[0] if all(each.tobytes() == arrays[0].tobytes() for each in arrays) else arrays


def _side_by_side(parts: list[np.ndarray], whole: tuple[int, ...] | None) -> np.ndarray | None:
    if whole is None or any(part.ndim != len(whole) for part in parts):
        return None
    cut = [axis for axis, size in enumerate(whole) if any(p.shape[axis] != size for p in parts)]
    if len(cut) == 1 and sum(part.shape[cut[0]] for part in parts) == whole[cut[0]]:
        return np.concatenate(parts, cut[0])
    return parts[0] if not cut and isinstance(agreed(parts), np.ndarray) else None


def batch_size(recipe: Recipe, batch: Mapping[str, np.ndarray]) -> int:
    return len(batch[keras.tree.flatten(recipe.nest.x)[0]])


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
    place = failure.layer.partition("#")[0]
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
