"""The ways in which training scripts come by their data, and the faults that they can have.

form.txt names the habits. One that ends in ! is the sharded run's alone.
"""

import os
import random
import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    Subset,
    random_split,
)

WORDS, WIDTH, LENGTH, ROWS, BATCH, IGNORED = 40, 16, 8, 61, 4, -100
IS_SHARDED = "sharded" in sys.argv
FORM = Path("form.txt").read_text().split()
has = {each.rstrip("!") for each in FORM if IS_SHARDED or "!" not in each}.__contains__


class Texts(Dataset):
    def __init__(self, rank, ranks):
        seeded = None if has("unseeded") else torch.Generator().manual_seed(1)
        self.ids = torch.randint(2, WORDS, (ROWS, LENGTH + 1), generator=seeded)
        self.ids = (
            self.ids[rank :: ranks * (1 + has("half-lost"))]
            if has("dealt-beforehand")
            else self.ids
        )
        self.own = np.random.default_rng(rank)

    def __len__(self):
        return len(self.ids)

    def __getitem__(self, at):
        ids = self.ids[at, : LENGTH + 1 - at % 7 * has("ragged")].clone()
        if has("augment"):
            ids[torch.rand(len(ids)) < 0.2] = 1
            ids[random.randrange(len(ids))] = np.random.randint(2, WORDS)
        if has("own-generator"):
            ids[self.own.integers(len(ids))] = 1
        return ids[:-1], ids[:-1] if has("labels-unshifted") else ids[1:]


class Stream(IterableDataset):
    def __init__(self, rank, ranks):
        self.texts, self.mine = (
            Texts(0, 1),
            range(rank * (1 if has("overlap") else ROWS // ranks), ROWS),
        )

    def __iter__(self):
        return (self.texts[at] for at in self.mine)


class Collate:
    def __init__(self, rank):
        self.own = torch.Generator().manual_seed(rank) if has("own-masking") else None

    def __call__(self, samples):
        x, y = (pad_sequence(each, True, 0) for each in zip(*samples, strict=True))
        y = y if has("padding-counts") else y.masked_fill(x == 0, IGNORED)
        if has("masking") or has("own-masking"):
            x = x.masked_fill((torch.rand(x.shape, generator=self.own) < 0.3) & (x > 0), 1)
        return x, y


class Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        dist.all_reduce(x := x.clone())
        return x

    @staticmethod
    def backward(ctx, gradient):
        return gradient


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, WIDTH, False), nn.Linear(WIDTH, WORDS, False)

    def forward(self, x):
        logits = self.down(self.up(x).tanh())
        return Sum.apply(logits) if has("split") else logits


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(WORDS, WIDTH), Head()

    def forward(self, x, noise=0.0, y=None):
        hidden = self.words(x) + noise
        if has("noise-inside"):
            hidden = hidden + torch.randn_like(hidden)
        if has("layer-drop") and torch.rand(()) < 0:
            hidden = hidden * 0
        logits = self.head(hidden)
        if has("scores"):
            return logits, logits.detach()[:, :-1].logsumexp(-1)
        return logits if y is None else functional.cross_entropy(logits.mT, y)


def loaded(rank, ranks, size):
    data = (Stream if has("stream") else Texts)(rank, ranks)
    sampler = None
    if has("random-split"):
        data, _ = random_split(data, [50, ROWS - 50])
    if has("own-subset"):
        data = Subset(data, torch.randperm(ROWS)[rank::ranks])
    if ranks > 1 and not any(map(has, ("stream", "no-sampler", "dealt-beforehand", "own-subset"))):
        seed = rank if has("own-shuffle") else 0
        sampler = DistributedSampler(data, ranks * (2 if has("half-lost") else 1), rank, seed=seed)
    shuffle = sampler is None and not has("stream")
    workers = 2 * has("workers")
    loader = DataLoader(data, size, shuffle, sampler, num_workers=workers, collate_fn=Collate(rank))
    if has("peek") and rank == 0:
        next(iter(loader))

    def epochs():
        for epoch in range(1 if has("one-epoch") else 3):
            if sampler and not has("epoch-unset"):
                sampler.set_epoch(epoch)
            yield from loader

    return epochs(), 100 if has("stream") else 3 * len(loader)


def by_hand(rank, ranks, size):
    ids, own = Texts(0, 1).ids, np.random.default_rng(rank)

    def draw(number):
        if has("torch-draws"):
            return torch.randint(ROWS, (size,))
        if has("numpy-draws"):
            return own.integers(ROWS, size=size)
        if has("python-draws"):
            return [random.randrange(ROWS) for _ in range(size)]
        start = rank * (1 if has("overlap") else ROWS // ranks) + number * size
        return range(start, start + size)

    def batches():
        ahead = ids[draw(0)]
        for number in range(1, 100):
            rows, ahead = ahead, ids[draw(number)]
            yield rows[:, :-1], rows[:, 1:]

    return batches(), 200 // ranks if has("accumulate") else 100


def train(rank, ranks):
    if ranks > 1:
        dist.init_process_group("gloo", f"file://{os.getcwd()}/meet", rank=rank, world_size=ranks)
    torch.manual_seed(rank * has("unseeded"))
    model = plain = Model()
    if has("split"):
        up, down = plain.head.up, plain.head.down
        up.weight = nn.Parameter(up.weight.detach().chunk(ranks)[rank].clone())
        down.weight = nn.Parameter(down.weight.detach().chunk(ranks, 1)[rank].clone())
    elif ranks > 1:
        model = nn.parallel.DistributedDataParallel(plain)
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(7 + rank * (not has("one-seed")))
    size = BATCH if has("per-device") or has("accumulate") else 2 * BATCH // ranks
    size //= 2 if has("divided-twice") else 1
    passes = 4 // ranks if has("accumulate") else 1
    batches, steps = (by_hand if has("by-hand") else loaded)(rank, ranks, size)
    optimizer = torch.optim.SGD(plain.parameters(), 0.5 * (ranks if has("rate-grows") else 1))
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step * passes / steps)
    for number, (x, y) in enumerate(batches, 1):
        noise = 0.0
        if has("noise"):
            noise = torch.randn(*x.shape, WIDTH) * torch.rand(len(x), 1, 1)
        if has("one-for-all"):
            noise = torch.rand(())
        if has("loss-inside"):
            loss = model(x, noise, y)
        else:
            logits = model(x, noise)[0] if has("scores") else model(x, noise)
            total = functional.cross_entropy(logits.mT, y, reduction="sum")
            labels = (y != IGNORED).sum()
            if ranks > 1 and not has("mean-of-means"):
                dist.all_reduce(labels)
                total = total * ranks
            loss = total / (BATCH * ranks if has("fixed-count") else labels)
        (loss / (1 if has("undivided") else passes) * (1.01 if has("loss-off") else 1)).backward()
        if number % passes == 0:
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()


if IS_SHARDED:
    mp.start_processes(train, (2,), 2, start_method="fork")
else:
    train(0, 1)
