"""An ordinary training script, which imports nothing of parity. Each of these is right:

    python examples/script_training.py
    torchrun --nproc-per-node 2 examples/script_training.py --accumulate 2    # DDP
    torchrun --nproc-per-node 2 examples/script_training.py --fsdp
    torchrun --nproc-per-node 4 examples/script_training.py --fsdp --tp 2

With --mean-of-means, each rank divides its loss by its own number of tokens. The loss curve looks
the same, and the gradients are wrong:

    parity script -- torchrun --nproc-per-node 2 examples/script_training.py --mean-of-means
"""

import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

VOCABULARY, WIDTH, HEAD, LENGTH, BATCH, IGNORED = 101, 32, 8, 12, 8, -100


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.dropout = nn.Dropout(0.1)

    def forward(self, x):
        h = self.norm1(x)
        heads = (f(h).unflatten(-1, (-1, HEAD)).transpose(1, 2) for f in (self.q, self.k, self.v))
        h = F.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.dropout(self.out(h.transpose(1, 2).flatten(2)))
        return x + self.dropout(self.down(F.gelu(self.up(self.norm2(x)))))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.Sequential(Block(), Block())
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY)

    def forward(self, ids):
        x = self.tokens(ids) + self.positions(torch.arange(LENGTH))
        return self.head(self.norm(self.blocks(x)))


def sharded(model, mesh, fsdp):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import parallel

    if mesh["model"].size() > 1:
        plan = {name: parallel.ColwiseParallel() for name in ("q", "k", "v", "up")}
        plan |= {name: parallel.RowwiseParallel() for name in ("out", "down")}
        for block in model.blocks:
            parallel.parallelize_module(block, mesh["model"], plan)
    if not fsdp:
        return nn.parallel.DistributedDataParallel(model)
    for each in (*model.blocks, model):
        fully_shard(each, mesh=mesh["data"])
    return model


def dataset():
    generator = torch.Generator().manual_seed(1)
    ids = torch.randint(VOCABULARY, (256, LENGTH + 1), generator=generator)
    lengths = torch.randint(2, LENGTH + 1, (256, 1), generator=generator)
    return TensorDataset(ids[:, :-1], ids[:, 1:].where(torch.arange(LENGTH) < lengths, IGNORED))


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--fsdp", action="store_true")
    parser.add_argument("--tp", type=int, default=1, help="needs --fsdp")
    parser.add_argument("--accumulate", type=int, default=1)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--mean-of-means", action="store_true")
    args = parser.parse_args()

    torch.manual_seed(0)
    model, rank, size, group = Transformer(), 0, 1, None
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        shape = (dist.get_world_size() // args.tp, args.tp)
        mesh = dist.init_device_mesh("cpu", shape, mesh_dim_names=("data", "model"))
        model, group = sharded(model, mesh, args.fsdp), mesh["data"].get_group()
        rank, size = group.rank(), group.size()
    data = dataset()
    loader = DataLoader(data, BATCH // size, sampler=DistributedSampler(data, size, rank))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)

    for step, (ids, labels) in zip(range(args.steps), loader, strict=False):
        tokens = (labels != IGNORED).sum().float()
        if group and not args.mean_of_means:
            dist.all_reduce(tokens, group=group)
            tokens /= size  # the ranks' gradients are averaged
        for x, y in zip(ids.chunk(args.accumulate), labels.chunk(args.accumulate), strict=True):
            loss = F.cross_entropy(model(x).flatten(0, 1), y.flatten(), reduction="sum") / tokens
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if rank == 0:
            print(f"step {step}: loss {loss.item():.4f}")
    if group:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
