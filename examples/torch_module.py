"""A plain PyTorch module under `parallelize_module`, and under FSDP2.

parity run examples/torch_module.py
"""

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import parity


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(16)
        self.up = nn.Linear(16, 48)
        self.down = nn.Linear(48, 16)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu())


@parity.case(backend="torch")
def tensor_parallel():
    def parallelize(copy, mesh):
        return parallelize_module(copy, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})

    return parity.TorchModule(Block(), parallelize, inputs=(torch.randn(8, 16),))


@parity.case(backend="torch")
def fsdp():
    return parity.TorchModule(
        Block(),
        lambda copy, mesh: fully_shard(copy, mesh=mesh),
        inputs=(torch.randn(8, 16),),
        optimizer="adamw",
    )
