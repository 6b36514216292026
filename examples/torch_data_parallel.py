"""Data parallelism with a loop, a wrapper or an optimizer of its own. Each has a wrong twin.

parity run examples/torch_data_parallel.py
"""

import contextlib

import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel

import parity

case = parity.case(backend="torch", mesh={"data": 2}, examples=[{"wrong": True}])


def mlp():
    return nn.Sequential(nn.Linear(16, 33), nn.GELU(), nn.Linear(33, 16))


def ddp(copy, mesh):
    return DistributedDataParallel(copy, process_group=mesh["data"].get_group())


@case
def no_sync(wrong=False):
    """The twin syncs on the first micro-batch and not on the last."""

    def train_step(module, optimizer, inputs, target, accumulate):
        total, synced = 0.0, 0 if wrong else accumulate - 1
        parts = zip(inputs[0].chunk(accumulate), target.chunk(accumulate), strict=True)
        for number, (x, y) in enumerate(parts):
            with contextlib.nullcontext() if number == synced else module.no_sync():
                loss = mse_loss(module(x), y) / accumulate
                loss.backward()
            total += loss.item()
        optimizer.step()
        optimizer.zero_grad()
        return total

    return parity.TorchModule(
        mlp(),
        ddp,
        inputs=(torch.randn(8, 16),),
        accumulate=2,
        scheduler=lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5),
        hooks={"train_step": train_step},
    )


@case
def fsdp1(wrong=False):
    """The twin chooses the weights that decay by their shape, which FSDP1 has flattened."""

    def adamw(module, by_shape=False):
        groups = {0.0: [], 0.1: []}
        for name, weight in module.named_parameters():
            decays = weight.ndim == 2 if by_shape else name.endswith("weight")
            groups[0.1 if decays else 0.0].append(weight)
        return torch.optim.AdamW(
            [{"params": v, "weight_decay": k} for k, v in groups.items()], 0.01
        )

    def parallelize(copy, mesh):
        cpu = torch.device("cpu")
        return FullyShardedDataParallel(copy, device_id=cpu, device_mesh=mesh, use_orig_params=True)

    return parity.TorchModule(
        mlp(),
        parallelize,
        inputs=(torch.randn(8, 16),),
        optimizer=adamw,
        hooks={"optimizer": lambda module: adamw(module, by_shape=wrong)},
    )


@case
def zero1(wrong=False):
    """The twin steps each rank's share of the weights, and never sends it to the others."""

    def step(module, optimizer):
        (optimizer.optim if wrong else optimizer).step()

    def zero(parameters):
        return ZeroRedundancyOptimizer(parameters, torch.optim.Adam, lr=0.01)

    return parity.TorchModule(
        mlp(),
        ddp,
        inputs=(torch.randn(8, 16),),
        optimizer=lambda parameters: torch.optim.Adam(parameters, lr=0.01),
        hooks={"optimizer": zero, "step": step},
    )
