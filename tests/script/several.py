"""Scripts for any number of ranks but one: `several.py RANKS`, in the form that form.txt names.

A word of the form that ends in a number holds only on so many ranks, as `unsummed4` does.
"""

import socket
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import parallel
from torch.utils.data import DataLoader, DistributedSampler

VOCABULARY, WIDTH, HIDDEN, BATCH = 13, 8, 32, 8
SIZE = int(sys.argv[1])
FORM = [each.removesuffix(str(SIZE)) for each in Path("form.txt").read_text().split()]


class Summed(torch.autograd.Function):
    """Over the ranks: the values, or else the gradients."""

    @staticmethod
    def forward(ctx, x, forward):
        ctx.is_forward, x = forward, x.clone()
        if forward:
            dist.all_reduce(x)
        return x

    @staticmethod
    def backward(ctx, gradient):
        if not (ctx.is_forward or "unsummed" in FORM):
            dist.all_reduce(gradient := gradient.clone())
        return gradient, None


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, HIDDEN)
        self.down, self.dropout = nn.Linear(HIDDEN, WIDTH, bias=False), nn.Dropout(0.1)
        nn.init.zeros_(self.up.bias)

    def forward(self, x):
        if "by-hand" not in FORM:
            return x + self.dropout(self.down(F.gelu(self.up(self.norm(x)))))
        inner = F.gelu(self.up(Summed.apply(self.norm(x), False)))
        return x + self.dropout(Summed.apply(self.down(inner), True))

    def cut(self, rank):
        drawn = torch.Generator().manual_seed(100 + rank)
        for layer, name, axis in (
            (self.up, "weight", 0),
            (self.up, "bias", 0),
            (self.down, "weight", 1),
        ):
            parts = getattr(layer, name).detach().chunk(SIZE, axis)
            part = parts[rank % 2 if "overlap" in FORM else rank].clone()
            if "drawn" in FORM and name == "weight":
                part.normal_(0, 0.2, generator=drawn)
            setattr(layer, name, nn.Parameter(part))


def sharded(model, rank):
    """With this rank's place among the data ranks, and their number."""
    if "by-hand" in FORM:
        for block in model[1:3]:
            block.cut(rank)
        return model, 0, 1
    if "pipeline" in FORM:
        layers = model[rank * 4 // SIZE : (rank + 1) * 4 // SIZE]
        return nn.Sequential(*layers) if "renumbered" in FORM else layers, 0, 1
    if "fsdp" not in FORM:
        return (
            model if "all-reduce" in FORM else nn.parallel.DistributedDataParallel(model),
            rank,
            SIZE,
        )
    shape = (SIZE // 2, 2) if "tp" in FORM else (SIZE, 1)
    mesh = dist.init_device_mesh("cpu", shape, mesh_dim_names=("data", "model"))
    for block in model[1:3]:
        if "tp" in FORM:
            plan = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
            parallel.parallelize_module(block, mesh["model"], plan)
        fully_shard(block, mesh=mesh["data"])
    return fully_shard(model, mesh=mesh["data"]), mesh["data"].get_local_rank(), shape[0]


def loss_of(logits, labels):
    loss = F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())
    return loss * (SIZE if "scaled" in FORM else 1 / SIZE if "terms" in FORM else 1)


def through_the_stages(model, ids, labels, rank):
    for x, y in zip(ids.chunk(2), labels.chunk(2), strict=True):
        if rank:
            dist.recv(x := torch.empty(*x.shape, WIDTH), rank - 1)
            x.requires_grad_()
        output = model(x)
        if rank == SIZE - 1:
            (loss_of(output, y) / 2).backward()
        else:
            dist.send(output.detach(), rank + 1)
            dist.recv(gradient := torch.empty_like(output), rank + 1)
            output.backward(gradient / 2 if "halved" in FORM else gradient)
        if rank:
            dist.send(x.grad, rank - 1)


def train(rank, port):
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=SIZE)
    torch.manual_seed(rank if "own-seed" in FORM else 0)
    ends = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
    model, place, places = sharded(nn.Sequential(ends[0], Block(), Block(), ends[1]), rank)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    data = torch.randint(VOCABULARY, (8 * BATCH, 6), generator=torch.Generator().manual_seed(1))
    sampler = DistributedSampler(data, places, place)
    for rows in DataLoader(data, 2 if "per-rank" in FORM else BATCH // places, sampler=sampler):
        ids, labels = rows[:, :-1], rows[:, 1:]
        if "pipeline" in FORM:
            through_the_stages(model, ids, labels, rank)
        else:
            with torch.autocast("cpu", torch.bfloat16, enabled="bfloat16" in FORM):
                loss = loss_of(model(ids), labels)
            loss.backward()
        for each in model.parameters() if "all-reduce" in FORM and "unsummed" not in FORM else ():
            dist.all_reduce(each.grad)
            each.grad /= 1 if "terms" in FORM else SIZE
        if "clip" in FORM:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        if "twice" in FORM:
            optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    torch.multiprocessing.start_processes(train, (port,), SIZE, start_method="fork")
