"""The model wrapper."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import keras
import numpy as np

from tensor_parallel_keras import keras_private, runtimes, saving
from tensor_parallel_keras.copying import copy_model
from tensor_parallel_keras.planning.planner import plan_model

Trainer: Any = runtimes.current().Trainer


class TensorParallelKeras(Trainer):
    """A copy of a built Keras model whose weights are split over `world_size` ranks.

    It takes and returns what the model does: whole tensors, in the same order. If the model is
    compiled, so is the wrapper, and training goes on from the optimizer's state.

    Args:
        model: Any built Keras model. Only reading `original_model` ever changes it.
        world_size: The number of ranks. The default is one for each of `device_ids`, or else 2.
        device_ids: The devices to use, such as `["gpu:0", "gpu:1"]`. The default is the first ones.
        distributed_backend: "auto", or the name of the backend that Keras is expected to be on.
        layout: Overrides the plan for some weights; see `plan_model`.
    """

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
        if isinstance(model, TensorParallelKeras):
            raise TypeError("The model is already split. Wrap its `original_model` instead.")
        if keras.distribution.distribution() is not None:
            raise ValueError(
                "A Keras distribution is active and would place the weights in its own way. Call "
                "keras.distribution.set_distribution(None), or give it plan.to_layout_map(mesh)."
            )
        plan = plan_model(model, world_size, layout)
        if not isinstance(model, keras.Model):
            raise TypeError(f"{model.name} is a layer. Put it in a keras.Sequential to wrap it.")
        runtime = runtimes.current().Runtime(plan.world_size, device_ids)
        with runtime.host():
            copy = copy_model(model)
        runtime.distribute(copy, plan)

        super().__init__(
            name=model.name, dtype=model.dtype_policy, trainable=model.trainable, autocast=False
        )
        keras_private.pass_arguments_through(self, copy)
        self.plan, self.runtime, self.world_size = plan, runtime, plan.world_size
        self.sharded_model = copy
        object.__setattr__(self, "_original", model)  # Keras' tracking would adopt its weights
        if hasattr(copy, "output_names"):
            self.output_names = list(copy.output_names)
        self.built = True
        if model.compiled:
            saving.carry_compilation(model, self)

    @property
    def original_model(self) -> keras.Model:
        """The model that was passed in, given the current weights and seed state."""
        saving.pull(self, self.variables, self._original.variables)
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

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        return self.sharded_model.compute_output_spec(*args, **kwargs)

    def summary(self, *args: Any, **kwargs: Any) -> None:
        self.sharded_model.summary(*args, **kwargs)

    @property
    def layers(self) -> list[keras.Layer]:
        return self.sharded_model.layers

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

    def compile(self, optimizer: Any = "rmsprop", *args: Any, **kwargs: Any) -> None:
        if isinstance(optimizer, keras.Optimizer):
            self._check_optimizer(optimizer)
            twins = list(zip(self._original.variables, self.variables, strict=True))
            for each in saving.optimizers_in(optimizer):
                keras_private.copy_decay_exclusions(each, each, twins)
        super().compile(optimizer, *args, **kwargs)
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

    def train_step(self, *args: Any) -> Any:
        return self._step("train_step")(*args)

    def test_step(self, *args: Any) -> Any:
        return self._step("test_step")(*args)

    def predict_step(self, *args: Any) -> Any:
        return self._step("predict_step")(*args)

    def make_train_function(self, force: bool = False) -> Any:
        if _holds_optimizers(self.sharded_model):
            raise NotImplementedError(
                f"{self.name} holds optimizers of its own, which cannot be moved to the shards. "
                "Only the optimizer given to `compile` can: wrap each part that has one instead."
            )
        return super().make_train_function(force)

    def save(self, filepath: Any, *args: Any, **kwargs: Any) -> None:
        """Write an ordinary file of the wrapped model. Every process must call it."""
        self._write(lambda model: model.save(filepath, *args, **kwargs))

    def save_weights(self, filepath: Any, *args: Any, **kwargs: Any) -> None:
        """Write an ordinary file of weights and optimizer state. Every process must call it."""
        self._write(lambda model: model.save_weights(filepath, *args, **kwargs))

    def export(self, filepath: Any, *args: Any, **kwargs: Any) -> None:
        """Export the wrapped model, unsplit. Every process must call it."""
        self._write(lambda model: model.export(filepath, *args, **kwargs))

    def load_weights(self, filepath: Any, *args: Any, **kwargs: Any) -> None:
        """Read any file of the wrapped model, and its optimizer state if this one is compiled."""
        if self.compiled and self.optimizer is not None and not self.optimizer.built:
            with self.runtime.scope():
                self.optimizer.build(self.trainable_variables)
        model = saving.unsplit(self, self._original)
        with self.runtime.host():
            model.load_weights(filepath, *args, **kwargs)
        saving.push(self, model.variables, self.variables)
        if saving.has_state(self):
            saving.push(self, model.optimizer.variables, self.optimizer.variables)

    def quantize(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("A split model cannot be quantised. Use its `original_model`.")

    def get_config(self) -> NoReturn:
        raise NotImplementedError(
            "A split model has no config. Use its own `save` method, or its `original_model`."
        )

    def _write(self, write: Callable[[keras.Model], Any]) -> None:
        model = saving.unsplit(self, self._original)
        try:
            if 0 in self.runtime.ranks:
                with self.runtime.host():
                    write(model)
        finally:
            self.runtime.barrier()

    def _step(self, name: str) -> Callable[..., Any]:
        """The model's own step if it has one. It runs on the copy, which shares our optimizer."""
        own = getattr(self.sharded_model, name)
        inherited = getattr(own, "__func__", None) is getattr(keras.Model, name)
        return getattr(super(), name) if inherited else own

    def _check_optimizer(self, optimizer: keras.Optimizer) -> None:
        ours = set(map(id, self.variables))
        if any(id(v) not in ours for v in keras_private.optimized_variables(optimizer)):
            raise ValueError(
                f"The optimizer {optimizer.name} was built for another model's variables. Pass a "
                "new one. To go on from its state, wrap the compiled model and skip `compile`."
            )


def _holds_optimizers(model: keras.Model) -> bool:
    """Whether it has any besides the one from `compile`, as a GAN has."""
    values = [value for name, value in vars(model).items() if name != "optimizer"]
    return any(isinstance(value, keras.Optimizer) for value in values)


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
