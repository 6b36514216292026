"""The candidate: the transformer, sharded by hand as Megatron does it.

It is correct unless `fault` names a branch. A block's faults are planted in the second block only,
so that finding the layer means something.
"""

import copy
from fnmatch import fnmatchcase
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from parity.selftest.collectives import all_reduce, fan_out, join, sum_over_ranks
from parity.selftest.cuts import CUTS, cut_of
from parity.selftest.transformer import DROPOUT, HIDDEN, VOCABULARY


class Sharded(nn.Module):
    """Takes over a layer's parameters, some of which are shards by now."""

    def __init__(self, layer: nn.Module, fault: str = "") -> None:
        super().__init__()
        self.weight: Any = getattr(layer, "weight", None)
        self.bias: Any = getattr(layer, "bias", None)
        self.fault = fault
        self.rank, self.size = dist.get_rank(), dist.get_world_size()


class ColumnLinear(Sharded):
    """Whole input; this rank's columns of the output."""

    def __init__(self, layer: nn.Module, fault: str = "") -> None:
        super().__init__(layer, fault)
        self.first_weight = self.weight.detach().clone()

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight
        if self.fault == "stale_weights":
            weight = weight + (self.first_weight - weight.detach())
        return F.linear(
            x if self.fault == "input_gradient_unsummed" else fan_out(x), weight, self.bias
        )


class RowLinear(Sharded):
    """This rank's columns of the input; whole output."""

    def forward(self, x: Tensor) -> Tensor:
        partial = F.linear(x, self.weight)
        bias = self.bias.to(partial.dtype)
        match self.fault:
            case "sum_missing":
                return partial + bias
            case "sum_twice":
                return sum_over_ranks(sum_over_ranks(partial) + bias)
            case "bias_on_every_rank":
                return sum_over_ranks(partial + bias)
            case "mean_for_sum":
                return sum_over_ranks(partial) / self.size + bias
            case "narrow_partial_sums":
                narrow = torch.float8_e5m2 if partial.itemsize == 2 else torch.float16
                rounding = (partial.to(narrow).to(partial.dtype) - partial).detach()
                return sum_over_ranks(partial + rounding) + bias
            case "bias_on_rank_0":
                return sum_over_ranks(partial + bias if self.rank == 0 else partial)
            case "another_order":
                odd, even = (F.linear(x[..., i::2], self.weight[:, i::2]) for i in (1, 0))
                return bias + sum_over_ranks(odd) + sum_over_ranks(even)
        return sum_over_ranks(partial) + bias


class HeadNorm(Sharded):
    """A replicated gain that meets only this rank's heads, so its gradient is a partial sum."""

    def forward(self, x: Tensor) -> Tensor:
        summed_here = self.fault not in ("replica_gradient_unsummed", "reduction_put_off")
        gain = fan_out(self.weight) if summed_here else self.weight
        return F.rms_norm(x, gain.shape, gain, 1e-5)


class SplitNorm(Sharded):
    """An RMS norm along the axis that is split."""

    def forward(self, x: Tensor) -> Tensor:
        squares = x.square().sum(-1, keepdim=True)
        if self.fault == "statistic_of_one_shard":
            mean = squares / x.shape[-1]
        elif self.fault == "collective_unseen":
            mean = (squares + (all_reduce(squares) - squares.detach())) / HIDDEN
        else:
            mean = fan_out(sum_over_ranks(squares)) / HIDDEN
        return x * torch.rsqrt(mean + 1e-5) * self.weight


class SplitDropout(Sharded):
    """Every rank draws the whole mask, and keeps its own columns."""

    def forward(self, x: Tensor) -> Tensor:
        mask = F.dropout(x.new_ones(*x.shape[:-1], HIDDEN), DROPOUT, self.training)
        if self.fault == "same_dropout_mask":
            return x * mask[..., : x.shape[-1]]
        return x * mask.tensor_split(self.size, -1)[self.rank]


class VocabularyEmbedding(Sharded):
    """Each rank looks up the ids in its own range, and gives zeros for the others."""

    def forward(self, ids: Tensor) -> Tensor:
        rows = len(self.weight)
        ids = ids if self.fault == "offset_forgotten" else ids - self.rank * rows
        mine = (ids >= 0) & (ids < rows)
        return sum_over_ranks(F.embedding(ids * mine, self.weight) * mine[..., None])


class WidthEmbedding(Sharded):
    def forward(self, ids: Tensor) -> Tensor:
        order = -1 if self.fault == "gather_out_of_order" else 1
        kept = 0 if self.fault == "wrong_slice_backward" else self.rank
        return join(F.embedding(ids, self.weight), order, kept)


class VocabularyHead(Sharded):
    """Returns all the logits, and keeps this rank's for the sharded loss."""

    def forward(self, x: Tensor) -> Tensor:
        self.local_logits = F.linear(fan_out(x), self.weight)
        return join(self.local_logits)[..., :VOCABULARY]


def parallelize(model: Any, fault: str) -> nn.Module:
    whole = copy.deepcopy(model)
    patterns = list(CUTS)
    if fault == "pattern_unmatched":
        patterns = [each.replace("mlp", "ffn") for each in patterns]
    for name, weight in model.named_parameters():
        if any(fnmatchcase(name, pattern) for pattern in patterns):
            weight.cut = cut_of(name, fault)
            weight.data = weight.cut.take(weight)

    model.embedding = VocabularyEmbedding(model.embedding, fault)
    model.position = WidthEmbedding(model.position, fault)
    model.head = VocabularyHead(model.head)
    for block, planted in zip(model.blocks, ["", fault], strict=True):
        attention, mlp = block.attention, block.mlp
        attention.qkv = ColumnLinear(attention.qkv)
        attention.q_norm = HeadNorm(attention.q_norm, planted)
        attention.out = RowLinear(attention.out)
        if hasattr(mlp.up.weight, "cut"):
            mlp.up, mlp.norm = ColumnLinear(mlp.up, planted), SplitNorm(mlp.norm, planted)
            mlp.dropout, mlp.down = SplitDropout(mlp.dropout, planted), RowLinear(mlp.down, planted)

    if fault == "tie_broken":
        model.head.weight = nn.Parameter(model.embedding.weight.detach().clone())
        model.head.weight.cut = model.embedding.weight.cut
    if fault == "replicas_start_apart":
        own_draws = torch.Generator().manual_seed(dist.get_rank())
        nn.init.normal_(model.blocks[1].norm1.bias, std=0.1, generator=own_draws)
    if fault == "runs_unsharded":
        model.forward = whole.forward
    return model
