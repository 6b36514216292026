"""On a rank: weights, gradients and slots as pieces, whether they are DTensors or cut by hand."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from parity.core.blocks import Shape
from parity.core.errors import CaseError
from parity.core.keys import Key
from parity.core.pieces import Index, Piece, flat_pieces, positions, selection, stored_pieces
from parity.frameworks.torch.groups import from_every_rank
from parity.frameworks.torch.tensors import from_numpy, pieces, to_numpy
from parity.subjects.torch.matching import Matched
from parity.subjects.torch.survey import Survey


class Shards:
    def __init__(
        self,
        survey: Survey,
        matched: Matched,
        gather: Callable[..., Any] | None,
        peers: Sequence[int],
    ) -> None:
        """`peers` are the ranks that get the same block of the batch as this one."""
        self._survey, self._matched, self._gather, self._peers = survey, matched, gather, peers
        self.keepers: Mapping[str, list[int]] = {}
        """For each weight's name, the ranks whose optimizers keep its slots."""
        self._rank = dist.get_rank()

    def pieces(self, tensors: Mapping[Key, torch.Tensor]) -> dict[Key, list[Piece]]:
        """A collective. A key that no rank has a tensor for is absent."""
        mine = {
            key: None if isinstance(t, DTensor) or self._is_flat(key, t) else tuple(t.shape)
            for key, t in tensors.items()
        }
        shapes = from_every_rank(mine)
        keys = dict.fromkeys(key for each in shapes for key in each)
        by_hand = [key for key in keys if self._is_cut_by_hand(key, shapes)]
        sent = {key: to_numpy(tensors[key]) for key in by_hand if self._rank in self._ranks(key)}
        received = from_every_rank(sent) if by_hand else []

        def found() -> Iterator[tuple[Key, list[Piece]]]:
            for key in keys:
                if self._rank not in self._ranks(key):
                    yield key, []
                elif key not in tensors:
                    yield key, [Piece(self._rank, None)]
                elif self._is_flat(key, tensors[key]):
                    yield key, self._flat_pieces(key, tensors[key])
                elif key in sent:
                    yield key, [self._placed(key, {r: received[r][key] for r in self._ranks(key)})]
                else:
                    yield key, pieces(tensors[key])

        return stored_pieces(found())

    def _ranks(self, key: Key) -> list[int]:
        holders = self._matched.holders.get(key.weight or key.name)
        keepers = self.keepers.get(key.weight, []) if key.role == "slot" else []
        kept = [rank for rank in holders or () if rank in keepers]
        return kept or holders or list(range(dist.get_world_size()))

    def _is_flat(self, key: Key, tensor: torch.Tensor) -> bool:
        return (key.weight or key.name) in self._matched.flat and tensor.ndim > 0

    def _flat_pieces(self, key: Key, tensor: torch.Tensor) -> list[Piece]:
        name = key.weight or key.name
        run, shape = self._matched.flat[name], self._survey.shapes[self._survey.parameters[name]]
        if tensor.numel() != run.parameter.numel():
            return pieces(tensor)  # it fails on its shape
        return flat_pieces(self._rank, to_numpy(run.of(tensor)), run.start, shape)

    def _is_cut_by_hand(self, key: Key, shapes: Sequence[Mapping[Key, Shape | None]]) -> bool:
        local = [shape for rank in self._ranks(key) if (shape := shapes[rank].get(key)) is not None]
        if len(local) < len(self._ranks(key)):
            return False
        whole = self._survey.shape_of(key, len(local[0]))
        return whole is not None and set(local) != {whole}

    def _placed(self, key: Key, parts: Mapping[int, np.ndarray]) -> Piece:
        """This rank's part of what the `gather` hook makes of its peers' shards, or of all."""
        shape, name = self._survey.shape_of(key, parts[self._rank].ndim), key.weight or key.name
        cause = "it is not a DTensor, and hooks= has no gather(name, shards)"
        groups = dict.fromkeys([tuple(rank for rank in parts if rank in self._peers), tuple(parts)])
        for group in groups if self._gather else ():
            shards = [parts[rank] for rank in group]
            try:
                whole = self._gathered(name, shards)
            except Exception as error:
                cause = f"gather raised {error!r}"
                continue
            if isinstance(whole, np.ndarray) and whole.shape == shape:
                index = self._indices(name, shards)[group.index(self._rank)]
                return Piece(self._rank, whole[selection(index)], index)
            found = f"shape {whole.shape}" if isinstance(whole, np.ndarray) else repr(whole)
            cause = f"gather returned {found}"
        if key.role == "slot":
            return Piece(self._rank, parts[self._rank])  # it fails on its shape
        held = f"the ranks hold {[each.shape for each in parts.values()]} and the reference {shape}"
        raise CaseError(f"can't match {key.name}: {cause}; {held}")

    def _indices(self, name: str, shards: Sequence[np.ndarray]) -> Sequence[Index | None]:
        """Where `gather` puts each shard, found by gathering marks. If one is not laid down as a
        block, such as a flat shard or a term of a sum, none has a place."""
        marks = [np.full(each.shape, 2.0**number, np.float32) for number, each in enumerate(shards)]
        with contextlib.suppress(Exception):
            origins = self._gathered(name, marks)
            indices = []
            for number in range(len(shards)):
                mask = origins == 2.0**number
                others = [
                    tuple(a for a in range(mask.ndim) if a != axis) for axis in range(mask.ndim)
                ]
                indices.append(tuple(positions(np.flatnonzero(mask.any(each))) for each in others))
                if not mask[selection(indices[-1])].all():
                    break
            else:
                if sum(origins[selection(each)].size for each in indices) == origins.size:
                    return indices
        return [None] * len(shards)

    def _gathered(self, name: str, shards: Sequence[np.ndarray]) -> Any:
        assert self._gather
        try:
            whole = self._gather(name, [from_numpy(each) for each in shards])
        except (AttributeError, TypeError) as error:
            try:
                whole = self._gather(name, list(shards))  # it may be written for NumPy
            except Exception:
                raise error from None
        return to_numpy(whole) if isinstance(whole, torch.Tensor) else whole
