"""Subjects for test_torch_module.py. Only workers import this file."""

import dataclasses

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import parity
from parity.selftest.collectives import fan_out, sum_over_ranks


@dataclasses.dataclass
class Outputs:
    main: torch.Tensor
    extras: dict


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(8)
        self.up, self.output = nn.Linear(8, 16), nn.Linear(16, 8)
        self.dropout = nn.Dropout(0.5)
        self.unused = nn.Parameter(torch.randn(3))
        self.norm.bias.requires_grad_(False)

    def forward(self, x, mask, double):
        hidden = self.dropout(self.up(self.norm(x)).tanh())
        y = self.output(hidden) * mask * (2 if double else 1)
        return Outputs(y, {"mean": y.mean(0), "nothing": None, "pair": (mask.long(), x * x)})


def mixed(plan_key="up", **fields):
    def parallelize(copy, mesh):
        plan = {"up": ColwiseParallel(), "output": RowwiseParallel()}
        return parallelize_module(copy, mesh, plan | {plan_key: ColwiseParallel()})

    rng = np.random.default_rng(0)
    inputs = {"x": rng.normal(size=(12, 8)), "mask": rng.integers(0, 2, (12, 8)) * 1.0}
    return parity.TorchModule(Mixed(), parallelize, inputs | {"double": True}, **fields)


def own_optimizer():
    subject = mixed(loss=lambda output: output.main.sin().mean())
    up = list(subject.module.up.parameters())
    groups = [{"params": up, "lr": 0.5}, {"params": subject.module.output.parameters()}]
    return dataclasses.replace(subject, optimizer=torch.optim.SGD(groups, lr=0.1, momentum=0.5))


class Pair(nn.Module):
    """`down` gives a partial sum once it is sharded; `finish` then completes it."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 12), nn.Linear(12, 8, bias=False)
        self.begin = self.finish = torch.clone

    def forward(self, x):
        return self.finish(self.down(self.up(self.begin(x)).tanh()))


AXES = {"up.weight": 0, "up.bias": 0, "down.weight": 1}


def cut(name, whole):
    return whole.chunk(dist.get_world_size(), AXES[name[2:]])[dist.get_rank()].clone()


def gather(name, shards):
    return np.concatenate(shards, AXES[name[2:]])


def by_hand(second="right", wrap=False, hooks=None):
    finishes = {
        "right": sum_over_ranks,
        "unsummed": torch.clone,
        "twice": lambda x: sum_over_ranks(sum_over_ranks(x)),
    }

    def parallelize(copy, mesh):
        for name, weight in copy.named_parameters():
            weight.data = cut(name, weight)
        for pair, kind in zip(copy, ["right", second, "right"], strict=True):
            pair.begin, pair.finish = fan_out, finishes[kind]
        return Wrap(copy) if wrap else copy

    module = nn.Sequential(Pair(), Pair(), Pair())
    hooks = {"gather": gather} if hooks is None else hooks
    return parity.TorchModule(module, parallelize, (torch.randn(6, 8),), hooks=hooks)


class Wrap(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, x):
        return self.module(x)


def written_for_two_ranks():
    def parallelize(copy, mesh):
        parallelize_module(copy, mesh, ColwiseParallel(output_layouts=Replicate()))
        copy.register_forward_hook(lambda module, inputs, output: output * mesh.size() / 2)
        return copy

    return parity.TorchModule(nn.Linear(4, 8), parallelize, (torch.randn(3, 4),))


def saved_by_rank():
    """Its `save` returns the checkpoint, and asks for no folder."""

    def save(model):
        every = [None] * dist.get_world_size()
        dist.all_gather_object(every, model.state_dict())
        return every

    def load(model, state):
        model.load_state_dict(state[dist.get_rank()])

    subject = by_hand(hooks={"gather": gather, "save": save, "load": load})
    return dataclasses.replace(subject, resume_world_size=2)


def no_gather():
    return by_hand(hooks={})


def wrong_gather():
    return by_hand(hooks={"gather": lambda name, shards: torch.cat(shards, 0)})


def renamed():
    def parallelize(copy, mesh):
        return nn.ModuleDict({"first": copy[0], "1": copy[1], "2": copy[2]})

    return dataclasses.replace(by_hand(), parallelize=parallelize)


def tied():
    module = nn.Sequential(nn.Embedding(10, 8), nn.Linear(8, 10, bias=False))
    module[1].weight = module[0].weight
    plan = {
        "0": RowwiseParallel(input_layouts=Replicate()),
        "1": ColwiseParallel(output_layouts=Replicate()),
    }
    ids = np.arange(20).reshape(4, 5) % 10
    return parity.TorchModule(
        module, lambda copy, mesh: parallelize_module(copy, mesh, plan), [ids]
    )


def output_left_in_shards():
    def parallelize(copy, mesh):
        return parallelize_module(copy, mesh, ColwiseParallel())

    return parity.TorchModule(nn.Linear(4, 8), parallelize, (torch.randn(3, 4),))
