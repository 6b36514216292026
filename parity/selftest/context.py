"""A language model whose sequences are cut over ranks. Right unless `fault` names a branch."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Shard
from torch.nn.functional import cross_entropy, pad, scaled_dot_product_attention
from torch.nn.parallel import DistributedDataParallel

import parity

WORDS, WIDTH, LENGTH, PADDING = 12, 8, 8, -100


class _OverTokens(nn.Module):
    mesh: DeviceMesh | None = None
    fault = ""

    def whole(self, x: Tensor) -> Tensor:
        """All of the sequence, from this rank's block."""
        if self.mesh is None:
            return x
        return DTensor.from_local(x, self.mesh, [Shard(1)]).full_tensor(grad_placements=[Partial()])

    def own(self, x: Tensor) -> Tensor:
        return x if self.mesh is None else x.chunk(self.mesh.size(), 1)[self.mesh.get_local_rank()]


class Attention(_OverTokens):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)

    def forward(self, x: Tensor, documents: Tensor) -> Tensor:
        q, k, v = self.qkv(x).chunk(3, -1)
        mask = self.own(torch.ones(1, LENGTH, LENGTH, dtype=torch.bool).tril())
        if self.fault != "documents_ignored":
            mask = mask & (documents[:, :, None] == self.whole(documents)[:, None])
        return x + scaled_dot_product_attention(q, self.whole(k), self.whole(v), mask)


class Recurrence(_OverTokens):
    def forward(self, x: Tensor) -> Tensor:
        afresh = self.fault == "state_starts_afresh"
        states = [torch.zeros_like(x[:, 0])]
        for token in (x if afresh else self.whole(x)).unbind(1):
            states.append(0.5 * states[-1] + token.tanh())
        found = torch.stack(states[1:], 1)
        return found if afresh else self.own(found)


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.attention = nn.Embedding(WORDS, WIDTH), Attention()
        self.recurrence, self.head = Recurrence(), nn.Linear(WIDTH, WORDS)

    def forward(self, ids: Tensor, documents: Tensor) -> Tensor:
        return self.head(self.recurrence(self.attention(self.embedding(ids), documents)))


def subject(fault: str) -> parity.TorchModule:
    ids = torch.randint(WORDS, (4, LENGTH))
    labels = ids.masked_fill(torch.arange(LENGTH) >= torch.tensor([[8], [7], [4], [6]]), PADDING)
    return parity.TorchModule(
        Model(),
        partial(_parallelize, fault),
        inputs=(ids, (torch.arange(LENGTH) >= torch.tensor([[3], [5], [2], [6]])).long()),
        target=labels,
        loss=lambda output, target: cross_entropy(output.flatten(0, 1), _next(target).flatten()),
        shard_inputs={"data": 0, "context": 1},
        hooks={"loss": partial(_loss, fault)},
    )


def _parallelize(fault: str, copy: Model, mesh: DeviceMesh) -> nn.Module:
    for layer in (copy.attention, copy.recurrence):
        layer.mesh, layer.fault = mesh["context"], fault
    return DistributedDataParallel(copy)


def _next(labels: Tensor) -> Tensor:
    return pad(labels[:, 1:], (0, 1), value=PADDING)


def _loss(fault: str, output: Tensor, target: Tensor, module: Any, mesh: DeviceMesh) -> Tensor:
    """Its mean over the ranks is the mean over all tokens."""
    layer = module.module.recurrence
    wanted = _next(target) if fault == "shift_after_cut" else layer.own(_next(layer.whole(target)))
    group = mesh["context"].get_group() if fault == "divisor_of_wrong_group" else None
    dist.all_reduce(tokens := (wanted != PADDING).sum(), group=group)
    total = cross_entropy(output.flatten(0, 1), wanted.flatten(), reduction="sum")
    return total * dist.get_world_size(group) / tokens
