"""Every private name of torch and Keras that this runtime uses.

tests/engine/test_torch_private.py fails when one of them moves.
"""

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import keras
import torch
from keras.src.backend.common import global_state
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask
from keras.src.backend.common.stateless_scope import get_stateless_scope, in_stateless_scope
from keras.src.backend.torch.ops.core import Variable, get_device
from keras.src.backend.torch.optimizers.torch_adam import Adam
from keras.src.backend.torch.optimizers.torch_sgd import SGD
from keras.src.trainers.trainer import BaseTrainer
from torch.distributed._local_tensor import LocalTensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

__all__ = ["get_device", "get_keras_mask", "in_stateless_scope", "set_keras_mask"]

without_rules = torch._C.DisableTorchFunctionSubclass
inside_vmap = torch._C._are_functorch_transforms_active
_KNOWN_STEPS = (Adam._parallel_update_step, SGD._parallel_update_step)


def hollow_tensor(cls: type, shape: Sequence[int], like: torch.Tensor) -> Any:
    """An instance of a tensor subclass with a shape, a dtype and a device, but no storage."""
    return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=like.dtype, device=like.device)


def version(tensor: torch.Tensor) -> int:
    """How often the tensor has been changed in place."""
    return tensor._version


def mesh_without_group(device_type: str, size: int) -> DeviceMesh:
    return DeviceMesh(device_type, list(range(size)), _init_backend=False, _rank=0)


def simulated_local(shards: Sequence[torch.Tensor]) -> torch.Tensor:
    return LocalTensor(dict(enumerate(shards)))


def shard_spec(mesh: DeviceMesh, axis: int, whole: torch.Tensor) -> DTensorSpec:
    strides = torch.empty(whole.shape, device="meta").stride()
    return DTensorSpec(mesh, (Shard(axis),), TensorMeta(whole.shape, strides, whole.dtype))


def replace_value(variable: keras.Variable, value: torch.Tensor) -> None:
    value._is_param = True  # how a tensor subclass passes for a torch.nn.Parameter
    variable._value = value


@contextmanager
def watching_variables(
    made: Callable[[torch.Tensor], None], assigned: Callable[[], None]
) -> Iterator[None]:
    """Call `made` with each new variable's parameter, and `assigned` after each assignment."""
    initialize, assign = Variable._initialize, Variable._direct_assign

    def initialize_watched(variable: keras.Variable, value: Any) -> None:
        initialize(variable, value)
        if variable._value is not value:  # a torch module's parameter stays as it is
            made(variable._value)

    def assign_watched(variable: keras.Variable, value: Any) -> None:
        assign(variable, value)
        assigned()

    Variable._initialize, Variable._direct_assign = initialize_watched, assign_watched
    try:
        yield
    finally:
        Variable._initialize, Variable._direct_assign = initialize, assign


def refresh_parameters(model: keras.Layer) -> None:
    """Make each layer's `parameters()` list its variables' present values."""
    for layer in model._flatten_layers():
        layer._track_variables()


def offer_steps(optimizer: keras.Optimizer, take: Callable[..., bool]) -> None:
    """If its step is Keras' own for Adam or SGD, `take(optimizer, ...)` may take it instead."""

    def step(*args: Any) -> None:
        own = type(optimizer)._parallel_update_step
        if own not in _KNOWN_STEPS or not take(optimizer, *args):
            own(optimizer, *args)

    if isinstance(optimizer, Adam | SGD):
        vars(optimizer).setdefault("_parallel_update_step", step)


def slots_of(optimizer: keras.Optimizer, variable: keras.Variable) -> list[keras.Variable]:
    """Those that a step of Adam or SGD uses."""
    if isinstance(optimizer, SGD):
        kinds = [optimizer.momentums] if optimizer.momentum != 0 else []
    else:
        kinds = [optimizer._momentums, optimizer._velocities]
        kinds += [optimizer._velocity_hats] if optimizer.amsgrad else []
    return [kind[optimizer._get_variable_index(variable)] for kind in kinds]


def global_seed_generator() -> keras.random.SeedGenerator | None:
    """What `keras.random` draws from when it is given no seed, if it has been used yet."""
    return global_state.get_global_attribute("global_seed_generator")


def layer_ids(model: keras.Layer) -> set[int]:
    return set(map(id, model._flatten_layers(include_self=False)))


def own_losses(layer: keras.Layer) -> list[torch.Tensor]:
    return layer._get_own_losses()


def assigned_in_scope() -> dict[int, torch.Tensor]:
    """What the current stateless scope holds for variables, by their `id()`."""
    return dict(get_stateless_scope().state_mapping)


def change_losses(model: keras.Layer, change: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Those that the last call has added."""
    for layer in model._flatten_layers():
        layer._losses[:] = map(change, layer._losses)


def training_from_outside() -> bool | None:
    """What a layer that is called now is told, unless its caller says."""
    context = global_state.get_global_attribute("current_call_ctx")
    return context and context.get_value("training")


def in_a_checkpoint(ours: Callable[..., Any]) -> bool:
    """Whether another hook than `ours` takes what autograd saves."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return hooks is not None and hooks[0] is not ours


@contextmanager
def intercepted_calls(layers: Container[int], intercept: Callable[..., Any]) -> Iterator[None]:
    """Send calls of the layers with these ids through `intercept(layer, call, args, kwargs)`.

    It is done to the class, since only its `__call__` has masks and activity regularisers inside.
    """
    original = keras.Layer.__call__

    def call(layer: keras.Layer, *args: Any, **kwargs: Any) -> Any:
        if id(layer) not in layers:
            return original(layer, *args, **kwargs)
        return intercept(layer, original.__get__(layer), args, kwargs)

    keras.Layer.__call__ = call
    try:
        yield
    finally:
        keras.Layer.__call__ = original


def stored_value(variable: keras.Variable) -> torch.Tensor:
    """`variable.value`, but never cast by an autocast scope."""
    return variable._value


@contextmanager
def values_replaced(model: keras.Layer, new: Mapping[int, torch.Tensor]) -> Iterator[None]:
    """Have the model compute with other tensors, given by the `id()` of its own."""
    places = [(vars(variable), "_value") for variable in model.weights]
    for layer in model._flatten_layers():
        if isinstance(layer, keras.layers.TorchModuleWrapper):
            held = (module._parameters for module in layer.module.modules())
            places += [(parameters, name) for parameters in held for name in parameters]
    before = [(holder, name, holder[name]) for holder, name in places]
    try:
        for holder, name, value in before:
            holder[name] = new.get(id(value), value)
        yield
    finally:
        for holder, name, value in before:
            holder[name] = value


class SingleReplicaModel(keras.Model):
    """A model that does not take the process group for data-parallel replicas, as Keras would."""

    def _initialize_ddp(self) -> None:
        pass

    def _use_torch_compile(self) -> bool:
        return False

    def _apply(self, change: Any, recurse: bool = True) -> keras.Model:
        """Behind torch's `to`, `cuda`, `half` and the like."""
        if any(change(parameter) is not parameter for parameter in self.parameters()):
            raise RuntimeError(
                "A split model cannot be moved or cast. Set the dtype policy before building the"
                " model, and choose devices with device_ids."
            )
        return self

    def get_metrics_result(self) -> dict[str, Any]:
        return BaseTrainer.get_metrics_result(self)
