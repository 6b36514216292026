"""`mirrored`, `one-device` and `central-storage`: a model under a `tf.distribute` strategy."""

import contextlib
import functools
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import tensorflow as tf

from parity.adapters.data_parallel import NO_BATCH_AXIS, batch_axis, batch_size
from parity.adapters.distributed import Distributed, compiled_under
from parity.core.errors import CaseError, Skip
from parity.core.keys import LOSS, Key
from parity.core.pieces import Piece, Value
from parity.core.sides import Batch, Candidate, Observation, Remarks, Trace
from parity.frameworks.keras import private
from parity.frameworks.keras.capture import (
    Capture,
    LayerOutputs,
    models_outputs,
    wrapped_calls,
)
from parity.processes.parent import spoil
from parity.subjects.keras.recipe import Recipe
from parity.subjects.keras.side import KerasSide

Shapes = Mapping[Key, tuple[int, ...]]

_UNEVEN = (
    "The batch is uneven, as an epoch's last may be. As its first, fit would raise on it when it "
    "averages the replicas' shares to learn their shapes; that average is left out here."
)
_NO_ACCUMULATION = (
    "Keras can't accumulate gradients under this strategy: gradient_accumulation_steps puts the "
    "update in a branch of a graph, where TensorFlow forbids `merge_call`; try --mode eager"
)


def mirrored(recipe: Recipe) -> AbstractContextManager[Candidate]:
    return _under(tf.distribute.MirroredStrategy(_devices(recipe)), recipe)


def one_device(recipe: Recipe) -> AbstractContextManager[Candidate]:
    return _under(tf.distribute.OneDeviceStrategy(_devices(recipe)[0]), recipe)


@contextlib.contextmanager
def central_storage(recipe: Recipe) -> Iterator[Candidate]:
    strategy = tf.distribute.experimental.CentralStorageStrategy(_devices(recipe), "/device:CPU:0")
    try:
        with _under(strategy, recipe) as candidate:
            yield candidate
    except ValueError as error:
        if "aggregation method to update a AggregatingVariable" not in str(error):
            raise
        raise CaseError(
            "CentralStorageStrategy can't run a layer that assigns to a weight without an "
            "`aggregation`, as BatchNormalization does even with synchronized=True"
        ) from None


def _devices(recipe: Recipe) -> list[str]:
    count = recipe.job.world_size
    devices = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")
    if len(devices) < count:
        raise Skip(f"{count} replicas need as many devices, and there are {len(devices)}")
    return [device.name for device in devices[:count]]


@contextlib.contextmanager
def _under(strategy: Any, recipe: Recipe) -> Iterator[Candidate]:
    refuse_xla(recipe)
    try:
        yield StrategySide(recipe, strategy, whole_shapes(recipe))
    except tf.errors.OpError:
        spoil()  # it may have aborted the collectives, which lasts as long as the process
        raise


def refuse_xla(recipe: Recipe) -> None:
    if recipe.job.mode == "compiled" and recipe.job.world_size > 1:
        raise Skip("Keras turns XLA off under a strategy with several replicas")


def pass_over_batches(strategy: Any) -> None:
    """`fit` has `reduce` average a whole batch, of which it then reads only the shapes."""
    reduce = strategy.reduce

    def tensors_only(reduce_op: Any, value: Any, axis: int | None) -> Any:
        return value if tf.nest.is_nested(value) else reduce(reduce_op, value, axis)

    strategy.reduce = tensors_only


def whole_shapes(recipe: Recipe) -> Shapes:
    """Of the forward tensors on one device. A replica's share alone doesn't show its batch axis."""
    model = recipe.build().model
    x = recipe.nest.unpack({name: tf.constant(each) for name, each in recipe.sample.items()})[0]
    with Capture(model).outputs(tf.compat.v1.get_default_graph) as found:
        outputs = model(x, training=True) if private.takes_training(model) else model(x)
    found |= models_outputs(outputs, training=True)
    return {key: tuple(each.shape) for key, each in found.items()}


class _Replicas(Distributed):
    def __init__(self, strategy: Any) -> None:
        count = len(strategy.extended.worker_devices)
        super().__init__(count)
        first = (getattr(strategy.cluster_resolver, "task_id", None) or 0) * count
        self.ranks = tuple(range(first, first + count))
        self._strategy = strategy

    def scope(self) -> AbstractContextManager[Any]:
        return self._strategy.scope()

    def fetch(self, tensor: Any) -> np.ndarray:
        return super().fetch(self._strategy.experimental_local_results(tensor)[0])

    def shards(self, tensor: Any) -> list[np.ndarray]:
        return [self.fetch(each) for each in self._strategy.experimental_local_results(tensor)]


class StrategySide(KerasSide):
    """Steps through `fit`, predicts through `predict`, and takes gradients in `strategy.run`."""

    def __init__(self, recipe: Recipe, strategy: Any, whole: Shapes) -> None:
        self._strategy, self._whole = strategy, whole
        replicas = _Replicas(strategy)
        super().__init__(recipe, compiled_under(replicas, recipe), devices=replicas)
        self._uneven = bool(batch_size(recipe, recipe.sample) % strategy.num_replicas_in_sync)
        if self._uneven:
            pass_over_batches(strategy)

    def remarks(self) -> Remarks:
        return Remarks([_UNEVEN] if self._uneven else [])

    def observe(self, batch: Batch) -> Observation[Value]:
        size, fetch = batch_size(self.recipe, batch), self.devices.fetch
        options = tf.data.Options()
        options.experimental_distribute.auto_shard_policy = (
            tf.data.experimental.AutoShardPolicy.DATA
        )
        dataset = tf.data.Dataset.from_tensor_slices(batch).batch(size).with_options(options)
        shared = next(iter(self._strategy.experimental_distribute_dataset(dataset)))
        with self._state_kept(training=True):
            per_replica, loss, weights = self._pass(shared)

        gradient = functools.partial(self._unscaled, self.loss_scale())
        pieces: dict[Key, list[Piece]] = defaultdict(list)
        left_out = {}
        for rank, (forward, inputs, samples) in zip(self.devices.ranks, per_replica, strict=True):
            for key, tensor in forward.items():
                array, whole = fetch(tensor), self._whole.get(key)
                axis = batch_axis(array.shape, whole, int(samples), size)
                pieces[key].append(Piece(rank, array, along=axis))
                if axis is None and array.shape != whole and key.role == "layer":
                    left_out[key] = NO_BATCH_AXIS
            for name, tensor in inputs.items():
                pieces[Key.of_input(name)].append(Piece(rank, gradient(tensor), along=0))
        # The strategy has summed these over all replicas.
        summed = {LOSS: fetch(loss), **{key: gradient(each) for key, each in weights.items()}}
        return Observation({**pieces, **self.predict(batch), **summed}, left_out=left_out)

    def predict(self, batch: Batch) -> dict[Key, np.ndarray]:
        x = self.recipe.nest.unpack(batch)[0]
        with self._state_kept(training=False):
            outputs = self.model.predict(x, batch_size(self.recipe, batch), verbose=0)
        return {key: np.array(each) for key, each in models_outputs(outputs).items()}

    def step(self, batch: Batch) -> Trace:
        x, y, sample_weight = self.recipe.nest.unpack(batch)
        size = batch_size(self.recipe, batch)
        try:
            logs = self.model.fit(x, y, size, sample_weight=sample_weight, shuffle=False, verbose=0)
        except RuntimeError as error:
            if self.recipe.accumulate == 1 or "`merge_call` called while" not in str(error):
                raise
            raise Skip(_NO_ACCUMULATION) from None
        return self.reported({name: values[-1] for name, values in logs.history.items()})

    @functools.cached_property
    def _pass(self) -> Callable[[Any], Any]:
        return self._run if self.model.run_eagerly else tf.function(self._run, autograph=False)

    def _run(self, shared: Any) -> Any:
        strategy = self._strategy
        with wrapped_calls(Capture(self.model).layers, _record):
            own, loss, weights = strategy.run(self._on_a_replica, args=(shared,))

        def total(each: Any) -> Any:
            parts = strategy.experimental_local_results(each)
            return None if any(p is None for p in parts) else strategy.reduce("SUM", each, None)

        weights = {key: total(each) for key, each in weights.items()}
        return strategy.experimental_local_results(own), total(loss), weights

    def _on_a_replica(self, batch: Mapping[str, Any]) -> Any:
        model, nest = self.model, self.recipe.nest
        inputs = {name: batch[name] for name in nest.floats}
        _replica.outputs = LayerOutputs(tf.compat.v1.get_default_graph)
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            loss, outputs = private.training_loss(model, *nest.unpack(batch))
            scaled = model.optimizer.scale_loss(loss)
        forward = _replica.outputs.found | models_outputs(outputs, training=True)
        sources = ({key.gradient: each.value for key, each in self.weights.items()}, inputs)
        weights, inputs = tf.nest.map_structure(
            lambda each: None if each is None else tf.convert_to_tensor(each),
            tape.gradient(scaled, sources),
        )
        samples = tf.shape(tf.nest.flatten(nest.unpack(batch)[0])[0])[0]
        return (forward, inputs, samples), loss, weights


_replica = threading.local()
"""Each replica runs in a thread, and they take turns mid-pass."""


def _record(*args: Any, **kwargs: Any) -> Any:
    return _replica.outputs.record(*args, **kwargs)
