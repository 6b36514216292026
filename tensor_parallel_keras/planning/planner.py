"""Model in, a placement for each weight out."""

from typing import Any

import keras

from tensor_parallel_keras import runtimes
from tensor_parallel_keras.naming import named_weights
from tensor_parallel_keras.plan import Placement, Plan
from tensor_parallel_keras.planning.rules import splits_of


def plan_model(
    model: keras.Layer, world_size: int, layout: Any = None, *, even: bool = False
) -> Plan:
    runtime = runtimes.current().Runtime
    placements = []
    chosen = {}
    open_width = None
    for weight in named_weights(model):
        layer, variable = weight.layer, weight.variable
        if id(layer) not in chosen:
            shape = tuple(variable.shape)
            ways = [
                way
                for way in splits_of(layer) or ()
                if variable.name in way.axes and shape[way.axes[variable.name]] % world_size == 0
            ]
            if layer.name not in ("key", "value", "gate", "query"):
                rows = [
                    way
                    for way in ways
                    if way.input_axis and shape[way.axes[variable.name]] == open_width
                ]
                ways = rows + ways
            way = chosen[id(layer)] = ways[0] if ways else None
            open_width = shape[way.axes[variable.name]] if way and way.output_axis else None
        way = chosen[id(layer)]
        shape = tuple(variable.shape)
        if way and variable.name in way.axes:
            place = ("split", way.axes[variable.name] % len(shape), way.reason)
        else:
            place = ("replicated", None, "no rule")
        placement = Placement(weight.name, shape, variable.dtype, *place, path=variable.path)
        placements.append(placement if place[1] is None else runtime.limit(layer, placement))
    return Plan(world_size, tuple(placements))
