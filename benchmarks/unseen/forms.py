"""What an operation is made of, and the helpers that both halves write theirs with.

An operation takes a `Draw` and returns `Forms`. Each form is a function of an activation `x`, of
shape (batch, positions, width), and of `t`, the operation's own tensors.
"""

import functools
import math
import operator
from dataclasses import dataclass
from types import SimpleNamespace

import torch

PHRASES = {
    "factor": "constant factor",
    "offset": "offset",
    "order": "wrong order",
    "shift": "shifted by",
    "one-micro-batch": "only part of the batch",
    "few-entries": r"Only .* entries",
}
"""By planted form, the pattern that names it in a diagnosis. The form `other` has none."""


@dataclass
class Forms:
    reference: object
    rewrites: list
    mutants: dict
    """By name: the planted form, and the function."""
    holds_mask: bool = False
    differentiable: bool = True


def operation(registry, last=False, per_sample=True):
    """One that is not `last` keeps the shape. One that is `per_sample` takes any batch size."""

    def register(build):
        build.last, build.per_sample = last, per_sample and not last
        registry.append(build)
        return build

    return register


class Draw:
    """The random choices of one operation. With `exact`, its narrow parts are not narrowed."""

    def __init__(self, rng, shape, exact=False):
        self.rng, self.exact = rng, exact
        self.batch, self.positions, self.width = shape
        self.tensors, self.narrowed = {}, ""
        self.shards = self.pick(2, 2, 3, 4)
        self.slip = self.between(3e-5, 0.5)
        """The relative size of the fault, in mutants that have a size."""

    def pick(self, *values):
        return values[self.rng.integers(len(values))]

    def between(self, low, high):
        return math.exp(self.rng.uniform(math.log(low), math.log(high)))

    def normal(self, name, *shape, scale=1.0, mean=0.0):
        self.tensors[name] = mean + scale * self.rng.normal(size=shape)

    def matrix(self, name, rows, columns, scale=1.0):
        self.normal(name, rows, columns, scale=scale / math.sqrt(rows))

    def ids(self, name, low, high, *shape):
        self.tensors[name] = self.rng.integers(low, high, size=shape)

    def uneven(self, *shape, decades=4):
        return 10 ** self.rng.uniform(-decades, 0, size=shape)

    def mask(self):
        """A function from a tensor to the mask's value in its dtype."""
        value = self.pick(-1e4, -1e9, -math.inf)
        return lambda x: max(value, torch.finfo(x.dtype).min)

    def narrow(self, name):
        """A cast to this dtype, whatever the job's is."""
        self.narrowed = name
        return lambda x: x if self.exact else x.to(getattr(torch, name))


def each(t, function):
    """`t`, with the function applied to its floats."""
    return SimpleNamespace(
        **{k: function(v) if v.is_floating_point() else v for k, v in vars(t).items()}
    )


def widen(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def wide(form):
    """Computes in float32 at least, as fused kernels do, so that a formula is no less stable."""

    def widened(x, t, **options):
        with torch.autocast("cpu", enabled=False):
            return form(widen(x), each(t, widen), **options).to(x.dtype)

    return widened


def total(parts):
    return functools.reduce(operator.add, parts)


def split_product(a, b, shards):
    """The partial products of `a @ b`, split along the sum."""
    pairs = zip(a.tensor_split(shards, -1), b.tensor_split(shards, -2), strict=True)
    return [left @ right for left, right in pairs]


def swap_halves(y, axis=-1):
    return torch.cat(y.tensor_split(2, axis)[::-1], axis)


def heads(x, count):
    return x.unflatten(-1, (count, -1)).transpose(1, 2)


def merge_heads(x):
    return x.transpose(1, 2).flatten(2)


def micro_batches(form, count):
    return lambda x, t: torch.cat([form(part, t) for part in x.chunk(count)])


def common_mutants(d, form, shape, per_sample):
    """Faults that any operation can have. `shape` is that of its result."""
    mutants = {"scaled": ("factor", lambda x, t: form(x, t) * (1 + d.slip))}
    amount = d.slip * d.between(0.1, 1)
    mutants["constant added"] = ("offset", lambda x, t: form(x, t) + amount)
    if math.prod(shape) < 16:
        return mutants
    axis = d.pick(*(i for i, size in enumerate(shape) if size >= 4 or i == len(shape) - 1))
    places = d.rng.random(d.pick(1, 2, 3))

    def few_entries(x, t):
        y = form(x, t)
        wrong = torch.zeros(y.numel(), dtype=torch.bool)
        wrong[[int(place * y.numel()) for place in places]] = True
        return torch.where(wrong.view(y.shape), y * (1 - d.slip), y)

    def smallest_row(x, t):
        y = form(x, t)
        size = y.detach().double().abs().mean(-1, keepdim=True)
        return torch.where(size == size.min(), y * (1 - d.slip), y)

    def first_micro_batch(x, t):
        first, rest = x.tensor_split(2)
        return torch.cat([form(first, t), form(rest, each(t, torch.detach))])

    mutants["shards swapped"] = ("order", lambda x, t: swap_halves(form(x, t), axis))
    mutants["rolled by one"] = ("shift", lambda x, t: form(x, t).roll(1, axis))
    mutants["a few entries"] = ("few-entries", few_entries)
    if len(shape) > 1:
        mutants["smallest row"] = ("few-entries", smallest_row)
    if per_sample and any(v.dtype.kind == "f" for v in d.tensors.values()):
        mutants["gradient of one micro-batch"] = ("one-micro-batch", first_micro_batch)
    return mutants
