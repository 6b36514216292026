"""A model with state of every kind, under DDP or FSDP. Right unless `fault` names a branch."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel

import parity
from parity.selftest.collectives import sum_both_ways

WIDTH = 16
_FSDP1 = ("fsdp1", "decay_by_shape")
_FSDP2 = ("fsdp2", "buffer_uninitialised", "optimizer_holds_gathered")
_MASTER_WEIGHTS = ("master_weights", "stale_master_weights")


class Norm(nn.Module):
    """Centres by the batch's mean, and keeps a moving one."""

    moving_mean: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("moving_mean", torch.zeros(WIDTH))
        self.across_ranks = self.keeps_own_mean = False

    def forward(self, x: Tensor) -> Tensor:
        mean = own = x.mean(0)
        if self.across_ranks:
            mean = sum_both_ways(own) / dist.get_world_size()
        kept = own if self.keeps_own_mean else mean
        self.moving_mean.lerp_(kept.detach().to(self.moving_mean.dtype), 0.1)
        return x - mean


class Waves(nn.Module):
    """Its frequencies are computed, and in no checkpoint."""

    frequencies: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("frequencies", torch.linspace(0.5, 2, WIDTH), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return x + (x * self.frequencies).sin()


class Noise(nn.Module):
    """A random stream of its own, whose position is a buffer."""

    position: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("position", torch.zeros((), dtype=torch.int64))

    def forward(self, x: Tensor) -> Tensor:
        self.position += 1
        stream = torch.Generator().manual_seed(int(self.position))
        return x * (0.5 + torch.rand(WIDTH, generator=stream, dtype=torch.float32))


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.norm = nn.Linear(WIDTH, WIDTH, bias=False), Norm()
        self.waves, self.noise, self.last = Waves(), Noise(), nn.Linear(WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        return self.last(self.noise(self.waves(self.norm(self.first(x)))))


def subject(fault: str) -> parity.TorchModule:
    trainer = Trainer(fault)
    hooks: dict[str, Any] = {"optimizer": trainer.optimizer, "step": trainer.step}
    if fault not in (*_FSDP1, *_FSDP2, "zero1"):
        hooks |= {"save": trainer.save, "load": trainer.load}
    return parity.TorchModule(
        Model(),
        trainer.parallelize,
        inputs=(torch.randn(8, WIDTH),),
        optimizer=lambda module: _adamw(dict(module.named_parameters())),
        scheduler=lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5),
        hooks=hooks,
    )


@dataclass(frozen=True)
class Trainer:
    fault: str

    def parallelize(self, copy: Model, mesh: DeviceMesh) -> nn.Module:
        copy.norm.across_ranks, copy.norm.keeps_own_mean = True, self.fault == "own_statistics"
        if self.fault in _FSDP1:
            cpu = torch.device("cpu")
            return FullyShardedDataParallel(copy, device_id=cpu, use_orig_params=True)
        if self.fault not in _FSDP2:
            return DistributedDataParallel(copy)
        fully_shard(copy, mesh=mesh)
        if self.fault == "buffer_uninitialised":  # as after to_empty and load_state_dict
            copy.waves.frequencies.zero_()
        if self.fault == "optimizer_holds_gathered":
            copy(torch.zeros(2, WIDTH))  # which leaves the parameters gathered
            copy.noise.position.zero_()
        return copy

    def optimizer(self, module: nn.Module) -> torch.optim.Optimizer:
        weights: dict[str, Tensor] = dict(module.named_parameters())
        if self.fault in _MASTER_WEIGHTS:
            weights = {name: each.detach().clone() for name, each in weights.items()}
        if self.fault == "zero1":
            from torch.distributed.optim import ZeroRedundancyOptimizer

            return ZeroRedundancyOptimizer(_groups(weights), torch.optim.AdamW, lr=0.01)
        optimizer = _adamw(weights, by_shape=self.fault == "decay_by_shape")
        if self.fault == "dummy_step_counted":
            kept = [each.detach().clone() for each in weights.values()]
            for each in weights.values():
                each.grad = torch.zeros_like(each)
            optimizer.step()  # to allocate the slots
            for each, value in zip(weights.values(), kept, strict=True):
                each.detach().copy_(value)
        return optimizer

    def step(self, module: nn.Module, optimizer: Any, scheduler: Any) -> None:
        for weight, master in self._masters(module, optimizer):
            master.grad = weight.grad
        optimizer.step()
        for weight, master in self._masters(module, optimizer):
            weight.detach().copy_(master)
        for _ in range(dist.get_world_size() if self.fault == "schedule_n_times" else 1):
            scheduler.step()

    def save(self, module: nn.Module, optimizer: Any, scheduler: Any) -> list[Any]:
        return [each.state_dict() for each in (module, optimizer, scheduler)]

    def load(self, module: nn.Module, optimizer: Any, state: list[Any], scheduler: Any) -> None:
        if self.fault == "stream_not_saved":
            del state[0]["module.noise.position"]
        if self.fault == "moments_lost":
            state[1]["state"] = {}
        module.load_state_dict(state[0], strict=False)
        optimizer.load_state_dict(state[1])
        if self.fault != "schedule_reset":
            scheduler.load_state_dict(state[2])
        if self.fault != "stale_master_weights":
            for weight, master in self._masters(module, optimizer):
                master.copy_(weight.detach())

    def _masters(self, module: nn.Module, optimizer: Any) -> list[tuple[Tensor, Tensor]]:
        if self.fault not in _MASTER_WEIGHTS:
            return []
        ours = _groups(dict(module.named_parameters()))
        return [
            pair
            for own, theirs in zip(ours, optimizer.param_groups, strict=True)
            for pair in zip(own["params"], theirs["params"], strict=True)
        ]


def _groups(weights: dict[str, Tensor], by_shape: bool = False) -> list[dict[str, Any]]:
    groups: dict[float, list[Tensor]] = {0.0: [], 0.1: []}
    for name, weight in weights.items():
        decays = weight.ndim == 2 if by_shape else name.endswith("weight")
        groups[0.1 if decays else 0.0].append(weight)
    return [{"params": members, "weight_decay": decay} for decay, members in groups.items()]


def _adamw(weights: dict[str, Tensor], by_shape: bool = False) -> torch.optim.Optimizer:
    return torch.optim.AdamW(_groups(weights, by_shape), lr=0.01)
