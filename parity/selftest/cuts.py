"""How each weight of the transformer is cut into shards, and put together again."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from parity.selftest.transformer import VOCABULARY


@dataclass(frozen=True)
class Cut:
    axis: int
    fused: int = 1
    """How many kernels lie end to end along the axis; each is cut by itself."""
    padded: bool = False
    """The vocabulary gets rows of zeros until each shard has a multiple of 16, as kernels like."""

    def take(self, whole: Tensor, rank: int | None = None) -> Tensor:
        rank, size = dist.get_rank() if rank is None else rank, dist.get_world_size()
        if self.padded:
            whole = F.pad(whole, (0, 0, 0, -len(whole) % (16 * size)))
        kernels = whole.detach().chunk(self.fused, self.axis)
        return torch.cat([each.tensor_split(size, self.axis)[rank] for each in kernels], self.axis)

    def join(self, shards: Sequence[Tensor]) -> Tensor:
        kernels = zip(*(each.chunk(self.fused, self.axis) for each in shards), strict=True)
        whole = torch.cat([part for kernel in kernels for part in kernel], self.axis)
        return whole[:VOCABULARY] if self.padded else whole

    def gather(self, shard: Tensor) -> Tensor:
        shards: list[Tensor] = [shard] * dist.get_world_size()
        dist.all_gather_object(shards, shard.detach())
        return self.join(shards)


CUTS = {
    "embedding.weight": Cut(0, padded=True),
    "position.weight": Cut(1),
    "blocks.*.attention.qkv.weight": Cut(0, fused=3),
    "blocks.*.attention.out.weight": Cut(1),
    "blocks.*.mlp.up.*": Cut(0),
    "blocks.*.mlp.norm.weight": Cut(0),
    "blocks.*.mlp.down.weight": Cut(1),
}


def cut_of(name: str, fault: str) -> Cut:
    if fault == "fused_cut_whole" and name == "blocks.1.attention.qkv.weight":
        return Cut(0)
    return next(cut for pattern, cut in CUTS.items() if fnmatchcase(name, pattern))
