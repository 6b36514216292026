"""The model wrapper."""

import functools
import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import keras
import numpy as np

from tensor_parallel_keras import keras_private, runtimes, saving, watching_private
from tensor_parallel_keras.copying import copy_with_pairs
from tensor_parallel_keras.exact.calls import ExactCalls
from tensor_parallel_keras.following import Follower
from tensor_parallel_keras.grid import Grid
from tensor_parallel_keras.plan import Plan
from tensor_parallel_keras.planning.planner import plan_model
from tensor_parallel_keras.running import Running
from tensor_parallel_keras.runtimes.base import Runtime


class TensorParallelKeras(Running):
    """A copy of a built Keras model whose weights are split over `world_size` ranks.

    It takes and returns what the model does: whole tensors, in the same order. If the model is
    compiled, so is the wrapper, and training goes on from the optimizer's state.

    Args:
        model: Any built Keras model. Only reading `original_model` ever changes it, and what
            you change in it later holds for the wrapper too. Or a function that builds and
            returns one: on torch its weights then need not fit in a rank's memory.
        world_size: The number of ranks. The default is one for each of `device_ids`, or else 2.
        device_ids: The devices to use, such as `["gpu:0", "gpu:1"]`. The default is the first ones.
        distributed_backend: "auto", or the name of the backend that Keras is expected to be on.
        layout: Overrides the plan for some weights; see `plan_model`.
        mesh: In place of `world_size`, such as `{"data": 2, "model": 2}`: the weights are split
            along the model axis, and each batch along the data axis.
        exact: If true, the outputs are those of one device, bit for bit. If false, the layers are
            split in Megatron's pairs. The default is true for a small model; see `plan_model`.
    """

    _plan: Plan

    def __init__(
        self,
        model: keras.Model | Callable[[], keras.Model],
        world_size: int | None = None,
        device_ids: Sequence[Any] | None = None,
        distributed_backend: str = "auto",
        layout: Any = None,
        mesh: Mapping[str, int] | None = None,
        exact: bool | None = None,
    ) -> None:
        _check_backend(distributed_backend)
        grid = None if mesh is None else Grid.of(mesh, world_size)
        if grid:
            world_size = grid.model
        elif world_size is None:
            world_size = 2 if device_ids is None else len(device_ids)
        if grid and grid.data > 1:
            if exact:
                raise ValueError(
                    "exact=True takes no data axis: a part of the batch may round otherwise than "
                    "the whole. Leave out one of the two."
                )
            exact = False
        if keras.distribution.distribution() is not None:
            raise ValueError(
                "A Keras distribution is active and would place the weights in its own way. Call "
                "keras.distribution.set_distribution(None), or give it plan.to_layout_map(mesh)."
            )
        model = _built(model)
        if isinstance(model, TensorParallelKeras):
            raise TypeError("The model is already split. Wrap its `original_model` instead.")
        plan = plan_model(model, world_size, layout, exact=exact)
        if not isinstance(model, keras.Model):
            raise TypeError(f"{model.name} is a layer. Put it in a keras.Sequential to wrap it.")
        if len(plan.placements) != len(model.weights):
            raise ValueError(
                f"Some layers of {model.name} were not built. Call it on one batch before wrapping."
            )
        runtime = runtimes.current().Runtime(grid or plan.world_size, device_ids)
        weights = set(map(id, model.weights))

        def read(variable: keras.Variable) -> Any:
            """Every runtime's `distribute` gives the weights memory of their own."""
            borrowed = id(variable) in weights
            return runtime.borrow(variable) if borrowed else keras.ops.convert_to_numpy(variable)

        with runtime.host():
            copy, pairs = copy_with_pairs(model, read=read)
        exact_calls = ExactCalls(runtime)
        _distribute(runtime, exact_calls, copy, plan)

        super().__init__(
            name=model.name, dtype=model.dtype_policy, trainable=model.trainable, autocast=False
        )
        keras_private.pass_arguments_through(self, copy)
        self.runtime, self.world_size = runtime, runtime.grid.size
        self.built = True
        self.__dict__.update(  # Keras' tracking would adopt the original's weights
            _original=model,
            _plan=plan,
            _layout=layout,
            _exact_calls=exact_calls,
            _compilation=None,
            _placed=copy.variables,
            _follower=Follower(self, pairs),
        )
        self._join(copy)
        with keras_private.attribute(self, "_catching_up", True):
            self._twin_held_optimizers(saving.held_optimizers(model), with_state=True)
            if model.compiled:
                self._compile_as_original(with_state=True)

    @property
    def plan(self) -> Plan:
        """Where each weight lives, and why. An exact plan also has what the calls have shown."""
        self._catch_up(only_news=True)
        if self._plan.exact:
            return self._exact_calls.revised(self.sharded_model, self._plan)
        return self._plan

    @property
    def original_model(self) -> keras.Model:
        """The model that was passed in, given the current weights, seed state and attributes."""
        self._catch_up()
        self._follower.update_original(self.variables)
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

    def compute_output_shape(self, *args: Any, **kwargs: Any) -> Any:
        return self.sharded_model.compute_output_shape(*args, **kwargs)

    def summary(self, *args: Any, **kwargs: Any) -> None:
        self._current.summary(*args, **kwargs)

    def get_config(self) -> NoReturn:
        raise NotImplementedError(
            "A split model has no config. Use its own `save` method, or its `original_model`."
        )

    def _take_changes(self) -> None:
        loaded = self._follower.has_assignments
        if not self._in_a_run:
            ours = set(map(id, saving.held_optimizers(self.sharded_model)))
            held = saving.held_optimizers(self._original)
            new = [x for x in held if id(x) not in ours and not self._follower.knows(x)]
            self._twin_held_optimizers(new, with_state=loaded)
        self._follower.catch_up(self._in_a_run)
        variables = self.sharded_model.variables
        if list(map(id, variables)) != list(map(id, self._placed)):
            with self.runtime.eagerly():
                self._place_new_weights()
            self._placed[:] = variables
        if self._follows_compile and self._original.compiled:
            self._compile_as_original(with_state=loaded)

    def _compile_as_original(self, with_state: bool) -> None:
        """The state of a new optimizer goes only with the weights that it belongs to."""
        compilation, before = watching_private.compilation(self._original), self._compilation
        if compilation == before:
            return
        same_optimizer = before is not None and compilation[1] is before[1]
        with self.runtime.eagerly():
            saving.carry_compilation(self._original, self, with_state, same_optimizer)
        keras_private.forget_functions(self.sharded_model)
        self.__dict__.update(_compilation=compilation, _follows_compile=True)
        self._follower.follow_optimizer(self._original.optimizer, self.optimizer)

    def _twin_held_optimizers(self, held: Sequence[keras.Optimizer], with_state: bool) -> None:
        """An optimizer serves one set of variables, so the copy can't share the original's."""
        for optimizer in held:
            with self.runtime.eagerly():
                twin = saving.twin_optimizer(optimizer, self._follower.variables)
                self.runtime.adapt(twin)
                if with_state and optimizer.built:
                    saving.carry_state(self._original, optimizer, self, twin)
            self._follower.follow_held_optimizer(optimizer, twin)
            keras_private.forget_functions(self.sharded_model)

    def _place_new_weights(self) -> None:
        """Such as LoRA's. The others stay where they are, beside their optimizer slots."""
        copy, before = self.sharded_model, self._plan
        unsplit = saving.on_host(self.runtime, copy)
        plan = plan_model(unsplit, before.world_size, self._layout, exact=before.exact)
        del unsplit
        placed, kept = set(map(id, self._placed)), {each.name: each for each in before.placements}
        placements = tuple(
            kept.get(new.name, new) if id(weight) in placed else new
            for weight, new in zip(copy.weights, plan.placements, strict=True)
        )
        self._plan = replace(plan, placements=placements)
        _distribute(self.runtime, self._exact_calls, copy, self._plan)
        keras_private.forget_functions(copy)


def _distribute(runtime: Runtime, exact_calls: ExactCalls, copy: keras.Model, plan: Plan) -> None:
    runtime.distribute(copy, plan)
    if plan.exact:
        exact_calls.take_on(copy, plan)


def _built(model: Any) -> keras.Model:
    if not (inspect.isroutine(model) or isinstance(model, functools.partial)):
        return model
    with runtimes.current().Runtime.building():
        built = model()
    if not isinstance(built, keras.Layer):
        raise TypeError(f"The function must return a Keras 3 model, not {type(built).__name__}.")
    return built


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
