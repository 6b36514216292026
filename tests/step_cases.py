"""Training steps of every shape, for test_steps.py."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import (
    FullyShardedDataParallel,
    MixedPrecision,
    MixedPrecisionPolicy,
    fully_shard,
)
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import parity


class Net(nn.Module):
    def __init__(self, recomputes=False):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 14), nn.Linear(14, 8)
        self.recomputes = recomputes

    def forward(self, x):
        x = self.norm(x)
        x = checkpoint(self.up, x, use_reentrant=False) if self.recomputes else self.up(x)
        return self.down(x.tanh())


def ddp(copy, mesh):
    return DistributedDataParallel(copy)


def tensor_parallel(copy, mesh):
    return parallelize_module(copy, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})


def subject(parallelize, samples=8, module=None, **fields):
    return parity.TorchModule(module or Net(), parallelize, (torch.randn(samples, 8),), **fields)


def plain(samples=8, reduction="mean", **fields):
    return subject(ddp, samples, loss=lambda o, t: mse_loss(o, t, reduction=reduction), **fields)


def fsdp1(flat=True, nested=True, narrow=False):
    def parallelize(copy, mesh):
        return FullyShardedDataParallel(
            copy,
            device_id=torch.device("cpu"),
            use_orig_params=not flat,
            auto_wrap_policy=ModuleWrapPolicy([nn.Linear]) if nested else None,
            mixed_precision=MixedPrecision(torch.bfloat16) if narrow else None,
        )

    return subject(parallelize, resume_mesh={"data": 3})


def policy(factor=1):
    def parallelize(copy, mesh):
        narrow = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        copy.up.register_forward_hook(lambda module, arguments, output: factor * output)
        return fully_shard(copy, mesh=mesh, mp_policy=narrow)

    return subject(parallelize)


def own_step(strided=False, zeroes=True, steps=1, limit=0.05, reports=True, recomputes=False):
    def clip(module, optimizer):
        nn.utils.clip_grad_norm_(module.parameters(), 0.05)
        optimizer.step()

    def train_step(module, optimizer, inputs, target):
        total = 0.0
        for rows in (slice(0, 4, 2), slice(1, 4, 2)) if strided else (slice(2), slice(2, 4)):
            (loss := mse_loss(module(inputs[0][rows]), target[rows]) / 2).backward()
            total += loss.item()
        nn.utils.clip_grad_norm_(module.parameters(), limit)
        for _ in range(steps):
            optimizer.step()
        if zeroes:
            optimizer.zero_grad()
        return total if reports else None

    return subject(ddp, module=Net(recomputes), step=clip, hooks={"train_step": train_step})


def schedule(inside=False, late=False):
    def make(optimizer):
        return torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=5)

    def step(module, optimizer):
        if not hasattr(optimizer, "schedule"):
            optimizer.schedule = make(optimizer)
        optimizer.step()
        optimizer.schedule.step()

    def never_steps_it(module, optimizer, scheduler):
        optimizer.step()

    if inside:
        return subject(tensor_parallel, optimizer="adam", step=step)
    hooks = {"step": never_steps_it} if late else None
    return subject(tensor_parallel, optimizer="adam", scheduler=make, hooks=hooks)


def gradient_left_by_the_loss(factor=1):
    """The loss differentiates a penalty itself, and leaves the rest to the harness."""

    def loss(output, target, module):
        module.norm.weight.square().sum().backward()
        return mse_loss(output, target)

    def parallelize(copy, mesh):
        tensor_parallel(copy, mesh).up.weight.register_hook(lambda gradient: factor * gradient)
        return copy

    return subject(parallelize, loss=loss)


def backward_in_the_loss():
    def loss(output, target):
        (found := mse_loss(output, target)).backward()
        return 1 * found

    return subject(ddp, hooks={"loss": loss})


def detached():
    return subject(tensor_parallel, loss=lambda output: output.square().mean().detach())


def state_by_hand():
    """ZeRO-1: each rank steps every other weight, and sends it to the rest."""

    def optimizer(parameters):
        return torch.optim.Adam(parameters[dist.get_rank() :: dist.get_world_size()])

    def step(module, optimizer):
        optimizer.step()
        for number, weight in enumerate(module.parameters()):
            dist.broadcast(weight.data, number % dist.get_world_size())

    return subject(ddp, optimizer="adam", hooks={"optimizer": optimizer, "step": step})


def renamed_alike():
    return subject(ddp, hooks={"rename": lambda name: name.replace("down", "up")})


class NarrowAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(8, 8) for _ in range(3))

    def forward(self, x):
        narrow = (each(x).bfloat16() for each in (self.q, self.k, self.v))
        return nn.functional.scaled_dot_product_attention(*narrow).to(x.dtype)


def narrow_attention():
    return parity.TorchModule(
        NarrowAttention(),
        lambda copy, mesh: fully_shard(copy, mesh=mesh),
        (torch.randn(4, 6, 8),),
        optimizer="adam",
    )
