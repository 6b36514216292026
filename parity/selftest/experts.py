"""Experts on different ranks, reached by all-to-all. Right unless `fault` names a branch."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import parity
from parity.selftest.collectives import all_reduce, exchange, own_numbers, whole_name

WIDTH, EXPERTS = 8, 4
_rename = partial(whole_name, EXPERTS)


class Mixture(nn.Module):
    """Each token goes to the expert that `choice` names, weighted by the router."""

    def __init__(self) -> None:
        super().__init__()
        self.router = nn.Linear(WIDTH, EXPERTS, bias=False)
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(EXPERTS))
        self.fault, self.sharded = "", False

    def forward(self, x: Tensor, choice: Tensor) -> Tensor:
        gate = self.router(x).softmax(-1).gather(1, choice[:, None])
        routed = gate * (self._on_all_ranks if self.sharded else self._here)(x, choice)
        if self.fault == "placeholder_leaks":  # a remote expert's slot: zero, but with a gradient
            remote = (choice // len(self.experts) != dist.get_rank())[:, None]
            routed = routed + remote * (gate - gate.detach()) * x.detach()
        return x + routed

    def _here(self, x: Tensor, choice: Tensor) -> Tensor:
        chosen = [(expert, x[choice == number]) for number, expert in enumerate(self.experts)]
        skips = self.fault == "idle_expert_skipped"
        parts = [expert(rows) for expert, rows in chosen if len(rows) or not skips]
        return torch.cat(parts)[choice.argsort(stable=True).argsort()]

    def _on_all_ranks(self, x: Tensor, choice: Tensor) -> Tensor:
        owner, ones = choice // len(self.experts), [1] * dist.get_world_size()
        order, counts = owner.argsort(stable=True), owner.bincount(minlength=len(ones))
        sent, received = counts.tolist(), exchange(counts, ones, ones).tolist()
        tokens, local = (exchange(each[order], sent, received) for each in (x, choice))
        done = self._here(tokens, local % len(self.experts))
        return exchange(done, received, sent)[order.argsort()]


def subject(fault: str) -> parity.TorchModule:
    return parity.TorchModule(
        Mixture(),
        partial(_parallelize, fault),
        inputs=(torch.randn(24, WIDTH), torch.arange(24) % (EXPERTS - 1)),  # the last one is idle
        optimizer=lambda weights: torch.optim.SGD(weights, 0.5, momentum=0.9, weight_decay=0.05),
        shard_inputs={"expert": 0},
        hooks={"finish_gradients": partial(_finish_gradients, fault), "rename": _rename},
    )


def _parallelize(fault: str, copy: Mixture, mesh: object) -> Mixture:
    copy.fault, copy.sharded = fault, True
    copy.experts = nn.ModuleList(copy.experts[number] for number in own_numbers(EXPERTS))
    if fault == "shards_made_equal":
        DistributedDataParallel(copy)  # which sends rank 0's weights to all
    return copy


def _finish_gradients(fault: str, module: Any) -> None:
    module.router.weight.grad = all_reduce(module.router.weight.grad)
    for weight in (module.router if fault == "expert_gradients_n_times" else module).parameters():
        if weight.grad is not None:
            weight.grad /= dist.get_world_size()
