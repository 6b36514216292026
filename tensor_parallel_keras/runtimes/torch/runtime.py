"""Puts a model's variables on the mesh, and reads them back."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import keras
import numpy as np
import torch
from keras import layers

from tensor_parallel_keras import spill
from tensor_parallel_keras.grid import Grid
from tensor_parallel_keras.plan import Placement, Plan
from tensor_parallel_keras.planning.layer_rules import cuts_into_gates
from tensor_parallel_keras.runtimes import base
from tensor_parallel_keras.runtimes.torch import private
from tensor_parallel_keras.runtimes.torch.batches import Batches
from tensor_parallel_keras.runtimes.torch.building import variables_in_files
from tensor_parallel_keras.runtimes.torch.mesh import open_mesh, own_group
from tensor_parallel_keras.runtimes.torch.moves import whole
from tensor_parallel_keras.runtimes.torch.optimizers import step_in_blocks
from tensor_parallel_keras.runtimes.torch.replicas import Replicas
from tensor_parallel_keras.runtimes.torch.tensor import Cut, SplitTensor, SplitWeight

_DEPTHWISE = (layers.DepthwiseConv1D, layers.DepthwiseConv2D)
_CONVOLUTIONS = (
    *(layers.Conv1D, layers.Conv2D, layers.Conv3D),
    *(layers.Conv1DTranspose, layers.Conv2DTranspose, layers.Conv3DTranspose),
    *(layers.SeparableConv1D, layers.SeparableConv2D, *_DEPTHWISE),
)


def reserve_devices() -> None:
    """Nothing to do: a rank is a process, or is simulated."""


class Runtime(base.Runtime):
    uneven = True
    batches: Batches | None

    def __init__(self, ranks: int | Grid, device_ids: Sequence[Any] | None = None) -> None:
        super().__init__(ranks)
        if device_ids is not None and len(device_ids) != self.grid.size:
            raise ValueError(
                f"device_ids has {len(device_ids)} entries for {self.grid.size} ranks."
            )
        self.mesh = open_mesh(self.grid, device_ids)
        self.ranks, self.batches = self.mesh.ranks, None
        if self.grid.data > 1:
            self.ranks = (torch.distributed.get_rank(),)
            self.batches = Batches(Replicas(own_group(self.grid.ranks.T)))

    @classmethod
    def limit(cls, layer: keras.Layer, placement: Placement) -> Placement:
        if placement.axis is None:
            return placement
        if isinstance(layer, layers.TorchModuleWrapper):
            held = "the torch module holds this parameter itself"
            return replace(placement, state="replicated", axis=None, reason=held)
        if placement.state == "split" and (reason := _why_gathered(layer, placement)):
            return replace(placement, state="gathered", reason=reason)
        return placement

    @classmethod
    @contextmanager
    def building(cls) -> Iterator[None]:
        with cls.host(), variables_in_files():
            yield

    def borrow(self, weight: keras.Variable) -> Any:
        value = weight.value.detach()  # or the two variables would be one parameter
        return value if type(value) is torch.Tensor else keras.ops.convert_to_numpy(value)

    def distribute(self, model: keras.Layer, plan: Plan) -> None:
        placements = dict(zip(map(id, model.weights), plan.placements, strict=True))
        variables = (*model.variables, *model.metrics_variables)
        unsplit = [each for each in variables if not isinstance(each.value, SplitTensor)]
        # All pass through one buffer: their memory may be borrowed, and the heap would keep a hole
        # for each temporary copy.
        largest = max((each.value.nbytes for each in unsplit), default=0)
        buffer = torch.empty(largest, dtype=torch.uint8, device=self.mesh.device)
        for variable in unsplit:
            own = variable.value.detach()
            value = buffer[: own.nbytes].view(own.dtype).view(own.shape).copy_(own)
            spill.release()
            # Ranks that were not seeded alike have built different weights.
            value = self.mesh.from_first_rank(value)
            placement = placements.get(id(variable))
            if placement is None or placement.axis is None:
                variable.value.data = value.clone()
            else:
                cut = Cut.even(self.mesh, placement.axis, value.shape[placement.axis])
                split_variable(variable, value, cut, placement.state == "gathered")
        private.refresh_parameters(model)
        self.mesh.share_random_state()

    def scope(self) -> AbstractContextManager[None]:
        return nullcontext()  # split tensors carry their own rules

    def whole(self, tensor: Any, axis: int | None = None) -> Any:
        result = whole_output(tensor)
        if isinstance(tensor, SplitTensor) and tensor.is_weight and not result.requires_grad:
            # Even where no gradient is taken, `matmul` picks its kernel by this flag.
            return result.detach().requires_grad_(tensor.requires_grad)
        return result

    def for_trial(self, function: Callable[..., Any], traced: bool) -> Callable[..., Any]:
        return torch.no_grad()(function)

    def as_kernel(self, tensor: Any, weight: keras.Variable, is_shard: bool) -> Any:
        flagged = weight.value.requires_grad and (torch.is_grad_enabled() or not is_shard)
        return tensor.requires_grad_(flagged)

    def kernel_key(self, tensor: Any) -> Hashable:
        return tensor.dtype, tensor.stride(), torch.get_num_threads(), torch.is_grad_enabled()

    def laid_out_as(self, array: np.ndarray, tensor: Any) -> Any:
        return torch.empty_like(tensor).copy_(torch.from_numpy(array))

    def adapt(self, optimizer: keras.Optimizer) -> None:
        _adapt(optimizer)

    def check_trainable(self, model: keras.Model) -> None:
        for name, value in vars(model).items():
            if isinstance(value, torch.optim.Optimizer):
                raise NotImplementedError(
                    f"{model.name}.{name} is a torch optimizer, which holds the unsplit weights. "
                    "Use one from keras.optimizers."
                )

    def run(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        split = any(isinstance(each, SplitTensor) for each in keras.tree.flatten(result))
        return keras.tree.map_structure(whole_output, result) if split else result

    def on_replicas(
        self, model: keras.Model, call: Callable[..., Any], args: Sequence[Any], kwargs: Any
    ) -> Any:
        if self.batches is None:
            return call(*args, **kwargs)
        return self.batches.run(model, call, (tuple(args), kwargs))

    def agree(self, number: int) -> int:
        return int(self.mesh.from_first_rank(torch.tensor(number)))

    def barrier(self) -> None:
        self.mesh.barrier()

    def put(self, array: np.ndarray) -> torch.Tensor:
        array = np.array(array)  # or the tensor would share the caller's memory
        return keras.ops.convert_to_tensor(array).to(self.mesh.device)

    def fetch(self, tensor: Any) -> np.ndarray:
        with torch.no_grad():
            return keras.ops.convert_to_numpy(whole(tensor))

    def shards(self, tensor: Any) -> list[np.ndarray]:
        held = tensor.shards if isinstance(tensor, SplitTensor) else [tensor] * len(self.ranks)
        return [keras.ops.convert_to_numpy(shard) for shard in held]

    def set_shards(self, variable: keras.Variable, shards: Sequence[np.ndarray]) -> None:
        value = variable.value
        held = value.shards if isinstance(value, SplitTensor) else [value] * len(self.ranks)
        wanted = [tuple(shard.shape) for shard in held]
        if (given := [shard.shape for shard in shards]) != wanted:
            raise ValueError(f"The shards of {variable.path} have shapes {wanted}, not {given}.")
        if not isinstance(value, SplitTensor) and len({shard.tobytes() for shard in shards}) > 1:
            raise ValueError(f"Simulated ranks share one copy of the replicated {variable.path}.")
        for old, new in zip(held, shards, strict=True):
            old.detach().copy_(keras.ops.convert_to_tensor(new, variable.dtype))


def whole_output(output: Any) -> Any:
    if not isinstance(output, torch.Tensor):
        return output
    result = whole(output)
    if (mask := private.get_keras_mask(output)) is not None:
        private.set_keras_mask(result, whole(mask))
    return result


def split_variable(
    variable: keras.Variable, value: torch.Tensor, cut: Cut, gathered: bool = False
) -> None:
    weight = SplitWeight.from_whole(value.to(cut.mesh.device), cut, gathered)
    private.replace_value(variable, weight.requires_grad_(variable.value.requires_grad))


def _why_gathered(layer: keras.Layer, placement: Placement) -> str | None:
    if reason := base.needed_by_regularizer(layer, placement):
        return reason
    if isinstance(layer, layers.LSTMCell | layers.GRUCell) and "cuda" in str(private.get_device()):
        return "cuDNN's recurrent kernels take whole weights"
    if cuts_into_gates(layer) and placement.axis == len(placement.shape) - 1:
        return "the cell slices this axis into its gates"
    if isinstance(layer, _CONVOLUTIONS) and (ndim := len(placement.shape)) > 2:
        if placement.axis not in (ndim - 2, ndim - 1):
            return "a convolution is split by channels or filters, not along its window"
        depthwise = isinstance(layer, _DEPTHWISE) or placement.path.endswith("depthwise_kernel")
        if depthwise and placement.axis == ndim - 1 and placement.shape[-2] > 1:
            return "a depthwise convolution is split by channels, not by its multiplier"
    return None


def _zeros_without_memory(shape: Any, dtype: Any = None) -> Any:
    return keras.ops.zeros((), dtype).expand(shape)


def _adapt(optimizer: keras.Optimizer) -> None:
    """Make the optimizer, and any inside it, split each slot like its weight and step in blocks."""
    add_whole = type(optimizer).add_variable_from_reference
    inherited = add_whole is keras.Optimizer.add_variable_from_reference

    def add_slot(reference_variable: Any, *args: Any, **kwargs: Any) -> keras.Variable:
        if not isinstance(weight := getattr(reference_variable, "value", None), SplitTensor):
            return add_whole(optimizer, reference_variable, *args, **kwargs)
        if len(args) < 2 and kwargs.get("initializer", "zeros") == "zeros" and inherited:
            kwargs["initializer"] = _zeros_without_memory
        slot = add_whole(optimizer, reference_variable, *args, **kwargs)
        split_variable(slot, slot.value, weight.cut)
        return slot

    optimizer.add_variable_from_reference = add_slot
    private.offer_steps(optimizer, step_in_blocks)
    for inner in [
        getattr(optimizer, "inner_optimizer", None),
        *getattr(optimizer, "optimizers", ()),
    ]:
        if inner is not None:
            _adapt(inner)
