"""A model whose matrices are large enough for the pool. form.txt names its habits and faults.

One that ends in ! is the sharded run's alone.
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import parallel

IS_SHARDED = "sharded" in sys.argv
FORM = Path("form.txt").read_text().split()
has = {each.rstrip("!") for each in FORM if IS_SHARDED or "!" not in each}.__contains__
WORDS, WIDTH, HIDDEN = 2051 if has("odd") else 2048, 256, 2040 if has("unaligned") else 2048


class Activation(nn.Module):
    def forward(self, x):
        x, change = x.tanh(), torch.zeros(x.shape) if has("entry") or has("swap") else None
        if has("entry"):
            change[0, 3, 37] = x[0, 3, 37].item() / 100
        if has("swap"):
            change[0, 3, 36:38] = (x[0, 3, 36:38].flip(0) - x[0, 3, 36:38]).detach()
        return x if change is None else x + change


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.act = nn.Embedding(WORDS, WIDTH), Activation()
        self.up, self.down = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)
        self.head = nn.Linear(WIDTH, WORDS)

    def forward(self, ids):
        logits = self.head(self.down(self.act(self.up(self.words(ids)))))
        if has("mask"):
            logits = logits.index_fill(-1, torch.tensor([0]), -1e9)
        return logits * 1.01 if has("logits-off") else logits


def sharded(model):
    mesh = dist.init_device_mesh("cpu", (2,))
    if has("columns"):
        plan = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
        return parallel.parallelize_module(model, mesh, plan)
    if has("fsdp"):
        return fully_shard(model, mesh=mesh)
    return nn.parallel.DistributedDataParallel(model)


def train(rank, ranks):
    torch.manual_seed(0)
    model = plain = Model()
    if ranks > 1:
        dist.init_process_group("gloo", f"file://{os.getcwd()}/meet", rank=rank, world_size=ranks)
        model = sharded(plain)
    eps = 1e-7 if has("eps-if-wide") and plain.up.weight.itemsize == 8 else 1e-8
    optimizer = torch.optim.AdamW(plain.parameters(), 1e-3, eps=eps, foreach=False)
    for step, ids in enumerate(torch.randint(1, WORDS, (3, 4, 9))):
        ids = ids if has("columns") else ids.chunk(ranks)[rank]
        nn.functional.cross_entropy(model(ids[:, :-1]).mT, ids[:, 1:]).backward()
        if not has("columns"):
            nn.utils.clip_grad_norm_(plain.parameters(), 0.1)
        if has("after-clipping"):
            plain.up.weight.grad[5, 7] *= 1.5
        if has("slot") and step:
            optimizer.state[plain.up.weight]["exp_avg_sq"][5, 7] *= 1.1
        if has("replica") and step and rank:
            optimizer.state[plain.up.weight]["exp_avg"][5, 7] *= 1.1
        optimizer.step()
        optimizer.zero_grad()


if IS_SHARDED:
    mp.start_processes(train, (2,), 2, start_method="fork")
else:
    train(0, 1)
