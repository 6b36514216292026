"""A small language model that is packed, decoded, rolled out, evaluated or resumed.

Each function is one script. It is the reference if `fault` is empty, and otherwise the candidate,
which is right unless `fault` names a branch.
"""

import copy
import sys
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence

VOCABULARY, WIDTH, LENGTHS, NEW, SAVES_AT = 40, 16, (6, 3, 8, 5), 3, 2


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x: Tensor, allowed: Tensor, cache: list[Tensor] | None) -> Tensor:
        q, kv = self.qkv(x).split([WIDTH, 2 * WIDTH], -1)
        if cache is not None:
            cache.append(kv)
            kv = torch.cat(cache, 1)
        k, v = kv.chunk(2, -1)
        return self.out(scaled_dot_product_attention(q, k, v, allowed))


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.token, self.position = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(32, WIDTH)
        self.attention, self.head = Attention(), nn.Linear(WIDTH, VOCABULARY)
        self.cache: list[Tensor] | None = None

    def forward(self, ids: Tensor, mask: Tensor, positions: Tensor) -> Tensor:
        """`mask` numbers the documents of each row, the cached tokens too. 0 is padding."""
        new, all_tokens = ids.shape[1], mask.shape[1]
        causal = torch.ones(new, all_tokens, dtype=torch.bool).tril(all_tokens - new)
        allowed = causal & (mask[:, -new:, None] == mask[:, None])
        x = self.token(ids) + self.position(positions)
        return self.head(x + self.attention(x, allowed, self.cache))


def _documents() -> list[Tensor]:
    return [torch.randint(1, VOCABULARY, (each,)) for each in LENGTHS]


def _left_padded(documents: list[Tensor]) -> Tensor:
    return pad_sequence([each.flip(0) for each in documents], batch_first=True).flip(1)


def _positions(mask: Tensor) -> Tensor:
    return (mask.cumsum(1) - 1).clamp(min=0)


def _step(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def packed(fault: str) -> None:
    model = Model()
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for _ in range(8):
        documents = _documents()
        if not fault or "left" in fault:
            ids = _left_padded(documents) if fault else pad_sequence(documents, batch_first=True)
            mask = (ids != 0).long()
            positions = _positions(torch.ones_like(mask) if fault == "left_unshifted" else mask)
        else:
            ids = torch.cat(documents)[None]
            positions = torch.cat([torch.arange(each) for each in LENGTHS])[None]
            mask = (positions == 0).cumsum(1)
        counts = (mask[:, 1:] == mask[:, :-1]) & (mask[:, 1:] > 0)
        seen = mask.clamp(max=1) if fault == "documents_meet" else mask
        logits = model(ids, mask=seen, positions=positions)
        _step(optimizer, cross_entropy(logits[:, :-1][counts], ids[:, 1:][counts]))


@torch.no_grad()
def _decode(model: Model, prompts: Tensor, fault: str, given: Tensor | None = None) -> Tensor:
    """Greedily, or with the `given` tokens. Returns the prompts with those after them."""
    model.cache, ids, new = [], prompts, prompts
    for at in range(NEW):
        mask = (ids != 0).long()
        positions = _positions(mask)[:, -new.shape[1] :]
        positions = positions - (fault == "position_lags" and at > 0) * 1
        logits = model(new, mask=mask, positions=positions)
        new = logits[:, -1:, 1:].argmax(-1) + 1 if given is None else given[:, at, None]
        ids = torch.cat([ids, new], 1)
    model.cache = None
    return ids


def decoded(fault: str) -> None:
    """It has no optimizer."""
    model, prompts = Model().eval(), _left_padded(_documents())
    given = torch.randint(1, VOCABULARY, (len(prompts), NEW))
    if fault:
        _decode(model, prompts, fault, given)
    else:
        ids = torch.cat([prompts, given[:, :-1]], 1)
        model(ids, mask=(mask := (ids != 0).long()), positions=_positions(mask))


def rollout(fault: str) -> None:
    model = Model()
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for _ in range(8):
        ids = _decode(model, _left_padded(_documents()), "")
        mask = (ids != 0).long()
        positions = _positions(torch.ones_like(mask) if fault == "padding_counted" else mask)
        mask = torch.ones_like(mask) if fault == "padding_seen" else mask
        logits = model(ids, mask=mask, positions=positions)[:, -NEW - 1 : -1]
        _step(optimizer, cross_entropy(logits.flatten(0, 1), ids[:, -NEW:].flatten()))


def _loss(model: nn.Module, ids: Tensor, reduction: str = "mean") -> Tensor:
    mask = torch.ones_like(ids[:, 1:])
    logits = model(ids[:, :-1], mask=mask, positions=_positions(mask))
    return cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten(), reduction=reduction)


def _on_ranks(model: nn.Module, fault: str) -> tuple[nn.Module, slice]:
    """With this rank's rows of a batch."""
    if not fault:
        return model, slice(None)
    rows = slice(dist.get_rank(), None, dist.get_world_size())
    return nn.parallel.DistributedDataParallel(model), rows


def evaluated(fault: str) -> None:
    """A moving average of the weights is validated on 5 rows after each step."""
    plain, valid = Model(), torch.randint(VOCABULARY, (5, 7))
    average, (model, mine) = copy.deepcopy(plain).requires_grad_(False), _on_ranks(plain, fault)
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    rows = (torch.cat([valid, valid[:1]]) if fault == "padding_evaluated" else valid)[mine]
    rows = rows[:2] if fault == "last_row_dropped" else rows
    for _ in range(8):
        _step(optimizer, _loss(model, torch.randint(VOCABULARY, (4, 7))[mine]))
        with torch.no_grad():
            stale = _loss(average, rows, "sum") if fault == "average_stale" else None
            for ours, theirs in zip(average.parameters(), plain.parameters(), strict=True):
                ours.lerp_(theirs, 0.5)
            total = _loss(average, rows, "sum") if stale is None else stale
        sums = torch.stack([total, torch.tensor(len(rows) * 6.0)])
        if fault and fault != "metric_of_one_rank":
            dist.all_reduce(sums)
        sys.stdout.write(f"validation {sums[0] / sums[1]:.5f}\n")


def resumed(fault: str, checkpoint: Path | None = None) -> None:
    """The candidate saves and stops. With a `checkpoint` this is the command that resumes it."""
    plain, data = Model(), torch.randint(VOCABULARY, (8, 4, 7))
    optimizer = torch.optim.Adam(plain.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
    parts: dict[str, Any] = {"weights": plain, "moments": optimizer, "schedule": schedule}
    for name, state in torch.load(checkpoint).items() if checkpoint else ():
        if fault != f"{name}_lost":
            parts[name].load_state_dict(state)
    model, mine = _on_ranks(plain, fault)
    for step, ids in enumerate(
        data[SAVES_AT:] if checkpoint and fault != "place_lost" else data, 1
    ):
        _step(optimizer, _loss(model, ids[mine]))
        schedule.step()
        if fault and not checkpoint and step == SAVES_AT:
            if dist.get_rank() == 0:
                torch.save({name: each.state_dict() for name, each in parts.items()}, "saved.pt")
            return
