"""A training loop with a loader of its own. Right unless `fault` names a branch.

Seven samples make an epoch of two steps, the second of which is uneven.
"""

import itertools
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import nn

SAMPLES, BATCH, LENGTH, VOCABULARY, RANKS = 7, 4, 6, 50, 2
RESUMES_AT = 3
"""The loader is built anew here, in the middle of the second epoch, as after a restart."""


def batches(fault: str, rank: int, skip: int = 0) -> Iterator[torch.Tensor]:
    """The numbers of all ranks' samples at each step."""
    per_epoch = -(-SAMPLES // BATCH)
    first_epoch, within = divmod(skip, per_epoch)
    for epoch in itertools.count(0 if fault == "resumes_in_first_epoch" else first_epoch):
        seed = 0 if fault == "epoch_not_set" else epoch
        seed += 100 * rank * (fault in ("own_shuffle", "own_batch_in_context"))
        order = torch.randperm(SAMPLES, generator=torch.Generator().manual_seed(seed))
        if fault == "leftover_repeated":
            order = torch.cat([order, order[: -SAMPLES % RANKS]])
        yield from order.split(BATCH)[within:]
        within = 0


def train(fault: str) -> None:
    """With an empty `fault` it is the reference, in one process."""
    rank, size = (dist.get_rank(), RANKS) if fault else (0, 1)
    ids = torch.randint(VOCABULARY, (SAMPLES, LENGTH + 1))
    model: nn.Module = nn.Sequential(nn.Embedding(VOCABULARY, 16), nn.Linear(16, VOCABULARY))
    if fault:
        model = nn.parallel.DistributedDataParallel(model)
    optimizer, loader = torch.optim.SGD(model.parameters(), 0.5), batches(fault, rank)
    for step in range(8):
        if fault and step == RESUMES_AT:
            loader = batches(fault, rank, skip=step)
        rows = ids[samples := next(loader)]
        x, y = rows[:, :-1], rows[:, 1:]
        if "context" in fault:
            x, y = x.chunk(size, 1)[rank], y.chunk(size, 1)[rank]
        else:
            mine = slice(0 if fault == "same_samples" else rank, None, size)
            x, y = x[mine], y[mine]
        total = nn.functional.cross_entropy(model(x).flatten(0, 1), y.flatten(), reduction="sum")
        (total * size / (len(samples) * LENGTH)).backward()
        optimizer.step()
        optimizer.zero_grad()
