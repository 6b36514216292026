"""The operations and optimizers that the judge's rules may be tuned on."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from forms import Forms, heads, merge_heads, operation, split_product, swap_halves, total, wide
from optimizers import optimizer_steps

OPERATIONS = []
OPTIMIZERS = {
    "sgd-momentum": lambda d: (
        "SGD",
        {"lr": d.between(1e-3, 0.1), "momentum": 0.9, "weight_decay": d.between(1e-4, 0.1)},
    ),
    "adam": lambda d: (
        "Adam",
        {"lr": d.between(1e-5, 1e-2), "eps": 1e-8, "weight_decay": d.pick(0, 0.01)},
    ),
    "adagrad": lambda d: ("Adagrad", {"lr": d.between(1e-3, 0.1), "eps": 1e-10}),
    "adamax": lambda d: ("Adamax", {"lr": d.between(1e-4, 1e-2), "eps": 1e-8}),
    "radam": lambda d: ("RAdam", {"lr": d.between(1e-4, 1e-2), "weight_decay": 0.01}),
    "asgd": lambda d: ("ASGD", {"lr": d.between(1e-3, 0.1), "weight_decay": 1e-3}),
}


@operation(OPERATIONS)
def row_parallel_linear(d):
    d.matrix("w", d.width, d.width, d.between(0.3, 3))
    d.normal("b", d.width, scale=d.between(1e-4, 1))

    def split(x, t, order=1, biases=1, first=0):
        return total(split_product(x, t.w, d.shards)[first:][::order]) + biases * t.b

    return Forms(
        lambda x, t: F.linear(x, t.w.T, t.b),
        [split, partial(split, order=-1)],
        {
            "bias twice": ("offset", partial(split, biases=2)),
            "missing shard": ("other", partial(split, first=1)),
        },
    )


@operation(OPERATIONS)
def layer_norm(d):
    d.normal("gain", d.width, scale=0.2, mean=1)
    d.normal("b", d.width, scale=0.1)
    epsilon, mean = d.pick(1e-5, 1e-6), d.pick(0, 0, 3, 30)

    @wide
    def written(x, t, epsilon=epsilon, count=d.width):
        centred = x - x.mean(-1, keepdim=True)
        squares = total(p.square().sum(-1, keepdim=True) for p in centred.chunk(d.shards, -1))
        return centred * torch.rsqrt(squares / count + epsilon) * t.gain + t.b

    def moved(x, t, **options):
        return written(x + mean, t, **options)

    return Forms(
        lambda x, t: F.layer_norm(x + mean, (d.width,), t.gain, t.b, epsilon),
        [moved],
        {
            "wrong epsilon": ("other", partial(moved, epsilon=d.pick(1e-3, 1e-4, 1e-12))),
            "unbiased variance": ("other", partial(moved, count=d.width - 1)),
        },
    )


@operation(OPERATIONS)
def relu_mlp(d):
    hidden = d.pick(24, 48, 96)
    d.matrix("up", d.width, hidden)
    d.matrix("down", hidden, d.width, d.between(0.01, 1))

    def split(x, t, residuals=1, order=1):
        ups, downs = t.up.chunk(d.shards, 1), t.down.chunk(d.shards)[::order]
        return residuals * x + total((x @ u).relu() @ v for u, v in zip(ups, downs, strict=True))

    return Forms(
        lambda x, t: x + (x @ t.up).relu() @ t.down,
        [split],
        {
            "residual twice": ("other", partial(split, residuals=2)),
            "weight shards mismatched": ("other", partial(split, order=-1)),
        },
    )


@operation(OPERATIONS)
def causal_attention(d):
    count, mask = d.pick(1, 2, 4), d.mask()
    d.matrix("qkv", d.width, 3 * d.width)
    scale = d.between(0.5, 4) / math.sqrt(d.width // count)

    def project(x, t):
        return [heads(part, count) for part in (x.tanh() @ t.qkv).chunk(3, -1)]

    def attend(q, k, v, diagonal=1, scale=scale):
        scores = q @ k.mT * scale
        future = torch.ones(d.positions, d.positions, dtype=torch.bool).triu(diagonal)
        return scores.masked_fill(future, mask(scores)).softmax(-1) @ v

    def written(x, t, **options):
        return merge_heads(attend(*project(x, t), **options))

    def fused(x, t):
        y = F.scaled_dot_product_attention(*project(x, t), is_causal=True, scale=scale)
        return merge_heads(y)

    def by_head(x, t):
        parts = zip(*(part.split(1, 1) for part in project(x, t)), strict=True)
        return merge_heads(torch.cat([attend(*part) for part in parts], 1))

    return Forms(
        written,
        [fused, by_head],
        {
            "mask off by one": ("other", partial(written, diagonal=2)),
            "wrong scale": ("other", partial(written, scale=scale * (1 + d.slip))),
        },
    )


@operation(OPERATIONS)
def sharp_softmax(d):
    sharpness = d.between(1, 12)

    @wide
    def split(z, t, local=False, epsilon=0.0):
        top = z.detach().amax(-1, keepdim=True)
        parts = [(part - top).exp() for part in z.chunk(d.shards, -1)]
        sums = [part.sum(-1, keepdim=True) for part in parts]
        if local:
            return torch.cat([p / s for p, s in zip(parts, sums, strict=True)], -1)
        return torch.cat(parts, -1) / (total(sums) + epsilon)

    def candidate(x, t, **options):
        return split(x.tanh() * sharpness, t, **options)

    return Forms(
        lambda x, t: (x.tanh() * sharpness).softmax(-1),
        [candidate],
        {
            "sum not reduced": ("other", partial(candidate, local=True)),
            "epsilon in the sum": ("other", partial(candidate, epsilon=d.slip)),
        },
    )


@operation(OPERATIONS)
def bfloat16_branch(d):
    d.matrix("w", d.width, d.width)
    narrow, weight = d.narrow("bfloat16"), d.between(0.01, 1)

    def branch(x, t, shards=1, weight=weight):
        low = narrow(x)
        y = torch.cat([low @ w for w in narrow(t.w).chunk(shards, 1)], -1)
        return x + weight * y.to(x.dtype)

    return Forms(
        branch,
        [partial(branch, shards=d.shards)],
        {"wrong weight": ("other", partial(branch, weight=weight * (1 + d.slip)))},
    )


@operation(OPERATIONS)
def float32_gate(d):
    d.matrix("w", d.width, d.width)
    narrow = d.narrow("float32")

    def gate(x, t, shards=1, first=0):
        logits = total(split_product(narrow(x), narrow(t.w), shards)[first:])
        return x * logits.sigmoid().to(x.dtype)

    return Forms(
        gate,
        [partial(gate, shards=d.shards)],
        {"missing shard": ("other", partial(gate, shards=4, first=1))},
    )


@operation(OPERATIONS)
def difference_of_near_products(d):
    d.matrix("a", d.width, d.width)
    near = d.between(3e-3, 0.3)
    d.matrix("b", d.width, d.width, near)
    d.tensors["b"] += d.tensors["a"]

    def split(x, t, factor=1.0):
        a, b = (total(split_product(x, w, d.shards)) for w in (t.a, t.b))
        return a - factor * b

    return Forms(
        lambda x, t: x @ t.a - x @ t.b,
        [split, lambda x, t: x @ (t.a - t.b)],
        {"one term scaled": ("other", partial(split, factor=1 + d.slip * near))},
    )


@operation(OPERATIONS)
def uneven_columns(d):
    d.matrix("w", d.width, d.width)
    sizes = d.uneven(d.width, decades=d.pick(2, 4)) * 10
    d.tensors["w"] *= sizes

    def columns(x, t):
        return torch.cat([x @ w for w in t.w.chunk(d.shards, 1)], -1)

    def small_column(x, t):
        y = columns(x, t)
        return torch.where(torch.as_tensor(sizes == sizes.min()), y * (1 + d.slip), y)

    return Forms(
        lambda x, t: x @ t.w,
        [columns, lambda x, t: total(split_product(x, t.w, d.shards))],
        {
            "smallest column": ("few-entries", small_column),
            "gathered backwards": ("order", lambda x, t: swap_halves(columns(x, t))),
        },
    )


@operation(OPERATIONS, per_sample=False)
def vocabulary_split_embedding(d):
    size = d.pick(24, 96, 240)
    d.normal("table", size, d.width, scale=d.between(0.02, 1))
    d.ids("ids", 0, d.pick(4, size, size), d.batch, d.positions)
    rows = size // d.shards

    def split(x, t, first=0, late=0):
        parts = []
        for rank, table in enumerate(t.table.chunk(d.shards)):
            local = t.ids.roll(late, 1) - rank * rows
            mine = (local >= first) & (local < rows)
            parts.append(F.embedding(local.clamp(0, rows - 1), table) * mine[..., None])
        return x + total(parts)

    return Forms(
        lambda x, t: x + F.embedding(t.ids, t.table),
        [split],
        {
            "boundary id lost": ("few-entries", partial(split, first=1)),
            "ids late by one": ("other", partial(split, late=1)),
        },
    )


@operation(OPERATIONS, last=True)
def padded_scores(d):
    d.matrix("w", d.width, d.width)
    d.ids("lengths", 1, d.positions + 1, d.batch, 1, 1)
    mask = d.mask()

    def scores(x, t, shards=1, extra=0, factor=1.0):
        y = total(split_product(x @ t.w, x.mT, shards)) * (factor / math.sqrt(d.width))
        return y.masked_fill(torch.arange(d.positions) >= t.lengths + extra, mask(y))

    return Forms(
        scores,
        [partial(scores, shards=d.shards)],
        {
            "mask off by one": ("other", partial(scores, extra=1)),
            "wrong scale": ("factor", partial(scores, factor=1 + d.slip)),
        },
        holds_mask=True,
    )


@operation(OPERATIONS, last=True)
def confident_cross_entropy(d):
    size, margin = d.pick(12, 48, 192), d.pick(0, 6, 10, 14)
    d.matrix("w", d.width, size)
    d.ids("labels", 0, size, d.batch * d.positions)

    def logits(x, t):
        return x.tanh().flatten(0, 1) @ t.w + margin * F.one_hot(t.labels, size).to(x.dtype)

    @wide
    def losses(z, t):
        z = z - z.detach().amax(-1, keepdim=True)
        sums = total(part.exp().sum(-1) for part in z.chunk(d.shards, -1))
        return sums.log() - z.gather(1, t.labels[:, None])[:, 0]

    def split(x, t, reduce=torch.mean):
        return reduce(losses(logits(x, t), t))

    def fused(x, t, smoothing=0.0):
        return F.cross_entropy(logits(x, t), t.labels, label_smoothing=smoothing)

    return Forms(
        fused,
        [split],
        {
            "count off by one": ("factor", partial(split, reduce=lambda v: v.sum() / (len(v) - 1))),
            "one micro-batch": (
                "one-micro-batch",
                partial(split, reduce=lambda v: v.chunk(2)[0].sum() / len(v)),
            ),
            "label smoothing": ("other", partial(fused, smoothing=d.slip / 10)),
        },
    )


@operation(OPERATIONS, last=True)
def long_weighted_sum(d):
    length = d.pick(512, 2048, 4096)
    d.normal("weights", length, 4, scale=1 / length, mean=d.pick(0, 2) / length)
    d.ids("rows", 0, d.batch * d.positions, length)

    def pooled(x, t, shards=1, order=1, end=length):
        rows = x.flatten(0, 1)[t.rows[:end]]
        return total(split_product(t.weights[:end].T, rows, shards)[::order])

    return Forms(
        pooled,
        [partial(pooled, shards=d.shards), partial(pooled, shards=4, order=-1)],
        {"last term lost": ("other", partial(pooled, end=length - 1))},
    )


@operation(OPERATIONS, last=True)
def tuning_optimizer(d):
    return optimizer_steps(d, OPTIMIZERS)
