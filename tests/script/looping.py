"""A script with the loops of real trainers. It needs only torch.

The form is read from `form.txt` after torch is imported, and words that end in `!` are only for a
run that has an argument. That run has two ranks, which it starts by itself.
"""

import copy
import itertools
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

FORM = set(Path("form.txt").read_text().split())
RATE = 0.05


def on(word):
    return word in FORM or (len(sys.argv) > 1 and f"{word}!" in FORM)


def reduce(gradients):
    for each in gradients if dist.is_initialized() else ():
        dist.all_reduce(each)
        each /= 1 if on("sum") else dist.get_world_size()


class Adam:
    def __init__(self, weights):
        self.weights, self.steps = list(weights), 0
        self.state = [(torch.zeros_like(each), torch.zeros_like(each)) for each in self.weights]

    @torch.no_grad()
    def step(self):
        self.steps += 1
        beta = 0.8 if on("beta") else 0.9
        for weight, (mean, square) in zip(self.weights, self.state, strict=True):
            weight.mul_(1 - RATE * 0.1)
            reduce([] if on("unreduced") else [weight.grad])
            mean.lerp_(weight.grad, 1 - beta)
            square.lerp_(weight.grad.square(), 0.01)
            size = (square / (1 - 0.99**self.steps)).sqrt() + 1e-8
            weight.addcdiv_(mean, size, value=-RATE / (1 - beta**self.steps))

    def zero_grad(self):
        for each in self.weights:
            each.grad.zero_()


class Nesterov:
    """It changes the gradient in place. Each rank updates some weights, and sends them round."""

    def __init__(self, weights):
        self.momenta = {each: torch.zeros_like(each) for each in weights}

    @torch.no_grad()
    def step(self):
        rank, size = (dist.get_rank(), 2) if dist.is_initialized() else (0, 1)
        reduce(each.grad for each in self.momenta)
        for number, (weight, momentum) in enumerate(self.momenta.items()):
            if number % size == rank:
                momentum.mul_(0.9).add_(weight.grad)
                weight.sub_(weight.grad.add_(momentum, alpha=0.9), alpha=RATE)
            if size > 1 and not (on("unsent") and not number):
                dist.broadcast(weight, number % size)

    def zero_grad(self):
        for each in self.momenta:
            each.grad = None


class Torch:
    def __init__(self, weights):
        self.weights = list(weights)
        self.inner = torch.optim.SGD(self.weights, RATE, 0.9, nesterov=True)
        self.zero_grad = self.inner.zero_grad

    def step(self):
        reduce(each.grad for each in self.weights)
        self.inner.step()


@torch.no_grad()
def update(weights, gradients):
    """Each weight in another spelling."""
    reduce(gradients)
    rate = RATE * (1.01 if on("rate") else 1)
    first, second, *others = weights
    first -= rate * gradients[0]
    second.data.add_(gradients[1], alpha=-rate)
    torch._foreach_add_(others[:-1], gradients[2:-1], alpha=-rate)
    others[-1].data = others[-1].data - rate * gradients[-1]


def optimizers_for(weights):
    if on("mixed"):
        return [Torch(weights[:2]), Adam(weights[2:])]
    return [kind(weights) for kind in (Adam, Nesterov, Torch) if on(kind.__name__.lower())]


def main(rank, size, port):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Dropout(0.1), nn.Linear(16, 4))
    inputs, targets = torch.randn(40, 8, 8), torch.randn(40, 8, 4)
    mock = torch.ones(3, 8), torch.ones(3, 4)
    if on("check-shapes"):
        assert net(mock[0]).shape == (3, 4)
        net = copy.deepcopy(net)
    if size > 1:
        os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        dist.init_process_group("gloo", rank=rank, world_size=size)
    if on("early-dry-run"):
        F.mse_loss(net(mock[0]), mock[1]).backward()
        net.zero_grad()
    weights = list(net.parameters())
    optimizers = optimizers_for(weights)
    run = torch.compile(net) if on("compiled") else net

    def step(x, y):
        parts = 2 if on("accumulate") else 1
        sums = [0] * len(weights)
        for rows, wanted in zip(x.chunk(parts), y.chunk(parts), strict=True):
            loss = F.mse_loss(run(rows), wanted) / (1 if on("divide-later") else parts)
            if on("autograd"):
                own = torch.autograd.grad(loss, net.parameters())
                sums = [a + b for a, b in zip(sums, own, strict=True)] if parts > 1 else list(own)
                continue
            if on("clear-each"):
                net.zero_grad()
            loss.backward()
        if on("autograd"):
            update(weights, [each / parts for each in sums] if on("divide-later") else sums)
        elif not optimizers:
            update(weights, [each.grad for each in weights])
            net.zero_grad(set_to_none=False)
        for each in optimizers:
            each.step()
            each.zero_grad()

    def batches():
        if not on("loader"):
            pairs = zip(inputs, targets, strict=True)
            return ((x.chunk(size)[rank], y.chunk(size)[rank]) for x, y in pairs)
        rows = TensorDataset(inputs.flatten(0, 1), targets.flatten(0, 1))
        return iter(DataLoader(rows, 4, sampler=DistributedSampler(rows, size, rank, False)))

    if on("dry-run"):
        x, y = next(batches()) if on("loader") else mock
        F.mse_loss(run(x), y).backward()
        net.zero_grad()
    if on("keep") or on("warm-up"):
        first = copy.deepcopy(net.state_dict())
    if on("warm-up"):
        for x, y in itertools.islice(batches(), 5):
            step(x + rank, y)
        net.load_state_dict(first)
        optimizers = optimizers if on("stale-state") else optimizers_for(weights)
    for x, y in itertools.islice(batches(), 2 if on("short") else None):
        step(x, y)
    if size > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main(0, 1, "")
    elif on("spawn"):
        mp.spawn(main, (2, sys.argv[1]), nprocs=2)
    else:
        ranks = [
            mp.get_context("fork").Process(None, main, args=(n, 2, sys.argv[1])) for n in (0, 1)
        ]
        for each in ranks:
            each.start()
        for each in ranks:
            each.join()
