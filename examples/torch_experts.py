"""Experts on different ranks, with tokens sent to them by all-to-all, and a wrong twin.

parity run examples/torch_experts.py
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.nn.functional import all_to_all_single

import parity

EXPERTS, WIDTH = 4, 16


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, EXPERTS, bias=False)
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(EXPERTS))

    def forward(self, x):
        gate, choice = self.router(x).softmax(-1).max(-1)
        return x + gate[:, None] * self.by_experts(x, choice)

    def by_experts(self, x, choice):
        order = choice.argsort(stable=True)
        parts = [expert(x[choice == number]) for number, expert in enumerate(self.experts)]
        return torch.cat(parts)[order.argsort()]


class ShardedMixture(Mixture):
    def by_experts(self, x, choice):
        owner = choice // len(self.experts)
        order = owner.argsort(stable=True)
        sent = owner.bincount(minlength=dist.get_world_size())
        dist.all_to_all_single(received := torch.empty_like(sent), sent)

        def exchange(rows, into, out_of):
            empty = rows.new_empty(int(into.sum()), *rows.shape[1:])
            return all_to_all_single(empty, rows, into.tolist(), out_of.tolist())

        tokens, local = (exchange(each[order], received, sent) for each in (x, choice))
        done = super().by_experts(tokens, local % len(self.experts))
        return exchange(done, sent, received)[order.argsort()]


def own_experts(mesh):
    count = EXPERTS // mesh.size()
    return range(count * mesh.get_local_rank(), EXPERTS)[:count]


def parallelize(copy, mesh):
    sharded = ShardedMixture()
    sharded.router = copy.router
    sharded.experts = nn.ModuleList(copy.experts[number] for number in own_experts(mesh))
    return sharded


def rename(name, mesh):
    """Each rank numbers its experts from 0."""
    parts = name.split(".")
    if parts[0] == "experts" and len(parts) > 1:
        parts[1] = str(own_experts(mesh)[int(parts[1])])
    return ".".join(parts)


@parity.case(backend="torch", mesh={"expert": 2}, examples=[{"wrong": True}])
def experts(wrong=False):
    """An expert's gradient is a sum over all ranks' tokens. The twin forgets to divide it."""

    def finish_gradients(module, mesh):
        dist.all_reduce(module.router.weight.grad)
        for weight in (module.router if wrong else module).parameters():
            weight.grad /= mesh.size()

    return parity.TorchModule(
        Mixture(),
        parallelize,
        inputs=(torch.randn(32, WIDTH),),
        shard_inputs={"expert": 0},
        hooks={"finish_gradients": finish_gradients, "rename": rename},
    )
