"""A tagger under DDP, in a loop with micro-batches. Right unless `fault` names a branch."""

import contextlib
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

import parity
from parity.selftest.collectives import all_reduce
from parity.selftest.transformer import gradients_of

WORDS, TAGS, WIDTH, PADDING = 12, 5, 16, -100
SAMPLES, LENGTH, MICRO_BATCHES = 12, 6, 3


class Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.hidden = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.rare, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, TAGS)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.hidden(self.embedding(ids)).tanh()
        if (marked := ids[:, :1, None] == 0).any():
            x = x + marked * self.rare(x)
        return self.head(x)


def subject(fault: str) -> parity.TorchModule:
    ids, tags = (torch.randint(1, top, (SAMPLES, LENGTH)) for top in (WORDS, TAGS))
    ids[:: SAMPLES // 2, 0] = 0  # only each rank's first micro-batch takes the rare branch
    tags[torch.arange(LENGTH) > torch.arange(SAMPLES)[:, None] // 2] = PADDING
    return parity.TorchModule(
        Tagger(),
        lambda copy, mesh: DistributedDataParallel(copy, find_unused_parameters=True),
        inputs=(ids,),
        target=tags,
        loss=_loss,
        accumulate=MICRO_BATCHES,
        hooks={"train_step": partial(_train_step, fault)},
    )


def _loss(output: Tensor, target: Tensor, reduction: str = "mean") -> Tensor:
    return cross_entropy(output.flatten(0, 1), target.flatten(), reduction=reduction)


def _train_step(fault: str, module: Any, optimizer: Any, inputs: Any, target: Tensor) -> Tensor:
    tokens = all_reduce((target != PADDING).sum()) / dist.get_world_size()
    by_hand = fault in ("synced_by_hand", "early_weight_unsynced", "bucket_reused")
    synced = None if by_hand else 0 if fault == "sync_on_first" else MICRO_BATCHES - 1
    run, total = module.module if fault == "wrapper_bypassed" else module, torch.zeros(())
    parts = zip(inputs[0].chunk(MICRO_BATCHES), target.chunk(MICRO_BATCHES), strict=True)
    for number, (ids, tags) in enumerate(parts):
        for gradient in gradients_of(module):
            if fault == "last_micro_batch_only":
                gradient.zero_()
            elif fault == "running_sum_rescaled":
                gradient /= MICRO_BATCHES
        with contextlib.nullcontext() if number == synced else module.no_sync():
            if fault == "mean_of_means":
                loss = _loss(run(ids), tags) / MICRO_BATCHES
            else:
                loss = _loss(run(ids), tags, "sum") / tokens
            loss.backward()
        total = total + loss.detach()
    if by_hand:
        _sync(module.module, fault)
    optimizer.step()
    optimizer.zero_grad()
    return total


def _sync(module: Tagger, fault: str) -> None:
    """Each gradient goes through a bucket, from which it is copied back."""
    layers = [module.embedding, module.hidden, module.rare, module.head]
    if fault == "early_weight_unsynced":
        layers.remove(module.rare)  # the last micro-batch did not use it
    gradients = [gradient for layer in layers for gradient in gradients_of(layer)]
    buckets = [each.clone() for each in gradients]
    if fault == "bucket_reused":  # the hidden layer's, for the rare one's of the same size
        buckets[1] = buckets[3]
    for gradient, bucket in zip(gradients, buckets, strict=True):
        bucket.copy_(all_reduce(gradient) / dist.get_world_size())
    for gradient, bucket in zip(gradients, buckets, strict=True):
        gradient.copy_(bucket)
