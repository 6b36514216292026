"""Works out what a model takes and what its loss wants, where the subject does not say."""

import contextlib
import re
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from parity.core.arrays import is_whole
from parity.core.errors import CaseError, UsageError
from parity.core.files.data import read_data
from parity.core.jobs import Job
from parity.core.sides import Batch
from parity.frameworks.keras import backends, private
from parity.frameworks.keras.capture import named_leaves, wrapped_calls
from parity.frameworks.keras.nest import Nest
from parity.subjects.keras import KerasModel
from parity.subjects.keras.inputs import Field, KerasInputs
from parity.subjects.keras.meshes import model_shares
from parity.subjects.keras.recipe import loss_of
from parity.subjects.keras.specs import as_arrays, input_specs


def inputs_for(
    job: Job, subject: KerasModel, draw_targets: bool = True
) -> tuple[Nest, KerasInputs]:
    model = subject.model
    x, y = (subject.x, subject.y) if job.data is None else _from_file(job, subject)
    given: Batch = {}
    fields: dict[str, Field] = {}

    def keys(prefix: str, nest: Any) -> Any:
        names = [name.removeprefix("x:") for name, _ in named_leaves(prefix, nest)]
        return keras.tree.pack_sequence_as(nest, names)

    def supply(prefix: str, nest: Any) -> Any:
        if nest is None:
            return None
        arrays = as_arrays(nest)
        names = keys(prefix, arrays)
        if prefix == "x" and not isinstance(arrays, dict):
            with contextlib.suppress(CaseError, ValueError):  # it has no signature, or another
                names = keras.tree.pack_sequence_as(arrays, _input_names(input_specs(model)))
        given.update(zip(keras.tree.flatten(names), keras.tree.flatten(arrays), strict=True))
        return names

    if x is None:
        specs = input_specs(model)
        x_keys = keras.tree.pack_sequence_as(specs, _input_names(specs))
        named = dict(zip(keras.tree.flatten(x_keys), keras.tree.flatten(specs), strict=True))
        fields |= _input_fields(model, x_keys, named, subject.batch_size)
        floats = tuple(name for name, each in fields.items() if each.kind == "normal")
    else:
        x_keys = supply("x", x)
        floats = tuple(name for name, array in given.items() if not is_whole(array))

    if y is None and draw_targets:
        inputs = KerasInputs(fields, given, frozenset(), False, 1).draw(np.random.default_rng(0))
        # Not Keras' symbolic shapes, which are wrong for some einsum equations.
        outputs = backends.current().output_shapes(
            model, keras.tree.map_structure(inputs.get, x_keys)
        )
        y_keys = keys("y", outputs)
        fields |= zip(keras.tree.flatten(y_keys), _target_fields(subject, outputs), strict=True)
    else:
        y_keys = supply("y", y)
    nest = Nest(x_keys, y_keys, supply("sample_weight", subject.sample_weight), floats)
    parts = model_shares(job.mesh), job.accumulate
    return nest, KerasInputs(fields, given, frozenset(floats), x is None, *parts)


def _input_names(specs: Any) -> list[str]:
    """The keys of a dict, else the names that the model's author chose, else x, x:0, x:1."""
    if isinstance(specs, dict):
        return [name.removeprefix("x:") for name, _ in named_leaves("x", specs)]
    return [
        fallback if re.fullmatch(r"(keras_tensor|input_layer)(_\d+)?|y", spec.name) else spec.name
        for fallback, spec in named_leaves("x", specs)
    ]


def _from_file(job: Job, subject: KerasModel) -> tuple[Any, Any]:
    assert job.data is not None
    arrays = read_data(job.data)
    y = arrays.pop("y", None)
    try:
        specs = input_specs(subject.model)
    except CaseError:
        return next(iter(arrays.values())) if len(arrays) == 1 else arrays, y
    leaves = keras.tree.flatten(specs)
    names = list(arrays) if len(leaves) == len(arrays) == 1 else _input_names(specs)
    if set(names) != set(arrays):
        raise UsageError(
            f"{job.data}: it holds {sorted(arrays)}, but the model's inputs are {names} (and y)"
        )
    for name, spec in zip(names, leaves, strict=True):
        shape = arrays[name].shape
        if len(shape) != len(spec.shape) or any(
            wanted not in (None, size) for wanted, size in zip(spec.shape, shape, strict=True)
        ):
            raise UsageError(
                f"{job.data}: {name} has shape {shape}, but the model takes {spec.shape}"
            )
    values = [arrays[name].astype(spec.dtype) for name, spec in zip(names, leaves, strict=True)]
    return keras.tree.pack_sequence_as(specs, values), y


def _input_fields(
    model: keras.Model, keys: Any, specs: dict[str, Any], batch_size: int
) -> dict[str, Field]:
    fields = {}
    for name, spec in specs.items():
        free = 16 if len(spec.shape) < 4 else 32
        shape = (spec.shape[0] or batch_size, *(size or free for size in spec.shape[1:]))
        if spec.dtype == "string":
            raise CaseError(f"input {name} takes strings; check the model behind the preprocessing")
        if spec.dtype == "bool" or re.search(r"(^|[_\W])masks?($|[_\W])", name.lower()):
            fields[name] = Field(shape, spec.dtype, "mask")
        elif keras.backend.is_int_dtype(spec.dtype):
            fields[name] = Field(shape, spec.dtype, "ids", _smallest_table(model))
        else:
            fields[name] = Field(shape, "float32" if spec.dtype != "float64" else spec.dtype)
    for name, tables in _tables_read(model, keys, specs, fields).items():
        count = min(table.input_dim for table in tables)
        padded = any(table.mask_zero for table in tables)
        fields[name] = replace(fields[name], kind="ids", count=count, padded=padded)
    return fields


def _embeddings(model: keras.Model) -> list[Any]:
    return [each for each in private.all_layers(model) if isinstance(each, keras.layers.Embedding)]


def _smallest_table(model: keras.Model) -> int:
    sizes = [each.input_dim for each in _embeddings(model)]
    sizes += [getattr(each, "num_tokens", None) for each in private.all_layers(model)]
    return min((size for size in sizes if isinstance(size, int)), default=8)


class _SeenAll(BaseException):
    """Ends a forward pass early. Keras would rewrap an ordinary exception."""


def _tables_read(
    model: keras.Model, keys: Any, specs: dict[str, Any], fields: dict[str, Field]
) -> dict[str, list[Any]]:
    """The embeddings that each input is looked up in, whatever its dtype."""
    embeddings = _embeddings(model)
    suspects = [name for name, each in fields.items() if each.kind != "mask"]
    found = {
        name: tables
        for name in suspects
        if (tables := [each for each in private.consumers(specs[name]) if each in embeddings])
    }
    unseen = {id(each) for each in embeddings} - {id(t) for each in found.values() for t in each}
    if not unseen or not (suspects := [name for name in suspects if name not in found]):
        return found

    # The lookup is inside some layer: feed each input its own bits, and see where they arrive.
    rng = np.random.default_rng(0)
    bits = {
        name: (rng.integers(2, size=each.shape) if name in suspects else np.ones(each.shape))
        for name, each in fields.items()
    }

    def spy(index: str, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        table = embeddings[int(index)]
        with contextlib.suppress(TypeError, ValueError, NotImplementedError):  # inside a loop
            ids = keras.ops.convert_to_numpy(args[0] if args else kwargs["inputs"])
            for name in suspects:
                if np.array_equal(ids.reshape(-1), bits[name].reshape(-1)):
                    found.setdefault(name, []).append(table)
        unseen.discard(id(table))
        if not unseen:
            raise _SeenAll
        return call(*args, **kwargs)

    spied = [(str(index), each) for index, each in enumerate(embeddings)]
    with wrapped_calls(spied, spy), contextlib.suppress(_SeenAll):
        model(keras.tree.map_structure(lambda n: bits[n].astype(fields[n].dtype), keys))
    return found


def _target_fields(subject: KerasModel, outputs: Any) -> list[Field]:
    leaves = keras.tree.flatten(outputs)
    loss = loss_of(subject)
    if isinstance(loss, dict) and not isinstance(outputs, dict):
        losses = [loss.get(name) for name in getattr(subject.model, "output_names", [])]
    else:
        losses = keras.tree.flatten(loss)
    if len(losses) != len(leaves):
        losses = keras.tree.flatten(loss)[:1] * len(leaves)
    return [_target(tuple(each.shape), loss) for each, loss in zip(leaves, losses, strict=True)]


def _target(shape: tuple[int, ...], loss: Any) -> Field:
    if isinstance(loss, str):
        loss = keras.losses.get(loss)
    name = getattr(loss, "__name__", type(loss).__name__).lower().replace("_", "")
    if "sparse" in name:
        return Field(shape[:-1], "int32", "ids", shape[-1])
    if "categorical" in name:
        return Field(shape, "float32", "one-hot")
    if any(word in name for word in ("binary", "hinge", "dice", "tversky")):
        return Field(shape, "float32", "ids", 2)
    if "divergence" in name:
        return Field(shape, "float32", "simplex")
    if "poisson" in name or "logarithmic" in name:
        return Field(shape, "float32", "positive")
    return Field(shape, "float32")
