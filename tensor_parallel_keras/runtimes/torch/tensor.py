"""Tensors that are split over a mesh. A replicated tensor is an ordinary one."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from tensor_parallel_keras.runtimes.torch import private
from tensor_parallel_keras.runtimes.torch.mesh import Mesh, Tensors

# The rules stay on inside these, which run custom gradients and recompute layers for `remat`.
_RUN_USER_CODE = (torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward)


@cache
def _dispatch() -> ModuleType:
    return import_module(".dispatch", __package__)  # late, since the rules import this module


@dataclass(frozen=True)
class Cut:
    """How a tensor is split: along `axis`, with `sizes[r]` entries on rank r."""

    mesh: Mesh
    axis: int
    sizes: tuple[int, ...]

    @classmethod
    def even(cls, mesh: Mesh, axis: int, length: int) -> "Cut":
        """As DTensor splits: equal shards, then what is left, then empty ones."""
        step = -(-length // mesh.size)
        return cls(
            mesh, axis, tuple(max(0, min(step, length - r * step)) for r in range(mesh.size))
        )

    def on(self, axis: int) -> "Cut":
        return self if axis == self.axis else Cut(self.mesh, axis, self.sizes)

    @property
    def spans(self) -> list[tuple[int, int]]:
        """The start and the length of each shard in this process."""
        return [(sum(self.sizes[:rank]), self.sizes[rank]) for rank in self.mesh.ranks]

    def slice(self, tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """This process's shards of any tensor, outside autograd."""
        if isinstance(tensor, SplitTensor):
            if tensor.cut == self:
                return tuple(shard.detach() for shard in tensor.shards)
            tensor = tensor.cut.join(*tensor.shards)[0]
        return tuple(tensor.detach().narrow(self.axis, *span) for span in self.spans)

    def join(self, *shards: torch.Tensor) -> tuple[torch.Tensor]:
        order = self.memory_order(shards[0])
        shards = tuple(shard.permute(order) for shard in shards)
        return (restore(self.mesh.all_gather(shards, order.index(self.axis), self.sizes), order),)

    def add(self, *terms: torch.Tensor) -> tuple[torch.Tensor]:
        """The sum of terms that were each computed from one shard, outside autograd."""
        order = self.memory_order(terms[0])
        return (restore(self.mesh.all_reduce([term.permute(order) for term in terms]), order),)

    def memory_order(self, local: torch.Tensor) -> list[int]:
        """The axes from outermost to innermost. A whole tensor must keep the order that it has on
        one device, and have the same on every rank, since torch's dropout draws in that order."""
        strides = torch.empty_like(local).stride()
        order = sorted(range(local.ndim), key=lambda axis: (-strides[axis], -local.shape[axis]))
        if local.ndim > 1 and min(self.sizes) < min(2, max(self.sizes)):
            # The strides of a shard with one entry or none may tell another story.
            return self.mesh.from_first_rank(torch.tensor(order)).tolist()
        return order


def restore(tensor: torch.Tensor, order: list[int]) -> torch.Tensor:
    """Undo `permute(order)`."""
    return tensor.permute([order.index(axis) for axis in range(tensor.ndim)]).detach()


class SplitTensor(torch.Tensor):
    """A tensor of the whole shape that holds only this process's shards."""

    cut: Cut
    shards: Tensors
    is_weight: bool
    """A variable, or a cast or view of one. Where two cuts disagree, a weight keeps its own."""

    @classmethod
    def of(cls, shards: Tensors, cut: Cut, is_weight: bool = False) -> "SplitTensor":
        shape = list(shards[0].shape)
        shape[cut.axis] = sum(cut.sizes)
        tensor = private.hollow_tensor(SplitTensor, shape, shards[0])
        tensor.cut, tensor.is_weight = cut, is_weight
        tensor.shards = [shard.detach() for shard in shards]
        return tensor

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func in _RUN_USER_CODE:
            return torch.overrides.redispatch_function(func, types, tuple(args), kwargs or {})
        with private.without_rules():
            return _dispatch().above_autograd(func, tuple(args), kwargs or {})

    @classmethod
    def __torch_dispatch__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        with private.without_rules(), torch.no_grad():
            return _dispatch().beneath_autograd(func, tuple(args), kwargs or {})

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickles and copies are ordinary whole tensors, since a mesh does not travel."""
        return _dispatch().whole(self).detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return _dispatch().whole(self).detach().clone()

    def __repr__(self) -> str:
        # Showing values takes a collective, and a repr may run on one rank alone.
        return f"<{self.dtype} {tuple(self.shape)}, axis {self.cut.axis} split as {self.cut.sizes}>"


class SplitWeight(SplitTensor, DTensor):
    """A variable's value: a DTensor whose operations follow our rules."""

    gathered: bool
    """Whether a forward pass reads it whole."""

    @classmethod
    def from_whole(cls, value: torch.Tensor, cut: Cut, gathered: bool) -> "SplitWeight":
        shards = [shard.clone(memory_format=torch.contiguous_format) for shard in cut.slice(value)]
        spec = private.shard_spec(cut.mesh.device_mesh, cut.axis, value)
        weight = cls(cut.mesh.local(shards), spec, requires_grad=False)
        weight.cut, weight.shards, weight.is_weight, weight.gathered = cut, shards, True, gathered
        return weight

    def full_tensor(self) -> torch.Tensor:
        return _dispatch().whole(self)
