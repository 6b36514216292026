"""Turns a half's table of optimizers into optimizers, their mutants, and an operation."""

from functools import partial

import torch
from forms import Forms, widen


def draw_optimizer(d, table):
    """Its name, a function of the parameters, and the same for each mutant, with its form."""
    name = d.pick(*table)
    kind, options = table[name](d)
    make = partial(getattr(torch.optim, kind), **options)
    mutants = {"wrong rate": ("other", partial(make, lr=options["lr"] * (1 + d.slip)))}
    if options.get("weight_decay"):
        mutants["no weight decay"] = ("other", partial(make, weight_decay=0.0))
        twice = 2 * options["weight_decay"]
        mutants["weight decay twice"] = ("other", partial(make, weight_decay=twice))
    if "eps" in options:
        wrong = options["eps"] * d.pick(10, 100, 1e4)
        mutants["wrong epsilon"] = ("other", partial(make, eps=wrong))
    return name, make, mutants


def optimizer_steps(d, table):
    """A master weight after a few steps, taken whole or with the optimizer's state in shards."""
    _, make, mutants = draw_optimizer(d, table)
    d.matrix("w", d.width, 8, d.between(0.05, 1))
    d.normal("signal", d.pick(1, 2, 3), d.batch * d.positions, 8, scale=d.between(1e-4, 1))

    def train(x, t, make=make, shards=1):
        rows = widen(x.detach()).flatten(0, 1)
        parts = [part.clone() for part in widen(t.w.detach()).chunk(shards)]
        optimizer = make(parts)
        for signal in widen(t.signal.detach()):
            for part, gradient in zip(parts, (rows.T @ signal).chunk(shards), strict=True):
                part.grad = gradient.clone()
            optimizer.step()
        return torch.cat(parts)

    return Forms(
        train,
        [partial(train, shards=d.shards), partial(train, make=partial(make, foreach=True))],
        {name: (form, partial(train, make=wrong)) for name, (form, wrong) in mutants.items()},
        differentiable=False,
    )
