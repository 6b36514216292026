"""`mirrored`, `one-device` and `central-storage`: a model under a `tf.distribute` strategy."""

import contextlib
import functools
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from parity.engines.data_parallel import Seen, Shapes, Share, batch_size, joined
from parity.engines.distributed import Distributed
from parity.errors import CaseError, Skip
from parity.keras_models import private
from parity.keras_models.capture import Capture, named_leaves, wrapped_calls
from parity.keras_models.names import named_layers
from parity.keras_models.recipe import Recipe
from parity.keras_models.side import KerasSide
from parity.running.loading import build_subject
from parity.running.sides import Batch, Candidate, Observation, backward_order
from parity.subjects import KerasModel
from parity.trace import Key, Trace
from parity.workers.serve import spoil

_UNEVEN = (
    "The batch is uneven, as an epoch's last may be. As its first, fit would raise on it when it "
    "averages the replicas' shares to learn their shapes; that average is left out here."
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
    with Capture(model).outputs() as found:
        outputs = model(x, training=True) if private.takes_training(model) else model(x)
    found |= named_leaves("output (training)", outputs)
    return {name: tuple(each.shape) for name, each in found.items() if each is not None}


class _Replicas(Distributed):
    def __init__(self, strategy: Any) -> None:
        super().__init__(len(strategy.extended.worker_devices))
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
        subject = build_subject(recipe.job, "float64" if recipe.float64 else None, strategy.scope)
        assert isinstance(subject, KerasModel)
        with strategy.scope():
            subject = recipe.start_from(subject)
            recipe.compile(subject.model, subject)
        super().__init__(recipe, subject.model, mesh=_Replicas(strategy))
        self._order: list[str] = []
        self._uneven = bool(batch_size(recipe, recipe.sample) % strategy.num_replicas_in_sync)
        if self._uneven:
            pass_over_batches(strategy)

    def remarks(self) -> tuple[list[str], list[str]]:
        return [], [_UNEVEN] if self._uneven else []

    def observe(self, batch: Batch) -> Observation:
        return joined([self.seen(batch)], self._whole)

    def seen(self, batch: Batch) -> Seen:
        strategy, scale = self._strategy, self.loss_scale()
        options = tf.data.Options()
        options.experimental_distribute.auto_shard_policy = (
            tf.data.experimental.AutoShardPolicy.DATA
        )
        dataset = tf.data.Dataset.from_tensor_slices(batch).batch(batch_size(self.recipe, batch))
        shared = next(iter(strategy.experimental_distribute_dataset(dataset.with_options(options))))
        with self._state_kept(training=True):
            per_replica, loss, weights = self._pass(shared)

        def gradient(tensor: Any) -> np.ndarray | None:
            value = None if tensor is None else self.mesh.fetch(tensor)
            return None if value is None else np.asarray(value / scale, value.dtype)

        shares = [
            Share(
                {name: self.mesh.fetch(forward[name]) for name in self._order},
                {name: gradient(inputs[name]) for name in self.recipe.nest.floats},
            )
            for forward, inputs in per_replica
        ]
        summed: Trace = {Key("loss", "loss"): self.mesh.fetch(loss)}
        for name in backward_order(self.weights, [Key("forward", n).layer for n in self._order]):
            summed[Key("gradient", name)] = gradient(weights[name])
        return Seen(shares, summed, self.predict(batch))

    def predict(self, batch: Batch) -> dict[str, np.ndarray]:
        x = self.recipe.nest.unpack(batch)[0]
        with self._state_kept(training=False):
            outputs = self.model.predict(x, batch_size(self.recipe, batch), verbose=0)
        return {n: np.array(v) for n, v in named_leaves("output", outputs) if v is not None}

    def step(self, batch: Batch) -> Trace:
        x, y, sample_weight = self.recipe.nest.unpack(batch)
        size = batch_size(self.recipe, batch)
        history = self.model.fit(x, y, size, sample_weight=sample_weight, shuffle=False, verbose=0)
        return self.reported({name: values[-1] for name, values in history.history.items()})

    @functools.cached_property
    def _pass(self) -> Callable[[Any], Any]:
        return self._run if self.model.run_eagerly else tf.function(self._run, autograph=False)

    def _run(self, shared: Any) -> Any:
        strategy = self._strategy
        with wrapped_calls(list(named_layers(self.model, into_built_in=False)), _record):
            own, loss, weights = strategy.run(self._on_a_replica, args=(shared,))

        def total(each: Any) -> Any:
            parts = strategy.experimental_local_results(each)
            return None if any(p is None for p in parts) else strategy.reduce("SUM", each, None)

        weights = {name: total(each) for name, each in weights.items()}
        return strategy.experimental_local_results(own), total(loss), weights

    def _on_a_replica(self, batch: Mapping[str, Any]) -> Any:
        model, nest = self.model, self.recipe.nest
        inputs = {name: batch[name] for name in nest.floats}
        _replica.begin()
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            loss, outputs = private.training_loss(model, *nest.unpack(batch))
            scaled = model.optimizer.scale_loss(loss)
        forward = _replica.found | dict(named_leaves("output (training)", outputs))
        forward = {name: each for name, each in forward.items() if each is not None}
        self._order = list(forward)
        sources = ({name: each.value for name, each in self.weights.items()}, inputs)
        weights, inputs = tf.nest.map_structure(
            lambda each: None if each is None else tf.convert_to_tensor(each),
            tape.gradient(scaled, sources),
        )
        return (forward, inputs), loss, weights


class _Replica(threading.local):
    """The layer outputs of one replica. Each runs in a thread, and they take turns mid-pass."""

    def begin(self) -> None:
        self.found: dict[str, Any] = {}
        self.calls: Counter[str] = Counter()
        self.graph = tf.compat.v1.get_default_graph()


_replica = _Replica()


def _record(name: str, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    result = call(*args, **kwargs)
    if tf.compat.v1.get_default_graph() is _replica.graph:  # else in a loop's or a branch's body
        _replica.calls[name] += 1
        count = _replica.calls[name]
        leaves = named_leaves(name if count == 1 else f"{name}#{count}", result)
        _replica.found |= {key: leaf for key, leaf in leaves if keras.ops.is_tensor(leaf)}
    return result
