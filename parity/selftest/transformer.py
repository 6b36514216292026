"""The reference: a small GPT on one device, and how it is trained."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

VOCABULARY = 37  # odd, so that its shards need padding
LENGTH = 10
WIDTH = 48
HEAD_WIDTH = 8  # 6 heads: whole ones for 2 or 3 ranks
HIDDEN = 50  # uneven over 3 ranks
DROPOUT = 0.2
CLIP_NORM = 0.25  # well below the gradient's norm, so that clipping is active
OVERFLOWING_SCALE = 1024.0


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.q_norm = nn.RMSNorm(HEAD_WIDTH, eps=1e-5)
        self.out = nn.Linear(WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        """Works on as many heads as `qkv` gives."""
        q, k, v = self.qkv(x).unflatten(-1, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        q = self.q_norm(q.to(x.dtype))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up = nn.Linear(WIDTH, HIDDEN)
        self.norm = nn.RMSNorm(HIDDEN, eps=1e-5)
        self.dropout = nn.Dropout(DROPOUT)
        self.down = nn.Linear(HIDDEN, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.dropout(self.norm(F.gelu(self.up(x)).to(x.dtype))))


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.attention = nn.LayerNorm(WIDTH), Attention()
        self.norm2, self.mlp = nn.LayerNorm(WIDTH), MLP()

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class Transformer(nn.Module):
    def __init__(self, loss_scale: float = 1.0) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.position = nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.Sequential(Block(), Block())
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.embedding.weight
        self.register_buffer("loss_scale", torch.tensor(loss_scale))
        for table in (self.embedding, self.position):
            nn.init.normal_(table.weight, std=0.2)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.embedding(ids) + self.position(torch.arange(LENGTH))
        return self.head(self.norm(self.blocks(x)))


def loss(output: Tensor, target: Tensor, module: Any) -> Tensor:
    return module.loss_scale * F.cross_entropy(output.flatten(0, 1), target.flatten())


def step(module: Any, optimizer: Any) -> None:
    if unscale(module, plants_overflow=True):
        module.loss_scale /= 2
        return
    nn.utils.clip_grad_norm_(module.parameters(), CLIP_NORM)
    optimizer.step()


def unscale(module: Any, plants_overflow: bool) -> bool:
    """Returns whether a gradient overflowed, which one entry is made to do at one scale."""
    gradients = gradients_of(module)
    if plants_overflow and module.loss_scale == OVERFLOWING_SCALE:
        module.blocks[1].mlp.up.weight.grad[-1, -1] = torch.inf
    for gradient in gradients:
        gradient /= module.loss_scale
    return not all(each.isfinite().all() for each in gradients)


def gradients_of(module: nn.Module) -> list[Tensor]:
    return [each.grad for each in module.parameters() if each.grad is not None]


def sgd(parameters: Iterable[Tensor]) -> torch.optim.SGD:
    return torch.optim.SGD(parameters, lr=4.0, momentum=0.9)


class Lamb(torch.optim.Optimizer):
    """Adam, with each weight's step scaled to a fixed share of that weight's norm."""

    def __init__(
        self,
        parameters: Iterable[Tensor],
        norm: Callable[[Tensor, Tensor], Tensor] = lambda value, weight: value.norm(),
    ) -> None:
        super().__init__(parameters, {})
        self._norm = norm

    @torch.no_grad()
    def step(self) -> None:
        for weight in self.param_groups[0]["params"]:
            slots = self.state[weight]
            slots["mean"] = 0.9 * slots.get("mean", 0) + 0.1 * weight.grad
            slots["square"] = 0.99 * slots.get("square", 0) + 0.01 * weight.grad.square()
            update = slots["mean"] / (slots["square"].sqrt() + 1e-5)
            weight -= 0.05 * self._norm(weight, weight) / self._norm(update, weight) * update
