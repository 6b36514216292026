"""Records one forward pass, without real values, to learn which layer feeds which."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import keras

from tensor_parallel_keras import keras_private, runtimes
from tensor_parallel_keras.copying import copy_model
from tensor_parallel_keras.naming import named_layers
from tensor_parallel_keras.planning import dataflow
from tensor_parallel_keras.planning.rules import splits_of

OUTPUT = "/output"
"""Stands for the model's output among a layer's consumers. No layer can have this name."""

_LOOPS = (keras.layers.RNN, keras.layers.TimeDistributed)
_LENGTHS = (8, 1, 64, 224)  # tried in turn for the axes that a model leaves open


@dataclass
class Flow:
    """The layers that can be split, by name and in the order they ran, and the links among them.

    A link passes through everything else: activations, reshapes, norms, attention's arithmetic.
    """

    producers: dict[str, set[str]] = field(default_factory=dict)
    output_shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)

    def consumers(self) -> dict[str, set[str]]:
        found: dict[str, set[str]] = {name: set() for name in self.producers}
        for name, producers in self.producers.items():
            for producer in producers:
                found[producer].add(name)
        return found


def record_flow(model: keras.Layer) -> Flow:
    """Where the whole cannot run on made-up inputs, its parts are recorded, with a warning."""
    # Running a layer can build it or leave tracers in it, so a throwaway copy runs.
    copy = copy_model(model, share_variables=True)
    watched = {
        name: layer
        for name, layer in named_layers(copy).items()
        if splits_of(layer) or isinstance(layer, _LOOPS)
    }
    flow = Flow()
    if (error := _record_or_parts(copy, watched, flow)) and has_call(model):
        warnings.warn(
            f"Could not trace {model.name} on the shapes it was built with "
            f"({type(error).__name__}: {str(error).strip().partition(chr(10))[0]}). Its layers are "
            "planned one by one, which is correct but may cost collectives. Put it in a "
            "keras.Model with keras.Input, or pass layout=.",
            stacklevel=4,
        )
    return flow


def has_call(model: keras.Layer) -> bool:
    """One that is defined by its `train_step` may have none. Only its parts are ever called."""
    return type(model).call is not keras.Model.call


def _record_or_parts(
    layer: keras.Layer, watched: dict[str, keras.Layer], flow: Flow
) -> Exception | None:
    inside = {id(part) for part in named_layers(layer).values()}
    watched = {name: part for name, part in watched.items() if id(part) in inside}
    if len(watched) < 2:
        return None
    errors: dict[str, Exception] = {}
    for args, kwargs in _made_up_inputs(layer):
        shapes = str([(x.shape, x.dtype) for x in keras.tree.flatten((args, kwargs))])
        if shapes in errors:
            continue
        try:
            part = _record(layer, watched, args, kwargs)
        except Exception as error:  # the model's own code, on inputs that may not suit it
            errors[shapes] = error
            continue
        part.producers[OUTPUT] |= flow.producers.get(OUTPUT, set())
        flow.producers.update(part.producers)
        flow.output_shapes.update(part.output_shapes)
        return None
    for child in keras_private.sublayers(layer):
        _record_or_parts(child, watched, flow)
    return next(iter(errors.values()), ValueError("it has no record of its input shapes"))


def _made_up_inputs(layer: keras.Layer) -> Iterator[tuple[tuple, dict]]:
    def tensor(shape: Any, dtype: str, length: int) -> keras.KerasTensor:
        filled = [size or (length if axis else 2) for axis, size in enumerate(shape)]
        return keras.KerasTensor(filled, dtype)

    inputs = keras_private.graph_inputs(layer)
    shapes = {k: v for k, v in keras_private.built_shapes(layer).items() if v is not None}
    for length in _LENGTHS:
        if inputs is not None:
            flat = [tensor(x.shape, x.dtype, length) for x in keras.tree.flatten(inputs)]
            yield (keras.tree.pack_sequence_as(inputs, flat),), {}
        elif shapes:
            for dtype in (layer.input_dtype, "int32"):
                make = functools.partial(tensor, dtype=dtype, length=length)
                first, *rest = (keras.tree.map_shape_structure(make, s) for s in shapes.values())
                names = [name.removesuffix("_shape") for name in shapes][1:]
                yield (first,), dict(zip(names, rest, strict=True))


def _record(layer: keras.Layer, watched: dict[str, keras.Layer], args: tuple, kwargs: dict) -> Flow:
    recorders = []

    def run(*args: Any, **kwargs: Any) -> None:
        with contextlib.ExitStack() as stack:
            recorder = _Recorder(stack.enter_context(runtimes.current(dataflow.__name__).tracing()))
            for part in named_layers(layer).values():
                stack.enter_context(keras_private.without_remat(part))
            for name, part in watched.items():
                watch = functools.partial(recorder.call, name)
                stack.enter_context(keras_private.watching_calls(part, watch))
            outputs = layer(*args, **kwargs)
            recorder.flow.producers[OUTPUT] = recorder.sources(outputs)
            recorders.append(recorder)

    with warnings.catch_warnings(action="ignore"):  # the real run will give them
        keras_private.run_abstractly(run, *args, **kwargs)
    return recorders[-1].flow


class _Recorder:
    def __init__(self, operands: Callable) -> None:
        self.flow = Flow()
        self._operands = operands
        self._made_by: dict[int, tuple[str, Any]] = {}  # holds the tensor, to keep its id taken
        self._inside = False

    def call(self, name: str, call: Callable, /, *args: Any, **kwargs: Any) -> Any:
        if self._inside:
            return call(*args, **kwargs)
        self.flow.producers.setdefault(name, set()).update(self.sources((args, kwargs)))
        self._inside = True
        outputs = call(*args, **kwargs)
        self._inside = False
        for tensor in _tensors(outputs):
            self._made_by[id(tensor)] = name, tensor
            self.flow.output_shapes.setdefault(name, tuple(tensor.shape))
        return outputs

    def sources(self, values: Any) -> set[str]:
        """The nearest watched layers upstream."""
        found, seen, stack = set(), {}, _tensors(values)
        while stack:
            tensor = stack.pop()
            if id(tensor) in self._made_by:
                found.add(self._made_by[id(tensor)][0])
            elif id(tensor) not in seen:
                seen[id(tensor)] = tensor
                stack.extend(self._operands(tensor))
        return found


def _tensors(values: Any) -> list[Any]:
    return [value for value in keras.tree.flatten(values) if keras.ops.is_tensor(value)]
