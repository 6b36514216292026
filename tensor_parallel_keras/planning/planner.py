"""Model in, a placement for each weight out."""

import math
import numbers
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import keras

from tensor_parallel_keras import runtimes
from tensor_parallel_keras.keras_private import own_weights
from tensor_parallel_keras.naming import Weight, named_layers, named_weights
from tensor_parallel_keras.plan import Placement, Plan
from tensor_parallel_keras.planning.exact import SMALL_MODEL, choose_exact
from tensor_parallel_keras.planning.layouts import requested_axes
from tensor_parallel_keras.planning.pairing import Option, choose
from tensor_parallel_keras.planning.recording import has_call, record_flow
from tensor_parallel_keras.planning.rules import Split, axis_in, main_weight, splits_of


@dataclass(frozen=True)
class _World:
    size: int
    uneven: bool

    def fits(self, length: int) -> bool:
        """Uneven shards are as long as the first while they last, and none may be empty."""
        if self.uneven:
            return math.ceil(length / self.size) * (self.size - 1) < length
        return length % self.size == 0


def plan_model(
    model: keras.Layer,
    world_size: int,
    layout: Any = None,
    *,
    even: bool = False,
    exact: bool | None = None,
) -> Plan:
    """How Keras' current backend would split `model`. It needs no devices and changes nothing.

    `layout` overrides the plan. It maps a regular expression, matched against whole weight names,
    to axes such as `[None, "model"]`; a `keras.distribution.LayoutMap` will do too. `even` rules
    out uneven shards even where the backend has them.

    With `exact=True` no sum in the forward pass is split, and `exact=False` gives Megatron's pairs.
    Left out, it is true for a small model with no `layout`, if most of its weights stay split.
    """
    _check(model, world_size)
    if not isinstance(exact, bool | None):
        raise TypeError(f"exact must be True, False or None, not {exact!r}.")
    world = _World(int(world_size), runtimes.current().Runtime.uneven and not even)
    if exact is None and layout is None and _size(model) <= SMALL_MODEL:
        plan = _plan(model, world, None, exact=True)
        if plan.split_fraction > 0.5:
            return plan
    return _plan(model, world, layout, bool(exact))


def _size(model: keras.Layer) -> int:
    return sum(math.prod(weight.shape) for weight in model.weights)


def _plan(model: keras.Layer, world: _World, layout: Any, exact: bool) -> Plan:
    runtime = runtimes.current().Runtime
    weights = _with_their_users(model)
    requested = requested_axes(layout, weights)
    names = {id(layer): name for name, layer in named_layers(model).items()}
    by_layer = defaultdict(list)
    for weight in weights:
        by_layer[names[id(weight.layer)]].append(weight)

    options = {name: _options(own, requested, world) for name, own in by_layer.items()}
    chosen: dict[str, Split] = {} if exact else choose(options, record_flow(model))
    whole: dict[str, str] = {}
    for name, own in by_layer.items() if exact else ():
        if options[name]:
            chosen[name], whole[name] = choose_exact(own[0].layer, options[name], world.size)
    holders = _holders(model)
    placements = []
    for weight in weights:
        split = chosen.get(names[id(weight.layer)])
        if weight.name in requested:
            placement = _as_requested(weight, requested[weight.name], split, world)
        else:
            own = by_layer[names[id(weight.layer)]]
            placement = _as_planned(weight, split, own, requested, world)
        if placement.state == "split":
            placement = runtime.limit(weight.layer, placement)
        if placement.state == "split" and (reason := whole.get(names[id(weight.layer)])):
            placement = replace(placement, state="gathered", reason=reason)
        for holder in holders[id(weight.layer)]:
            if placement.state == "split":
                placement = runtime.limit_inside(holder, placement)
        placements.append(placement)
    return Plan(world.size, tuple(placements), exact)


def _check(model: Any, world_size: Any) -> None:
    if not isinstance(model, keras.Layer):
        raise TypeError(f"model must be a Keras 3 model, not {type(model).__name__}.")
    if isinstance(world_size, bool) or not isinstance(world_size, numbers.Integral):
        raise TypeError(f"world_size must be a whole number, not {world_size!r}.")
    if world_size < 1:
        raise ValueError(f"world_size must be at least 1, not {world_size}.")
    unbuilt_inside = not all(layer.built for layer in named_layers(model).values())
    built = model.built or (not has_call(model) and bool(model.weights))
    if not built or (unbuilt_inside and not model.weights):
        raise ValueError(
            f"The model {model.name} is not built, so it has no weights to split. Start it with a "
            "keras.Input, or call it on one batch first."
        )


def _with_their_users(model: keras.Layer) -> list[Weight]:
    """A weight that several layers hold is planned by the first whose rule mentions it."""
    users: dict[int, keras.Layer] = {}
    for layer in named_layers(model).values():
        mentioned = {name for split in splits_of(layer) or () for name in split.axes}
        for variable in own_weights(layer):
            if variable.name in mentioned:
                users.setdefault(id(variable), layer)
    return [replace(w, layer=users.get(id(w.variable), w.layer)) for w in named_weights(model)]


def _holders(model: keras.Layer) -> dict[int, list[keras.Layer]]:
    """The layers that each layer lies inside, by its `id()`."""
    holders = defaultdict(list)
    for holder in named_layers(model).values():
        for layer in list(named_layers(holder).values())[1:]:
            holders[id(layer)].append(holder)
    return holders


def _options(own: list[Weight], requested: dict[str, int | None], world: _World) -> list[Option]:
    """The splits of one layer that fit the world and the user's layout, best first."""
    layer = own[0].layer
    main = next((weight for weight in own if weight.variable is main_weight(layer)), None)
    if main is None:  # no rule, or the kernel is tied to an earlier layer's
        return []
    if layer.quantization_mode:
        if requested.get(main.name, 0) is None:
            return []
        pattern = f"{main.name.rpartition('/')[0]}/.*".lstrip("/")
        raise ValueError(
            f"The layer {layer.name} is quantised ({layer.quantization_mode}) and cannot be split. "
            "Wrap the float model and quantise tp.original_model afterwards, or keep this layer "
            f"whole with layout={{{pattern!r}: []}}."
        )
    options = []
    for split in splits_of(layer) or ():
        axes = {weight.name: axis_in(split, weight.variable) for weight in own}
        if axes[main.name] != requested.get(main.name, axes[main.name]):
            continue
        cut = [weight for weight in (main, *own) if axes[weight.name] is not None]
        lengths = [weight.variable.shape[axes[weight.name]] for weight in cut]
        if lengths and all(map(world.fits, lengths)):
            divides = all(length % world.size == 0 for length in lengths)
            options.append(Option(split, lengths[0], divides))

    def lateness(option: Option) -> tuple[bool, bool]:
        split = option.split
        return not option.divides and (split.even or split.last_resort), split.last_resort

    return sorted(options, key=lateness)


def _place(weight: Weight, state: Any, axis: int | None, reason: str) -> Placement:
    variable = weight.variable
    shape = tuple(variable.shape)
    return Placement(weight.name, shape, variable.dtype, state, axis, reason, variable.path)


def _as_requested(
    weight: Weight, axis: int | None, split: Split | None, world: _World
) -> Placement:
    if axis is None:
        return _place(weight, "replicated", None, "as the layout asks")
    length = weight.variable.shape[axis]
    if not world.fits(length):
        raise ValueError(
            f"The layout splits axis {axis} of {weight.name}, but this backend cannot share its "
            f"length, {length}, among {world.size} ranks. Choose another axis or world size."
        )
    if split and axis_in(split, weight.variable) == axis:
        return _place(weight, "split", axis, f"as the layout asks: {split.reason}")
    return _place(weight, "gathered", axis, "as the layout asks; no rule computes on these shards")


def _as_planned(
    weight: Weight, split: Split | None, own: list[Weight], requested: dict, world: _World
) -> Placement:
    axis = axis_in(split, weight.variable) if split else None
    if split and axis is not None:
        return _place(weight, "split", axis, split.reason)
    layer, splits = weight.layer, splits_of(weight.layer)
    if split:
        reason = "needed whole by every shard of its layer"
    elif splits is None:
        reason = f"no rule for {type(layer).__name__}"
    elif not splits:
        reason = "a gain or statistic, too small to be worth a collective"
    elif any(w.name in requested for w in own):
        reason = "follows the layout of its layer"
    elif all(w.variable is not main_weight(layer) for w in own):
        reason = "its layer has no kernel of its own to split"
    else:
        reason = f"the sizes of its layer do not divide among {world.size} ranks"
    return _place(weight, "replicated", None, reason)
