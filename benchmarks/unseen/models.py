"""Builds a seeded model from a half's operations and optimizers, and shards it over two ranks."""

import copy
from types import SimpleNamespace

import numpy as np
import torch
import torch.nn.functional as F
from forms import Draw, widen
from optimizers import draw_optimizer
from programs import as_torch, describe, draw_shape, draw_steps, half_named, mutate
from torch import nn

CLASSES = 11


class Stage(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.form, self.names = step.forms.reference, list(step.draw.tensors)
        for name, value in step.draw.tensors.items():
            self.register_parameter(name, nn.Parameter(as_torch(value, torch.float32)))

    def forward(self, x):
        t = SimpleNamespace(**{name: getattr(self, name) for name in self.names})
        return self.form(widen(x), t)


class Network(nn.Module):
    def __init__(self, steps, width, vocabulary):
        super().__init__()
        self.enter = nn.Embedding(vocabulary, width) if vocabulary else nn.Linear(width, width)
        self.stages = nn.Sequential(*map(Stage, steps))
        self.up, self.down = nn.Linear(width, 32), nn.Linear(32, CLASSES)

    def forward(self, x):
        return self.down(F.silu(self.up(self.stages(self.enter(x)))))


def cross_entropy(output, target):
    return F.cross_entropy(widen(output).flatten(0, 1), target.flatten())


def squared_error(output, target):
    return (widen(output) - target).square().mean()


class Model:
    """An input layer, one or two operations and an MLP, under DDP, FSDP or tensor parallelism."""

    holds_mask = False

    def __init__(self, half, seed, attempt, mutant, exact=False):
        rng = np.random.default_rng([seed, attempt])
        source, shape = half_named(half), draw_shape(rng, batches=(4, 8))
        pool = [each for each in source.OPERATIONS if each.per_sample]
        self.steps = draw_steps(rng, rng.choice(pool, rng.integers(1, 3)), shape, exact)
        d = Draw(rng, shape)
        self.sharding, vocabulary = d.pick("ddp", "fsdp", "tensor"), d.pick(0, 0, 20, 200)
        with torch.random.fork_rng([]):
            torch.manual_seed(int(rng.integers(2**31)))
            self.network = Network(self.steps, d.width, vocabulary)
        x = rng.integers(vocabulary, size=shape[:2]) if vocabulary else rng.normal(size=shape)
        self.loss, target = d.pick(
            (cross_entropy, rng.integers(CLASSES, size=shape[:2])),
            (squared_error, rng.normal(size=(*shape[:2], CLASSES))),
        )
        self.x, self.target = as_torch(x, torch.float32), as_torch(target, torch.float32)
        name, self.optimizer, wrong = draw_optimizer(d, source.OPTIMIZERS)
        self.candidate_optimizer, self.gradient_factor = self.optimizer, 1.0
        self.facts = describe(self.steps) | {"sharding": self.sharding, "optimizer": name}
        if mutant:
            self.facts |= self._mutate(d, shape, wrong) | {"last": False}

    def _mutate(self, d, shape, wrong_optimizers):
        place = d.pick("step", "step", "optimizer", "optimizer", "gradients")
        if place == "step":
            return mutate(d.pick(*self.steps), shape)
        if place == "gradients":
            self.gradient_factor = d.pick(2.0, 1 + d.slip)
            return {"mutant": "gradients: scaled", "form": "factor"}
        name = d.pick(*wrong_optimizers)
        form, self.candidate_optimizer = wrong_optimizers[name]
        return {"mutant": f"optimizer: {name}", "form": form}

    def _rewrite(self, network, side):
        for stage, step in zip(network.stages, self.steps, strict=True):
            stage.form = getattr(step, side)

    def _finish_gradients(self, module):
        for parameter in module.parameters():
            if parameter.grad is not None:
                parameter.grad.mul_(self.gradient_factor)

    def _parallelize(self, network, mesh):
        self._rewrite(network, "candidate")
        if self.sharding == "ddp":
            return nn.parallel.DistributedDataParallel(network)
        if self.sharding == "fsdp":
            from torch.distributed.fsdp import fully_shard

            return fully_shard(network, mesh=mesh)
        from torch.distributed.tensor import parallel

        plan = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
        return parallel.parallelize_module(network, mesh, plan)

    def results(self, side, dtype=torch.float64, move=lambda value: value):
        """The first step in one process, with the batch in the blocks that the ranks would get."""
        network = copy.deepcopy(self.network).to(torch.promote_types(dtype, torch.float32))
        for parameter in network.parameters():
            parameter.data = move(parameter.data)
        blocks = 1
        if side != "reference":
            self._rewrite(network, side)
            blocks = 1 if self.sharding == "tensor" else 2
        x = self.x.to(network.up.weight.dtype) if self.x.is_floating_point() else self.x
        with torch.autocast("cpu", dtype, enabled=dtype.itemsize == 2):
            y = torch.cat([network(block) for block in x.chunk(blocks)])
            loss = self.loss(y, self.target)
        loss.backward()
        if side == "candidate":
            self._finish_gradients(network)
        parameters = dict(network.named_parameters())
        found = {"y": y.detach(), "loss": loss.detach()}
        found |= {f"d_{name}": value.grad.clone() for name, value in parameters.items()}
        before = {name: value.detach().clone() for name, value in parameters.items()}
        make = self.candidate_optimizer if side == "candidate" else self.optimizer
        make(network.parameters()).step()
        return found | {f"update_{k}": v.detach() - before[k] for k, v in parameters.items()}

    def subject(self):
        import parity

        hooks = {}
        if self.candidate_optimizer is not self.optimizer:
            hooks["optimizer"] = lambda parameters: self.candidate_optimizer(parameters)
        if self.gradient_factor != 1:
            hooks["finish_gradients"] = self._finish_gradients
        return parity.TorchModule(
            self.network,
            self._parallelize,
            inputs=(self.x,),
            target=self.target,
            loss=self.loss,
            optimizer=lambda parameters: self.optimizer(parameters),
            hooks=hooks,
        )
