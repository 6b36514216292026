"""Composes a half's operations into a seeded program, and its candidate."""

import importlib
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import torch
from forms import Draw, common_mutants, micro_batches


@dataclass
class Step:
    name: str
    draw: Draw
    forms: object
    per_sample: bool
    rewrite: object
    candidate: object
    """The rewrite, or the mutant in its place."""


def half_named(half):
    return importlib.import_module(f"ops_{half}")


def draw_shape(rng, batches=(2, 4, 6)):
    return tuple(int(rng.choice(each)) for each in (batches, (4, 7, 8, 16), (12, 24, 24, 48)))


def draw_steps(rng, operations, shape, exact):
    steps = []
    for build in operations:
        d = Draw(rng, shape, exact)
        forms = build(d)
        rewrite = d.pick(*forms.rewrites)
        if build.per_sample and rng.random() < 0.25:
            rewrite = micro_batches(rewrite, 2)
        steps.append(Step(build.__name__, d, forms, build.per_sample, rewrite, rewrite))
    return steps


def mutate(step, shape):
    """Makes the step's candidate a mutant, and describes it. `shape` is that of its result."""
    d, mutants = step.draw, step.forms.mutants
    if not step.forms.holds_mask and d.rng.random() < 0.45:
        mutants = common_mutants(d, step.rewrite, shape, step.per_sample)
    name = d.pick(*mutants)
    form, step.candidate = mutants[name]
    return {"mutant": f"{step.name}: {name}", "form": form}


def describe(steps):
    return {
        "operations": [step.name for step in steps],
        "narrow": sorted({step.draw.narrowed for step in steps} - {""}),
    }


def as_torch(array, dtype):
    tensor = torch.tensor(array)
    return tensor.to(dtype) if tensor.is_floating_point() else tensor


class Program:
    """One to four operations in a row. It returns `y`, and usually the gradient of every float."""

    def __init__(self, half, seed, attempt, mutant, exact=False):
        rng = np.random.default_rng([seed, attempt])
        pool = half_named(half).OPERATIONS
        inner = [each for each in pool if not each.last]
        operations = [*rng.choice(inner, rng.choice(4, p=(0.3, 0.3, 0.25, 0.15))), rng.choice(pool)]
        shape = draw_shape(rng)
        self.steps = draw_steps(rng, operations, shape, exact)
        x = rng.normal(size=shape) * 10 ** rng.uniform(-2, 1)
        if rng.random() < 0.15:
            x *= 10 ** rng.uniform(-3, 0, size=(*shape[:2], 1))
        self.tensors = {"x": x}
        for i, step in enumerate(self.steps):
            self.tensors |= {f"{name}_{i}": value for name, value in step.draw.tensors.items()}
        last = self.steps[-1].forms
        self.holds_mask = last.holds_mask
        result = self._forward(self.inputs(torch.float32), "reference").shape
        self.gradients = last.differentiable and rng.random() < 0.85
        if self.gradients and result:
            self.tensors["cotangent"] = rng.normal(size=result)
        self.facts = describe(self.steps)
        if mutant:
            step = self.steps[-1 if rng.random() < 0.4 else rng.integers(len(self.steps))]
            is_last = step is self.steps[-1]
            self.facts |= mutate(step, result if is_last else shape) | {"last": is_last}

    def inputs(self, dtype):
        return {name: as_torch(value, dtype) for name, value in self.tensors.items()}

    def _forward(self, t, side):
        x = t["x"]
        for i, step in enumerate(self.steps):
            form = step.forms.reference if side == "reference" else getattr(step, side)
            x = form(x, SimpleNamespace(**{name: t[f"{name}_{i}"] for name in step.draw.tensors}))
        return x

    def call(self, t, side):
        """`side` is `reference`, `rewrite` or `candidate`."""
        if not self.gradients:
            return {"y": self._forward(t, side)}
        leaves = {
            name: value.detach().requires_grad_()
            for name, value in t.items()
            if value.is_floating_point() and name != "cotangent"
        }
        with torch.enable_grad():
            y = self._forward({**t, **leaves}, side)
            loss = (y * t["cotangent"]).sum() if y.ndim else y
            found = torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)
        pairs = list(zip(leaves, found, strict=True))
        return {"y": y.detach()} | {f"d_{name}": value for name, value in pairs[::-1]}

    def results(self, side, dtype=torch.float64, move=lambda value: value):
        t = {k: move(v) if v.is_floating_point() else v for k, v in self.inputs(dtype).items()}
        return self.call(t, side)

    def subject(self):
        import parity

        return parity.Pair(
            self.tensors,
            lambda t: self.call(t, "reference"),
            lambda t, world: self.call(t, "candidate"),
        )
