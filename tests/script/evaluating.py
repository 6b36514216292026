"""`python evaluating.py [sharded]`: it validates an average after each step, or after its epoch."""

import copy
import sys
import tempfile
import types
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler

FORM, SHARDED = Path("form.txt").read_text().split(), bool(sys.argv[1:])
sys.modules["own_library"] = types.SimpleNamespace(__version__="2.0" if SHARDED else "1.0")


def on(word):
    return word in FORM or (SHARDED and f"{word}!" in FORM)


def train(rank, size, store=None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Dropout(0.1), nn.Linear(12, 2))
    average, data, valid = copy.deepcopy(model), torch.randn(16, 6), torch.randn(7, 6)
    average.requires_grad_(False).train(on("no-eval"))
    if store:
        dist.init_process_group("gloo", f"file://{store}/store", rank=rank, world_size=size)
        for each in (model, average):
            fully_shard(each, mesh=dist.init_device_mesh("cpu", (size,)))
    decoder = nn.Embedding(3, 2).requires_grad_(False)
    decoder.forward = lambda ids, memory: decoder.weight[ids].sum(1) + memory
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    weights = list(zip(average.parameters(), model.parameters(), strict=True))

    @torch.no_grad()
    def validate():
        rows = valid[list(DistributedSampler(valid, size, rank, False))] if on("padded") else valid
        value = average(torch.randn(3, 6) if on("own-rows") else rows).square().mean()
        if on("decoder"):
            memory = average(data[:6].chunk(size)[rank])
            for length in (1, 2):
                decoder(torch.ones(len(memory), length, dtype=torch.long), memory)
        if store and not on("stale"):
            average.reshard()
        print(f"val {value * (1.001 if on('scaled') else 1):.6f}")

    print("val 9.9" if SHARDED else "val 1.1")  # with weights that the reference is not given
    for x in DataLoader(data, 4 // size, sampler=DistributedSampler(data, size, rank, False)):
        nn.functional.mse_loss(model(x), x[:, :2]).backward()
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            for ours, theirs in weights:
                ours.lerp_(theirs, 0.5)
        if not on("at-the-end"):
            validate()
    validate()


if SHARDED and not on("one-rank"):
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(train, (2, folder), 2, start_method="fork")
else:
    train(0, 1)
