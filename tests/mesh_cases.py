"""Modules on meshes with named axes, right and wrong."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.nn.functional import all_reduce
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import parity


def mlp(hidden=32):
    return nn.Sequential(nn.Linear(16, hidden), nn.GELU(), nn.Linear(hidden, 16), nn.LayerNorm(16))


def tensor_parallel(copy, mesh):
    return parallelize_module(copy, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


def ddp(copy, mesh):
    return DistributedDataParallel(copy)


def reduced(axes, mean=True):
    """A `finish_gradients` hook."""

    def finish(module, mesh):
        for each in module.parameters():
            gradient = getattr(each.grad, "to_local", lambda each=each: each.grad)()
            for axis in axes:
                dist.all_reduce(gradient, group=mesh[axis].get_group())
                gradient /= mesh[axis].size() if mean else 1

    return finish


def fsdp_over_tp(samples=8, hidden=32, **fields):
    def parallelize(copy, mesh):
        return fully_shard(tensor_parallel(copy, mesh["model"]), mesh=mesh["data"])

    return parity.TorchModule(mlp(hidden), parallelize, (torch.randn(samples, 16),), **fields)


def own_grid(hybrid):
    """On a plain world size, with a mesh of its own making."""

    def parallelize(copy, mesh):
        shape = (2, mesh.size() // 2) if hybrid else (mesh.size() // 2, 2)
        grid = dist.init_device_mesh("cpu", shape, mesh_dim_names=("a", "b"))
        if hybrid:
            return fully_shard(copy, mesh=grid)
        return fully_shard(tensor_parallel(copy, grid["b"]), mesh=grid["a"])

    return parity.TorchModule(mlp(), parallelize, (torch.randn(8, 16),))


def synced_by_hand(axis="data", drift=False, loss=None, mean=True):
    def step(module, optimizer):
        optimizer.step()
        if drift and dist.get_rank() == dist.get_world_size() - 1:
            module[0].weight.detach().to_local().mul_(1.001)

    return parity.TorchModule(
        mlp(),
        lambda copy, mesh: tensor_parallel(copy, mesh["model"]),
        (torch.randn(8, 16),),
        loss=loss,
        hooks={"finish_gradients": reduced([axis], mean), "step": step},
    )


def summed_loss():
    return synced_by_hand(loss=lambda output, target: (output - target).square().sum(), mean=False)


def mean_of_uneven_blocks():
    return parity.TorchModule(mlp(), ddp, (torch.randn(7, 16),), loss=F.mse_loss)


class Fused(nn.Module):
    """A gated pair of layers, whose first kernel is two kernels end to end."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 24, bias=False), nn.Linear(12, 16, bias=False)
        self.mix = nn.Tanh()
        self.group = None

    def forward(self, x):
        gate, value = self.up(x).chunk(2, -1)
        y = self.down(gate.sigmoid() * value)
        if self.group:
            y = y + (all_reduce(y.detach(), group=self.group) - y.detach())
        return self.mix(y)


def cut_by_hand(axis="model", wrong_rank=None):
    def parallelize(copy, mesh):
        rank, size = mesh["model"].get_local_rank(), mesh["model"].size()
        block = copy[1]
        block.group = mesh[axis].get_group()
        block.up.weight.data = torch.cat([k.chunk(size)[rank] for k in block.up.weight.chunk(2)])
        block.down.weight.data = block.down.weight.chunk(size, 1)[rank].clone()
        if rank == wrong_rank:
            block.up.weight.register_hook(lambda gradient: gradient.roll(1, 1))
        return copy

    def gather(name, shards):
        if "down" in name:
            return torch.cat(shards, 1)
        return torch.cat([each.chunk(2)[half] for half in (0, 1) for each in shards])

    x = torch.randint(-2, 3, (8, 16)).float()
    hooks = {"gather": gather, "finish_gradients": reduced(["data"])}
    return parity.TorchModule(nn.Sequential(nn.Identity(), Fused()), parallelize, (x,), hooks=hooks)


class Reshaping(nn.Module):
    """Its layers see the batch in the second dimension, flattened in two ways, and not at all."""

    def __init__(self):
        super().__init__()
        self.constant, self.time_major = nn.Linear(4, 16), nn.Linear(16, 16)
        self.flat_by_time, self.flat_by_sample = nn.Linear(16, 16), nn.Linear(16, 16)
        self.pooled = nn.Identity()

    def forward(self, x):
        samples, length, _ = x.shape
        self.pooled(x.mean((0, 1)))
        x = self.time_major(x.transpose(0, 1) + self.constant(torch.ones(4))).tanh()
        x = self.flat_by_time(x.flatten(0, 1)).view(length, samples, -1).transpose(0, 1)
        return self.flat_by_sample(x.tanh().flatten(0, 1))


def reshaping(wrong_layer=None, **fields):
    def parallelize(copy, mesh):
        if wrong_layer and dist.get_rank() == 1:
            copy.get_submodule(wrong_layer).register_forward_hook(lambda _, __, y: y * 1.001)
        return ddp(copy, mesh)

    return parity.TorchModule(Reshaping(), parallelize, (torch.randn(4, 5, 16),), **fields)


def never_syncs():
    return parity.TorchModule(mlp(), lambda copy, mesh: copy, (torch.randn(8, 16),))


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(16, 16)
        self.register_buffer("seeded_total", torch.zeros(()))
        self.amount = 1

    def forward(self, x):
        self.seeded_total += self.amount
        return super().forward(x)


def counting(fault=None):
    def parallelize(copy, mesh):
        copy[4].amount += fault == "last rank" and dist.get_rank() == mesh.size() - 1
        return tensor_parallel(copy, mesh)

    def save(module, optimizer, folder):
        torch.save(
            {k: getattr(v, "full_tensor", v.clone)() for k, v in module.state_dict().items()},
            folder / str(dist.get_rank()),
        )

    def load(module, optimizer, folder):
        saved = torch.load(folder / "0")
        for name, each in module.state_dict().items():
            if hasattr(each, "placements"):
                saved[name] = distribute_tensor(saved[name], each.device_mesh, each.placements)
            if fault != "not loaded" or "seeded" not in name:
                each.copy_(saved[name])

    module = mlp().append(Counting())
    return parity.TorchModule(
        module, parallelize, (torch.randn(8, 16),), hooks={"save": save, "load": load}
    )


def gathers_its_weight():
    def parallelize(copy, mesh):
        layer = copy[0]
        layer.weight = nn.Parameter(distribute_tensor(layer.weight, mesh, [Shard(0)]))
        layer.forward = lambda x: F.linear(
            x, layer.weight.redistribute(mesh, [Replicate()]).to_local(), layer.bias
        )
        return copy

    return parity.TorchModule(mlp(), parallelize, (torch.randn(8, 16),), split=("0.weight",))


def plain_surroundings():
    def parallelize(copy, mesh):
        assert not {"keras", "tensor_parallel_keras"} & set(sys.modules)
        assert (mesh.mesh_dim_names, mesh.shape) == (("model", "data"), (1, 2))
        assert os.environ["RANK"] == os.environ["LOCAL_RANK"] == str(dist.get_rank())
        assert os.environ["WORLD_SIZE"] == os.environ["LOCAL_WORLD_SIZE"] == "2"
        assert os.environ["MASTER_ADDR"] and int(os.environ["MASTER_PORT"])
        return ddp(copy, mesh)

    def loss(output):
        assert not {"keras", "tensor_parallel_keras"} & set(sys.modules)
        return output.square().mean()

    return parity.TorchModule(mlp()[:3], parallelize, (torch.randn(8, 16),), loss=loss)


def decayed(rate, decay):
    def adamw(decay):
        return lambda parameters: torch.optim.AdamW(parameters, rate, weight_decay=decay)

    hooks = {"optimizer": adamw(decay)}
    return parity.TorchModule(
        mlp(), tensor_parallel, (torch.randn(8, 16),), optimizer=adamw(0.01), hooks=hooks
    )


def muon(factor=1.0):
    module = nn.Sequential(nn.Linear(16, 32, bias=False), nn.GELU(), nn.Linear(32, 16, bias=False))
    return parity.TorchModule(
        module,
        lambda copy, mesh: fully_shard(copy, mesh=mesh),
        (torch.randn(8, 16),),
        optimizer=lambda parameters: torch.optim.Muon(parameters, lr=0.02),
        hooks={"optimizer": lambda parameters: torch.optim.Muon(parameters, lr=0.02 * factor)},
    )


class PartlyIdle(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.spare = nn.Embedding(16, 8), nn.Linear(8, 8)
        self.experts = nn.Parameter(torch.randn(4, 8, 8))

    def forward(self, ids):
        return (self.tokens(ids)[:, None] @ self.experts[ids % 2]).squeeze(1)


def partly_idle(loss=None):
    def step(module, optimizer):
        for each in module.parameters():
            if each.grad is not None:
                each.grad.clamp_(-100, 100)
        optimizer.step()

    def parallelize(copy, mesh):
        return fully_shard(copy, mesh=mesh)

    return parity.TorchModule(PartlyIdle(), parallelize, (torch.arange(6),), loss, step=step)


def stale_weights():
    def parallelize(copy, mesh):
        layer = copy[3]
        frozen = {}

        def keep(module, arguments, output):
            return output + (frozen.setdefault("first", output.detach()) - output.detach())

        layer.register_forward_hook(keep)
        return tensor_parallel(copy, mesh)

    return parity.TorchModule(mlp(), parallelize, (torch.randn(8, 16),))
