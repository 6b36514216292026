"""Runs a call of the model with the batch split over the replicas, and with one device's result.

Each replica runs the model on its rows, and the outputs are gathered. So losses, sample weights
and metrics see the whole batch, and so does any layer that needs it.
"""

import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
import torch
from keras import layers

from tensor_parallel_keras.naming import named_layers
from tensor_parallel_keras.runtimes.torch import private
from tensor_parallel_keras.runtimes.torch.operations import ROWS, tensors
from tensor_parallel_keras.runtimes.torch.replicas import Change, Replicas, Shares, on_rows
from tensor_parallel_keras.runtimes.torch.trial import Axes, Call, try_rows
from tensor_parallel_keras.twins import Snapshot

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
Signatures = dict[tuple[int, ...], tuple[Axes, Axes]]
"""Where a layer's inputs and outputs have the rows, by the number of axes of each input."""

_ENTRY_BY_ENTRY = (
    *(layers.Dropout, layers.AlphaDropout, layers.GaussianDropout, layers.GaussianNoise),
    *(layers.SpatialDropout1D, layers.SpatialDropout2D, layers.SpatialDropout3D),
)


@dataclass
class Findings:
    """What a trial has shown. Layers go by name, and the model's own is ""."""

    whole: dict[str, str] = field(default_factory=dict)
    """Why each of these needs the whole batch."""
    signatures: dict[str, Signatures] = field(default_factory=dict)
    outputs: Axes = ()


class Batches:
    def __init__(self, replicas: Replicas) -> None:
        self.replicas = replicas
        self.whole: dict[str, str] = {}
        """The layers that took the whole batch in the last call, and why. "" is the model."""
        self._findings: dict[Hashable, Findings] = {}
        self._snapshots: dict[int, Snapshot] = {}
        self._splitting = True

    @contextmanager
    def unsplit(self) -> Iterator[None]:
        """Inside it, every replica computes the whole batch."""
        outer, self._splitting = self._splitting, False
        try:
            yield
        finally:
            self._splitting = outer

    def run(self, model: keras.Model, call: Callable[..., Any], given: Arguments) -> Any:
        count = next((len(each) for each in keras.tree.flatten(given) if _has_axes(each)), 0)
        abstract = private.in_stateless_scope() or private.inside_vmap()
        if abstract or not self._splitting:
            return call(*given[0], **given[1])
        with self.unsplit():  # a model may call itself
            if count < self.replicas.size:
                self.whole = {"": "the batch has fewer rows than there are replicas"}
                return call(*given[0], **given[1])
            shares, named = Shares(self.replicas, count), named_layers(model)
            findings = self._findings_for(named, call, given, shares)
            self.whole = {k: v for k, v in findings.whole.items() if not _only_draws(named[k])}
            if "" in findings.whole:
                return call(*given[0], **given[1])
            return _run_on_shares(named, call, given, shares, findings)

    def _findings_for(
        self,
        named: dict[str, keras.Layer],
        call: Callable[..., Any],
        given: Arguments,
        shares: Shares,
    ) -> Findings:
        """A trial holds for one kind of call, until an attribute of a layer changes."""
        fewer = min(ROWS - 1, *shares.sizes)
        kinds = tuple(_kind(each, shares.count) for each in keras.tree.flatten(given))
        key = (
            kinds,
            tuple(given[1]),
            fewer,
            private.training_from_outside(),
            torch.is_grad_enabled(),
        )
        if not all(_unchanged(self._snapshots.get(id(each)), each) for each in named.values()):
            self._findings.clear()
        if key not in self._findings:
            box = [_try(named, call, given, shares.count, fewer)]
            torch.distributed.broadcast_object_list(box, src=0)  # all must run the same collectives
            self._findings[key] = findings = box[0]
            self._snapshots = {id(each): Snapshot(each) for each in named.values()}
            if reason := findings.whole.get(""):
                warnings.warn(
                    f"Every replica of {named[''].name} computes the whole batch, since {reason}. "
                    "The result is right, but the data axis gains nothing. If that code is put in "
                    "a layer of its own, only that layer gets the whole batch.",
                    stacklevel=2,
                )
        return self._findings[key]


def _run_on_shares(
    named: dict[str, keras.Layer],
    call: Callable[..., Any],
    given: Arguments,
    shares: Shares,
    findings: Findings,
) -> Any:
    model, replicas = named[""], shares.replicas
    signatures = {id(named[name]): each for name, each in findings.signatures.items()}

    def on_all_rows(layer: keras.Layer, run: Callable[..., Any], *given: Any) -> Any:
        waiting = dict(signatures)
        inputs, outputs = _signature(layer, waiting[id(layer)], given)
        args, kwargs = _mapped(
            shares.padded if _only_draws(layer) else shares.gathered, given, inputs
        )
        signatures.clear()  # the layers inside it have all rows already
        try:
            return _mapped(shares.own, run(*args, **kwargs), outputs)
        finally:
            signatures.update(waiting)

    weights = [private.stored_value(each) for each in model.weights]
    others = [each for each in tensors(given) if not _is_batch(each, shares.count)]
    common = [
        each for each in (*weights, *others) if each.requires_grad and torch.is_grad_enabled()
    ]
    shared = dict(zip(map(id, common), replicas.shared(common), strict=True))

    def own_rows(each: Any) -> Any:
        if not _is_batch(each, shares.count):
            return shared.get(id(each), each)
        return each[shares.span(len(each))] if isinstance(each, np.ndarray) else shares.enter(each)

    args, kwargs = keras.tree.map_structure(own_rows, given)
    with private.values_replaced(model, shared), private.intercepted_calls(signatures, on_all_rows):
        result = call(*args, **kwargs)
    private.change_losses(model, replicas.counted_once)
    return _mapped(shares.leave, result, findings.outputs, replicas.counted_once)


def _try(
    named: dict[str, keras.Layer],
    call: Callable[..., Any],
    given: Arguments,
    count: int,
    fewer: int,
) -> Findings:
    def run(rows: slice) -> Any:
        chosen = [row % count for row in range(ROWS)][rows]

        def pick(each: Any) -> Any:
            if not _is_batch(each, count):
                return each
            return (
                each[chosen] if isinstance(each, np.ndarray) else on_rows(each, lambda t: t[chosen])
            )

        args, kwargs = keras.tree.map_structure(pick, given)
        return call(*args, **kwargs)

    before = [(each, dict(vars(each)), Snapshot(each)) for each in named.values()]
    try:
        findings = _conclude(try_rows(named[""], run, fewer), named)
    except Exception as error:  # the real call raises it again, unless the rows were the cause
        findings = Findings({"": f"it fails on another number of rows ({type(error).__name__})"})
    for layer, attributes, snapshot in before:
        for name in snapshot.changed():
            if tensors(vars(layer).get(name)):  # a loss that read it would see only some rows
                findings.whole[""] = f"{layer.name} keeps a tensor of the call in `{name}`"
            if isinstance(attributes.get(name), int | float):  # such as a count of calls
                vars(layer)[name] = attributes[name]
    return findings


def _conclude(root: Call, named: dict[str, keras.Layer]) -> Findings:
    """A layer whose rows can't be gathered hands its need to the layer that calls it."""
    names = {id(layer): name for name, layer in named.items()}
    whole = {names[id(call.layer)]: call.problem for call in root.all() if call.problem}
    if not _rows_first(root):
        whole.setdefault("", "its outputs do not have the batch as their first axis")
    while "" not in whole:
        signatures: dict[str, Signatures] = {}
        for call in _outermost(root, {id(named[name]) for name in whole}):
            name, key = names[id(call.layer)], tuple(each.ndim for each in call.inputs)
            axes = call.axes if _rows_first(call) and not call.recomputed else None
            if not axes or signatures.setdefault(name, {}).setdefault(key, axes) != axes:
                assert call.parent is not None
                whole[names[id(call.parent.layer)]] = f"{name} inside it needs that: {whole[name]}"
                break
        else:
            assert root.axes is not None
            return Findings({name: whole[name] for name in signatures}, signatures, root.axes[1])
    return Findings({"": whole[""]})


def _outermost(call: Call, layer_ids: set[int]) -> Iterator[Call]:
    for child in call.children:
        yield from [child] if id(child.layer) in layer_ids else _outermost(child, layer_ids)


def _rows_first(call: Call) -> bool:
    return call.axes is not None and not any(axis for axes in call.axes for axis in axes)


def _signature(layer: keras.Layer, known: Signatures, given: Any) -> tuple[Axes, Axes]:
    if (key := tuple(each.ndim for each in tensors(given))) not in known:
        raise RuntimeError(
            f"{layer.name} needs the whole batch, and is called in another way from one time to "
            "the next. This model can't be given a data axis."
        )
    return known[key]


def _mapped(change: Change, nest: Any, axes: Axes, otherwise: Change | None = None) -> Any:
    """Apply `change` to the tensors that have rows."""
    left = iter(axes)

    def apply(each: Any) -> Any:
        if not isinstance(each, torch.Tensor):
            return each
        if next(left) is not None:
            return change(each)
        return otherwise(each) if otherwise else each

    return keras.tree.map_structure(apply, nest)


def _only_draws(layer: keras.Layer) -> bool:
    return type(layer) in _ENTRY_BY_ENTRY and layer.activity_regularizer is None


def _has_axes(value: object) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray) and value.ndim > 0


def _is_batch(value: Any, count: int) -> bool:
    return _has_axes(value) and len(value) == count


def _kind(value: Any, count: int) -> object:
    if isinstance(value, torch.Tensor | np.ndarray):
        rows, masked = _is_batch(value, count), private.get_keras_mask(value) is not None
        return rows, masked, tuple(value.shape[rows:]), getattr(value, "requires_grad", False)
    return value if isinstance(value, int | float | str | None) else type(value)


def _unchanged(snapshot: Snapshot | None, layer: keras.Layer) -> bool:
    """A wrapper around `call`, as a profiler puts there, computes nothing else."""
    if snapshot is None:
        return False
    watched = hasattr(layer.call, "__wrapped__") or "call" not in vars(layer)
    return snapshot.changed() <= ({"call"} if watched else set())
