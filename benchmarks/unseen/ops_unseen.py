"""The operations and optimizers that are held out. Whoever changes the judge must not read on."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from forms import Forms, heads, merge_heads, operation, split_product, total, wide, widen
from optimizers import optimizer_steps

OPERATIONS = []
OPTIMIZERS = {
    "adamw": lambda d: (
        "AdamW",
        {"lr": d.between(1e-6, 3e-4), "eps": 1e-8, "weight_decay": d.pick(0.01, 0.1)},
    ),
    "rmsprop": lambda d: (
        "RMSprop",
        {"lr": d.between(1e-4, 1e-2), "eps": 1e-8, "momentum": d.pick(0, 0.9)},
    ),
    "sgd-nesterov": lambda d: (
        "SGD",
        {"lr": d.between(1e-3, 0.1), "momentum": 0.9, "nesterov": True, "weight_decay": 5e-4},
    ),
    "nadam": lambda d: ("NAdam", {"lr": d.between(1e-4, 1e-2), "eps": 1e-8}),
    "adadelta": lambda d: ("Adadelta", {"lr": 1.0, "eps": 1e-6, "weight_decay": 1e-3}),
    "amsgrad": lambda d: ("Adam", {"lr": d.between(1e-4, 1e-2), "eps": 1e-6, "amsgrad": True}),
}


@operation(OPERATIONS)
def channel_split_convolution(d):
    d.normal("w", d.width, d.width, 3, scale=d.between(0.2, 2) / math.sqrt(d.width))
    d.normal("b", d.width, scale=d.between(1e-4, 1))

    def split(x, t, padding=(2, 0), biases=1):
        pairs = zip(F.pad(x.mT, padding).chunk(d.shards, 1), t.w.chunk(d.shards, 1), strict=True)
        return total(F.conv1d(part, w) for part, w in pairs).mT + biases * t.b

    def taps(x, t):
        padded = F.pad(x, (0, 0, 2, 0))
        return total(padded[:, i : i + d.positions] @ t.w[..., i].T for i in range(3)) + t.b

    return Forms(
        lambda x, t: F.conv1d(F.pad(x.mT, (2, 0)), t.w, t.b).mT.contiguous(),
        [split, taps],
        {
            "bias on every shard": ("offset", partial(split, biases=d.shards)),
            "centred padding": ("shift", partial(split, padding=(1, 1))),
        },
    )


@operation(OPERATIONS)
def rms_norm(d):
    d.normal("gain", d.width, scale=0.2, mean=1)
    epsilon = d.pick(1e-5, 1e-6)

    @wide
    def written(x, t, epsilon=epsilon, outside=0.0, used=None):
        means = [part.square().mean(-1, keepdim=True) for part in x.chunk(d.shards, -1)][:used]
        return x / ((total(means) / len(means) + epsilon).sqrt() + outside) * t.gain

    return Forms(
        lambda x, t: F.rms_norm(x, (d.width,), t.gain, epsilon),
        [written],
        {
            "wrong epsilon": ("other", partial(written, epsilon=epsilon * d.pick(10, 100))),
            "epsilon outside the root": ("other", partial(written, epsilon=1e-20, outside=epsilon)),
            "one shard's statistics": ("other", partial(written, used=1)),
        },
    )


@operation(OPERATIONS)
def gated_mlp(d):
    hidden = d.pick(24, 48, 96)
    d.matrix("gate", d.width, hidden)
    d.matrix("up", d.width, hidden)
    d.matrix("down", hidden, d.width)

    def split(x, t, act=F.gelu, reduce=total):
        gate, up = (x @ torch.cat([t.gate, t.up], 1)).chunk(2, -1)
        return reduce(split_product(act(gate) * up, t.down, d.shards))

    return Forms(
        lambda x, t: (F.gelu(x @ t.gate) * (x @ t.up)) @ t.down,
        [split],
        {
            "tanh gelu": ("other", partial(split, act=partial(F.gelu, approximate="tanh"))),
            "mean for sum": ("factor", partial(split, reduce=lambda p: total(p) / len(p))),
            "shard twice": ("other", partial(split, reduce=lambda p: total(p) + p[0])),
        },
    )


@operation(OPERATIONS, per_sample=False)
def padded_online_attention(d):
    count, mask = d.pick(1, 2), d.mask()
    d.matrix("qkv", d.width, 3 * d.width, d.between(0.5, 3))
    d.ids("lengths", 2, d.positions + 1, d.batch, 1, 1, 1)

    def prepare(x, t, extra=0):
        q, k, v = (heads(part, count) for part in (x.tanh() @ t.qkv).chunk(3, -1))
        padding = torch.arange(d.positions) >= t.lengths + extra
        return q, k, v, q.new_zeros(padding.shape).masked_fill(padding, mask(q))

    def online(x, t, extra=0, rescale=True):
        q, k, v, bias = map(widen, prepare(x, t, extra))
        top, weight, y = None, 0, 0
        for block in torch.arange(d.positions).chunk(d.shards):
            scores = q @ k[:, :, block].mT / math.sqrt(q.shape[-1]) + bias[..., block]
            here = scores.detach().amax(-1, keepdim=True)
            new = here if top is None else torch.maximum(top, here)
            keep = (top - new).exp() if rescale and top is not None else 1
            p, top = (scores - new).exp(), new
            weight, y = weight * keep + p.sum(-1, keepdim=True), y * keep + p @ v[:, :, block]
        return merge_heads(y / weight).to(x.dtype)

    return Forms(
        lambda x, t: merge_heads(F.scaled_dot_product_attention(*prepare(x, t))),
        [online],
        {
            "mask off by one": ("other", partial(online, extra=-1)),
            "not rescaled": ("other", partial(online, rescale=False)),
        },
    )


@operation(OPERATIONS)
def sharp_mixture(d):
    experts, sharpness = d.pick(3, 4, 6), d.between(1, 8)
    d.matrix("router", d.width, experts)
    d.normal("experts", experts, d.width, d.width, scale=d.width**-0.5)

    def gates(x, t, sharpness=sharpness):
        return (x.tanh() @ t.router * sharpness).softmax(-1)

    def looped(x, t, end=None, **options):
        p = gates(x, t, **options)
        return total([p[..., i, None] * (x @ w) for i, w in enumerate(t.experts)][:end])

    return Forms(
        lambda x, t: (gates(x, t)[..., None] * torch.einsum("btd,edf->btef", x, t.experts)).sum(2),
        [looped],
        {
            "expert lost": ("other", partial(looped, end=-1)),
            "wrong temperature": ("other", partial(looped, sharpness=sharpness * (1 + d.slip))),
        },
    )


@operation(OPERATIONS)
def bfloat16_adapter(d):
    d.matrix("w", d.width, d.width)
    d.matrix("a", d.width, 4)
    d.matrix("b", 4, d.width, d.between(0.01, 1))
    narrow = d.narrow("bfloat16")

    def adapted(x, t, shards=1, alpha=1.0):
        low = (narrow(x) @ narrow(t.a) @ narrow(t.b)).to(x.dtype)
        return total(split_product(x, t.w, shards)) + alpha * low

    return Forms(
        adapted,
        [partial(adapted, shards=d.shards)],
        {"wrong alpha": ("other", partial(adapted, alpha=1 + d.slip))},
    )


@operation(OPERATIONS)
def float32_rotary(d):
    narrow, base = d.narrow("float32"), d.pick(100.0, 1e4)

    def rotate(x, t, start=0, base=base, stacked=False):
        steps = narrow(torch.arange(0, d.width, 2, dtype=torch.float64))
        angles = (start + torch.arange(d.positions))[:, None] * base ** (-steps / d.width)
        z, cos, sin = narrow(x), angles.cos(), angles.sin()
        a, b = z.chunk(2, -1)
        if stacked:
            turned = torch.cat([-b, a], -1) * sin.repeat(1, 2)
            return torch.addcmul(turned, z, cos.repeat(1, 2)).to(x.dtype)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)

    return Forms(
        rotate,
        [partial(rotate, stacked=True)],
        {
            "positions off by one": ("other", partial(rotate, start=1)),
            "wrong base": ("other", partial(rotate, base=base * (1 + d.slip))),
        },
    )


@operation(OPERATIONS, per_sample=False)
def batch_norm_cancels_bias(d):
    d.normal("b", d.width, scale=d.between(0.1, 30))
    d.normal("gain", d.width, scale=0.2, mean=1)
    rows = d.batch * d.positions

    @wide
    def synchronised(z, t, count=rows, epsilon=1e-5):
        z = z - total(part.sum((0, 1)) for part in z.chunk(2)) / rows
        variance = total(part.square().sum((0, 1)) for part in z.chunk(2)) / count
        return z * torch.rsqrt(variance + epsilon) * t.gain

    def fused(x, t):
        return F.batch_norm((x + t.b).flatten(0, 1), None, None, t.gain, training=True).view_as(x)

    def split(x, t, **options):
        return synchronised(x + t.b, t, **options)

    return Forms(
        fused,
        [split],
        {
            "unbiased variance": ("factor", partial(split, count=rows - 1)),
            "wrong epsilon": ("other", partial(split, epsilon=1e-3)),
            "not synchronised": (
                "other",
                lambda x, t: torch.cat([fused(p, t) for p in x.chunk(2)]),
            ),
        },
    )


@operation(OPERATIONS)
def uneven_positions(d):
    sizes = d.uneven(d.positions, 1, decades=d.pick(2, 5)) * 10
    d.matrix("mix", d.positions, d.positions)
    d.tensors["mix"] *= sizes

    def split(x, t):
        return total(split_product(t.mix, x, d.shards))

    def small_row(x, t):
        y = split(x, t)
        return torch.where(torch.as_tensor(sizes == sizes.min()), y * (1 + d.slip), y)

    return Forms(
        lambda x, t: t.mix @ x,
        [split, lambda x, t: (x.mT @ t.mix.T).mT],
        {"smallest position": ("few-entries", small_row)},
    )


@operation(OPERATIONS, per_sample=False)
def segment_sums(d):
    rows, segments = d.batch * d.positions, d.pick(3, 16, 200)
    d.ids("ids", 0, segments, rows)
    d.normal("memory", segments, d.width, scale=d.between(0.01, 1))

    def scatter(x, t, end=rows):
        return t.memory.index_add(0, t.ids[:end], x.flatten(0, 1)[:end])[t.ids].view(x.shape)

    def dense(x, t, memories=1):
        hot = F.one_hot(t.ids, segments).to(x.dtype)
        return (hot @ torch.addmm(t.memory, hot.T, x.flatten(0, 1), beta=memories)).view(x.shape)

    return Forms(
        scatter,
        [dense],
        {
            "last id lost": ("other", partial(scatter, end=rows - 1)),
            "memory twice": ("other", partial(dense, memories=2)),
        },
    )


@operation(OPERATIONS, last=True)
def banned_logits(d):
    size, mask = d.pick(24, 60, 120), d.mask()
    d.matrix("w", d.width, size)
    d.ids("allowed", 0, d.pick(2, 8), d.pick(1, d.positions), size)

    def logits(x, t, shards=1, late=0, factor=1.0):
        y = total(split_product(x.tanh(), t.w, shards)) * factor
        return y + y.new_zeros(y.shape).masked_fill(t.allowed.roll(late, -1) == 0, mask(y))

    return Forms(
        logits,
        [partial(logits, shards=d.shards)],
        {
            "mask off by one": ("other", partial(logits, late=1)),
            "wrong temperature": ("factor", partial(logits, factor=1 + d.slip)),
        },
        holds_mask=True,
    )


@operation(OPERATIONS, last=True)
def confident_token_losses(d):
    size, margin = d.pick(12, 48, 192), d.pick(0, 6, 10, 14)
    d.matrix("w", d.width, size)
    d.ids("labels", -2, size, d.batch, d.positions)

    def logits(x, t):
        return x.tanh() @ t.w + margin * (t.labels[..., None] == torch.arange(size)).to(x.dtype)

    def fused(x, t):
        labels = t.labels.clamp(-1)
        return F.cross_entropy(logits(x, t).mT, labels, ignore_index=-1, reduction="none")

    @wide
    def blockwise(z, t, lowest=0, penalty=0.0):
        z = z - z.detach().amax(-1, keepdim=True)
        norm = torch.stack([part.logsumexp(-1) for part in z.chunk(d.shards, -1)]).logsumexp(0)
        chosen = z.gather(-1, t.labels.clamp(0)[..., None])[..., 0]
        return (norm * (1 + penalty) - chosen) * (t.labels >= lowest)

    def split(x, t, **options):
        return blockwise(logits(x, t), t, **options)

    return Forms(
        fused,
        [split],
        {
            "padding counted": ("few-entries", partial(split, lowest=-2)),
            "normaliser scaled": ("other", partial(split, penalty=d.slip)),
        },
    )


@operation(OPERATIONS, last=True)
def long_feature_moments(d):
    features = d.pick(128, 512, 1024)
    d.matrix("w", d.width, features)
    count = features * d.batch

    def split(x, t, parts=slice(None), count=count):
        sums = [widen((part @ t.w).square()).sum((0, 2)) for part in x.chunk(2)]
        return (total(sums[parts]) / count).to(x.dtype)

    return Forms(
        lambda x, t: (x @ t.w).square().mean((0, 2)),
        [split, partial(split, parts=slice(None, None, -1))],
        {
            "one micro-batch": ("one-micro-batch", partial(split, parts=slice(1))),
            "count off by one": ("factor", partial(split, count=count - 1)),
        },
    )


@operation(OPERATIONS, last=True)
def unseen_optimizer(d):
    return optimizer_steps(d, OPTIMIZERS)
