"""Data parallelism, alone and around tensor parallelism. Each rank gets its block of the batch.

Run: parity run examples/torch_module_meshes.py
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import parity


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(31, 16), nn.Embedding(6, 16)
        self.norm = nn.LayerNorm(16)
        self.up, self.down = nn.Linear(16, 48), nn.Linear(48, 16)
        self.head = nn.Linear(16, 31)

    def forward(self, ids):
        x = self.tokens(ids) + self.positions(torch.arange(ids.shape[1]))
        return self.head(x + self.down(F.gelu(self.up(self.norm(x)))))


def subject(parallelize, **fields):
    ids = torch.randint(31, (8, 7))
    return parity.TorchModule(
        Model(),
        parallelize,
        inputs=(ids[:, :-1],),
        target=ids[:, 1:],
        loss=lambda logits, target: F.cross_entropy(logits.flatten(0, 1), target.flatten()),
        optimizer="adamw",
        **fields,
    )


@parity.case(backend="torch", mesh={"data": 2})
def ddp():
    return subject(lambda copy, mesh: DistributedDataParallel(copy))


@parity.case(backend="torch", mesh={"data": 4})
def fsdp():
    return subject(lambda copy, mesh: fully_shard(copy, mesh=mesh))


@parity.case(backend="torch", mesh={"replicate": 2, "shard": 2})
def hsdp():
    def parallelize(copy, mesh):
        return fully_shard(copy, mesh=mesh)

    return subject(parallelize, shard_inputs={"replicate": 0, "shard": 0})


@parity.case(backend="torch", mesh={"data": 2, "model": 2})
def fsdp_over_tensor_parallel():
    def parallelize(copy, mesh):
        plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
        return fully_shard(parallelize_module(copy, mesh["model"], plan), mesh=mesh["data"])

    return subject(parallelize)
