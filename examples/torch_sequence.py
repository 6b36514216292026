"""Sequence and context parallelism, each with a wrong twin.

parity run examples/torch_sequence.py
"""

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.functional import scaled_dot_product_attention
from torch.nn.parallel import DistributedDataParallel

import parity


@parity.case(backend="torch", mesh={"model": 2}, examples=[{"wrong": True}])
def sequence_parallel(wrong=False):
    """The twin's norm is a plain module, so its gradient comes from one rank's tokens only."""

    def parallelize(copy, mesh):
        cut = {"input_layouts": Replicate(), "desired_input_layouts": Shard(1)}
        plan = {
            "0": PrepareModuleInput(**cut, use_local_output=True),
            "2": ColwiseParallel(input_layouts=Shard(1)),
            "4": RowwiseParallel(),
        }
        return parallelize_module(copy, mesh, plan if wrong else plan | {"1": SequenceParallel()})

    layers = [nn.Tanh(), nn.LayerNorm(16), nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16)]
    return parity.TorchModule(nn.Sequential(*layers), parallelize, inputs=(torch.randn(4, 8, 16),))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.attend, self.out = nn.Linear(16, 48, False), Causal(), nn.Linear(16, 16)

    def forward(self, x):
        return x + self.out(self.attend(*self.qkv(x).chunk(3, -1)))


class Causal(nn.Module):
    def forward(self, q, k, v):
        return scaled_dot_product_attention(q, k, v, is_causal=True)


class CausalOverRanks(nn.Module):
    def __init__(self, mesh, offset):
        super().__init__()
        self.mesh, self.offset = mesh, offset

    def forward(self, q, k, v):
        blocks = (DTensor.from_local(each, self.mesh, [Shard(1)]) for each in (k, v))
        k, v = (each.full_tensor(grad_placements=[Partial()]) for each in blocks)
        mask = torch.ones(q.shape[1], k.shape[1], dtype=bool).tril(self.offset * q.shape[1])
        return scaled_dot_product_attention(q, k, v, mask)


@parity.case(backend="torch", mesh={"context": 2}, examples=[{"wrong": True}])
def context_parallel(wrong=False):
    """The twin masks each rank's tokens as if they began the sequence."""

    def parallelize(copy, mesh):
        copy.attend = CausalOverRanks(mesh, 0 if wrong else mesh.get_local_rank())
        return DistributedDataParallel(copy)

    inputs = (torch.randn(4, 8, 16),)
    return parity.TorchModule(Attention(), parallelize, inputs, shard_inputs={"context": 1})
