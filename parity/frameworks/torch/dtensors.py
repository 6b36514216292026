"""Where a DTensor's local part lies in the whole."""

from typing import NamedTuple

import torch

from parity.core.indices import Index, positions
from parity.frameworks.torch.dtensors_private import DTensor, Partial, Placement, Replicate, cut


class Part(NamedTuple):
    """A local tensor, and what a `Piece` says of it."""

    tensor: torch.Tensor
    place: Index | None
    term: tuple[int, ...]
    factor: float


def part_of(tensor: DTensor) -> Part | None:
    """This rank's; None if it is off the mesh.

    It takes a collective only for a partial value that is neither a sum nor a mean.
    """
    mesh = tensor.device_mesh
    if (coordinates := mesh.get_coordinate()) is None:
        return None
    if not all(_is_term(each) for each in tensor.placements if each.is_partial()):
        kept = [Replicate() if each.is_partial() else each for each in tensor.placements]
        tensor = tensor.redistribute(placements=kept)
    term, factor = [], 1.0
    for axis, placement in enumerate(tensor.placements):
        if placement.is_partial():
            term.append(coordinates[axis])
            factor /= mesh.size(axis) if placement.reduce_op == "avg" else 1
    return Part(tensor.to_local(), index_of(tensor), tuple(term), factor)


def index_of(tensor: DTensor) -> Index | None:
    """torch cuts the positions as it has cut the tensor, however uneven or strided that is."""
    dims = [getattr(each, "dim", None) for each in tensor.placements]
    dims = [None if dim is None else dim % tensor.ndim for dim in dims]
    if set(dims) == {None}:
        return None
    index = [positions(range(size)) for size in tensor.shape]
    for dim in {each for each in dims if each is not None}:
        shape = [-1 if each == dim else 1 for each in range(tensor.ndim)]
        cuts = [
            p if d == dim else Replicate() for p, d in zip(tensor.placements, dims, strict=True)
        ]
        numbers = torch.arange(tensor.shape[dim]).reshape(shape)
        index[dim] = positions(cut(numbers, tensor.device_mesh, cuts).flatten())
    return tuple(index)


def has_its_shape(tensor: DTensor) -> bool:
    """False if `from_local` was given uneven shards: it takes them to be even, and so guesses."""
    index = index_of(tensor)
    return index is None or tuple(map(len, index)) == tensor.detach().to_local().shape


def _is_term(placement: Placement) -> bool:
    return type(placement) is Partial and placement.reduce_op in ("sum", "avg")
