"""torch's tensors: a `parity.frameworks.Framework`."""

import contextlib
import warnings
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from parity.core.axes import MAX_WORLD_SIZE
from parity.core.devices import device
from parity.core.pieces import Piece
from parity.frameworks import Function, Tensors
from parity.frameworks.torch.ranks import is_dtensor, process
from parity.frameworks.torch.ranks import local as local

NAME = "torch"
A_PROCESS_PER_RANK = True
RUNS_AS_WRITTEN = True
WIDENS_CASTS = True


def owns(value: Any) -> bool:
    return isinstance(value, torch.Tensor)


def from_numpy(array: np.ndarray) -> Any:
    return viewing(np.array(array, order="C")).to(device())


def viewing(array: np.ndarray) -> Any:
    """A tensor on the array's own memory. If that is read-only, so is the tensor."""
    array = np.asarray(array, order="C")
    if array.dtype == ml_dtypes.bfloat16:
        return viewing(array.view(np.int16)).view(torch.bfloat16)
    if array.flags.writeable:
        return torch.from_numpy(array)
    with warnings.catch_warnings(action="ignore"):
        return torch.from_numpy(array)


def zeros_like(tensor: Any) -> Any:
    return torch.zeros_like(tensor)


def like(tensor: Any, array: np.ndarray) -> Any:
    new = from_numpy(array).to(tensor.device)
    if is_dtensor(tensor):
        from torch.distributed.tensor import distribute_tensor

        new = distribute_tensor(new, tensor.device_mesh, tensor.placements, src_data_rank=None)
    return new.requires_grad_(tensor.requires_grad)


def to_numpy(tensor: Any, copy: bool = True) -> np.ndarray:
    """The whole value as it is now, in memory of its own. For a DTensor that is a collective."""
    tensor = gathered(torch.as_tensor(tensor).detach())
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    # Cloning waits for a collective in flight, and a storage that NumPy has seen can't be freed.
    tensor = (tensor.clone() if copy else tensor).cpu().resolve_conj().resolve_neg()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.numpy()


def pieces(tensor: Any) -> list[Piece]:
    rank, _ = process() or (0, 1)
    if not is_dtensor(tensor):
        return [Piece(rank, to_numpy(tensor))]
    from parity.frameworks.torch import dtensors

    if not (part := dtensors.part_of(tensor.detach())):
        return []
    return [Piece(rank, to_numpy(part.tensor), part.place, term=part.term, factor=part.factor)]


def gathered(tensor: Any) -> Any:
    return tensor.full_tensor() if is_dtensor(tensor) else tensor


def wait(tensors: Tensors) -> None:
    if any(getattr(each, "is_cuda", False) for each in tensors.values()):
        torch.cuda.synchronize()


def most_ranks() -> int:
    return MAX_WORLD_SIZE


def float64() -> contextlib.AbstractContextManager[Any]:
    # The default dtype stays, so that `torch.randn` draws what it drew for the reference.
    return contextlib.nullcontext()


def compiled(function: Function) -> Function:
    # After a few compilations of the same code, torch gives up and runs it eagerly.
    torch.compiler.reset()
    return torch.compile(function, dynamic=False)


def as_keras_runs(function: Function) -> Function:
    return function


def jvp(function: Function, at: Tensors, tangents: Tensors) -> Tensors:
    with sdpa_kernel(SDPBackend.MATH):  # the fused attention kernels have no forward mode
        return torch.func.jvp(function, (dict(at),), ({name: tangents[name] for name in at},))[1]


def vjp(function: Function, at: Tensors, cotangents: Tensors) -> Tensors:
    outputs, pull_back = torch.func.vjp(lambda tensors: dict(function(tensors)), dict(at))
    return pull_back({name: cotangents[name] for name in outputs})[0]
