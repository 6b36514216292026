"""The model. It asks its recipe for each layer and formula that a change may replace."""

import torch
import torch.nn.functional as F
from torch import nn

VOCABULARY, CLASSES, INPUTS, CHANNELS, PIXELS = 23, 5, 10, 3, 6
WIDTH, HIDDEN, HEADS, LENGTH, EXPERTS, ADAPTER_RANK = 16, 24, 4, 6, 3, 4


class Sinusoids(nn.Module):
    def __init__(self, base=100.0):
        super().__init__()
        self.base = base
        self.register_buffer("table", torch.empty(LENGTH, WIDTH), persistent=False)

    def fill_buffers(self):
        angles = torch.arange(LENGTH)[:, None] * self.base ** (-torch.arange(0, WIDTH, 2) / WIDTH)
        self.table.copy_(torch.cat([angles.sin(), angles.cos()], -1))

    def forward(self, x):
        return x + self.table.to(x.dtype)


class Attention(nn.Module):
    def __init__(self, recipe):
        super().__init__()
        self.recipe = recipe
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.rate = recipe.f.dropout if recipe.f.attention_dropout else 0.0

    def heads(self, x):
        return [
            each.unflatten(-1, (-1, WIDTH // HEADS)).transpose(1, 2)
            for each in self.qkv(x).chunk(3, -1)
        ]

    def forward(self, x):
        h = self.recipe.attend(*self.heads(x), self.rate if self.training else 0.0)
        return self.out(h.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, recipe):
        super().__init__()
        self.recipe = recipe
        self.up, self.down = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)

    def forward(self, x):
        return self.down(self.recipe.activate(self.up(x)))


class Mixture(nn.Module):
    def __init__(self, recipe):
        super().__init__()
        self.recipe = recipe
        self.router = nn.Linear(WIDTH, EXPERTS, bias=False)
        self.experts = nn.ModuleList(recipe.make_feed_forward() for _ in range(EXPERTS))

    def forward(self, x):
        tokens = x.flatten(0, -2)
        shares, chosen = self.recipe.route(self.router(tokens))
        return self.recipe.mix(self.experts, tokens, shares, chosen).view_as(x)


class Block(nn.Module):
    def __init__(self, recipe):
        super().__init__()
        self.recipe, self.attends = recipe, recipe.f.tokens
        if self.attends:
            self.norm1, self.attention = recipe.make_norm(), recipe.make_attention()
        self.norm2 = recipe.make_norm()
        self.mlp = Mixture(recipe) if recipe.f.model == "experts" else recipe.make_feed_forward()
        self.dropout = recipe.make_dropout()

    def forward(self, x):
        if self.attends:
            x = self.recipe.add(x, self.dropout(self.attention(self.norm1(x))))
        return self.recipe.add(x, self.dropout(self.mlp(self.norm2(x))))


class Convolutions(nn.Module):
    def __init__(self, recipe):
        super().__init__()
        self.recipe = recipe
        self.first, self.norm = nn.Conv2d(CHANNELS, 8, 3, padding=1), recipe.make_image_norm(8)
        self.second = nn.Conv2d(8, WIDTH, 2)

    def forward(self, images):
        h = self.recipe.activate(self.norm(self.first(images)))
        return self.second(self.recipe.pool(h)).flatten(2).transpose(1, 2)


class Model(nn.Module):
    def __init__(self, recipe):
        super().__init__()
        self.recipe, f = recipe, recipe.f
        if f.tokens:
            self.stem, self.positions = nn.Embedding(VOCABULARY, WIDTH), recipe.make_positions()
        else:
            self.stem = Convolutions(recipe) if f.model == "conv" else nn.Linear(INPUTS, WIDTH)
        self.blocks = nn.ModuleList(Block(recipe) for _ in range(f.depth))
        self.norm = recipe.make_norm()
        self.head = nn.Linear(WIDTH, VOCABULARY if f.tokens else CLASSES)
        if f.outputs == "value":
            self.value = nn.Linear(WIDTH, 2)

    def forward(self, inputs):
        f, h = self.recipe.f, self.stem(inputs)
        if f.tokens:
            h = self.positions(h)
        for block in self.blocks:
            h = self.recipe.call_block(block, h)
        h = self.norm(h.mean(1) if f.model == "conv" else h)
        logits = self.recipe.finish(self.head(h))
        if f.outputs == "value":
            return {"logits": logits, "value": self.value(h)}
        return (logits, self.recipe.hidden_states(h)) if f.outputs == "hidden" else logits


class Adapted(nn.Module):
    """LoRA: a frozen linear layer, plus a product whose second factor starts at zero."""

    def __init__(self, base, scale):
        super().__init__()
        self.base, self.scale = base, scale
        self.a = nn.Linear(base.in_features, ADAPTER_RANK, bias=False)
        self.b = nn.Linear(ADAPTER_RANK, base.out_features, bias=False)
        nn.init.zeros_(self.b.weight)

    def forward(self, x):
        return self.base(x) + self.scale * self.b(self.a(x))


class Gated(FeedForward):
    def __init__(self, recipe, gating=F.silu):
        super().__init__(recipe)
        self.gate, self.gating = nn.Linear(WIDTH, HIDDEN, bias=False), gating

    def forward(self, x):
        return self.down(self.gating(self.gate(x)) * self.up(x))


def layers_of(model, kind):
    return [each for each in model.modules() if isinstance(each, kind)]


def causal_scores(q, k, scale=None):
    scores = q @ k.transpose(-1, -2) * (scale or q.shape[-1] ** -0.5)
    return scores.masked_fill(torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(1), -torch.inf)
