"""The model wrapper."""

import warnings
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from tensor_parallel_keras import keras_private, runtimes
from tensor_parallel_keras.copying import copy_model
from tensor_parallel_keras.planning.planner import plan_model

Trainer: Any = runtimes.current().Trainer


class TensorParallelKeras(Trainer):
    """A copy of a built Keras model whose weights are split over `world_size` ranks."""

    def __init__(
        self,
        model: keras.Model,
        world_size: int | None = None,
        device_ids: Sequence[Any] | None = None,
        distributed_backend: str = "auto",
        layout: Any = None,
    ) -> None:
        _check_backend(distributed_backend)
        if world_size is None:
            world_size = 2 if device_ids is None else len(device_ids)
        plan = plan_model(model, world_size, layout)
        runtime = runtimes.current().Runtime(world_size, device_ids)
        copy = copy_model(model)
        runtime.distribute(copy, plan)

        super().__init__(
            name=model.name, dtype=model.dtype_policy, trainable=model.trainable, autocast=False
        )
        keras_private.pass_arguments_through(self, copy)
        self.plan, self.runtime, self.world_size = plan, runtime, world_size
        self.sharded_model = copy
        vars(self)["_original"] = model  # past Keras' tracking, which would adopt its weights
        if hasattr(copy, "output_names"):
            self.output_names = list(copy.output_names)
        self.built = True

    @property
    def original_model(self) -> keras.Model:
        """The model that was passed in, given the current weights and seed state."""
        for target, source in zip(self._original.variables, self.variables, strict=True):
            target.assign(self.runtime.fetch(source.value))
        return self._original

    def local_shards(self) -> dict[str, list[np.ndarray]]:
        """What each rank of this process holds of each weight, read from the runtime."""
        return {
            placement.name: self.runtime.shards(weight.value)
            for placement, weight in zip(self.plan.placements, self.weights, strict=True)
        }

    def call(self, inputs: Any, *args: Any, training: bool | None = None, **kwargs: Any) -> Any:
        if training is not None and keras_private.takes_training(self.sharded_model):
            kwargs["training"] = training
        return self.sharded_model(inputs, *args, **kwargs)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> None:
        """The copy has already attached its masks to the outputs."""

    @property
    def variables(self) -> list[keras.Variable]:
        return self.sharded_model.variables

    @property
    def metrics(self) -> list[keras.Metric]:
        return self.sharded_model.metrics

    def get_weights(self) -> list[np.ndarray]:
        return [self.runtime.fetch(weight.value) for weight in self.weights]

    def set_weights(self, weights: Sequence[np.ndarray]) -> None:
        with self.runtime.scope():
            super().set_weights(weights)

    def compile(self, *args: Any, **kwargs: Any) -> None:
        super().compile(*args, **kwargs)
        keras_private.share_compilation(self, self.sharded_model)

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> Any:
        arguments = x, y, y_pred, sample_weight, training
        return keras_private.loss_through(self.sharded_model, self, *arguments)

    def compute_metrics(self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        return self.sharded_model.compute_metrics(x, y, y_pred, sample_weight)


def _check_backend(name: str) -> None:
    known = ("auto", *runtimes.BACKENDS, "pytorch")
    if name not in known:
        raise ValueError(f"distributed_backend must be one of {', '.join(known)}, not {name!r}.")
    backend = keras.backend.backend()
    if name.removeprefix("py") not in ("auto", backend):
        warnings.warn(
            f"distributed_backend={name!r} differs from Keras' backend, so {backend} is used. "
            "Set KERAS_BACKEND before importing Keras to change that.",
            stacklevel=3,
        )
