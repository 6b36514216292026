"""Keras on torch."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from parity.core.holdings import CollectiveLog
from parity.core.keys import Key
from parity.frameworks.keras import backends, private
from parity.frameworks.keras.backends import ROUNDING_SEED, Pass
from parity.frameworks.torch import private as torch_private
from parity.frameworks.torch import rounding, storage
from parity.frameworks.torch.tensors import from_numpy as from_numpy
from parity.frameworks.torch.tensors import local
from parity.frameworks.torch.tensors import to_numpy as to_numpy

RANKS_ARE_PROCESSES = True
TWIN_MODE = "eager"

calibrating = compiling_quickly = rebuilding = reseeding_all_draws = contextlib.nullcontext


def free(variable: Any) -> None:
    if not (value := variable.value).untyped_storage().resizable():  # Keras got it from NumPy
        value.data = torch.empty_like(value)
    storage.free(value)


def refill(variable: Any, array: np.ndarray) -> None:
    storage.refill(variable.value, array)


def output_shapes(model: Any, x: Any) -> Any:
    with torch.no_grad():
        return model(x)


def reseed() -> None:
    """Dropout with no seed of its own draws from torch's generator."""
    private.reset_global_seed()
    torch.default_generator.manual_seed(0)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(0)


def optimizer_step(
    model: Any, optimizer: Any, weights: Sequence[Any]
) -> Callable[[Sequence[Any]], None]:
    def step(gradients: Sequence[Any]) -> None:
        with torch.no_grad():
            optimizer.apply(list(gradients), weights)

    return step


def densify(optimizer: Any, notify: Callable[[], None]) -> None:
    """Keras' gradients are always dense here."""


def local_ranks(world_size: int) -> tuple[int, ...]:
    return (dist.get_rank() if dist.is_initialized() else 0,)


def local_shards(tensor: Any) -> list[Any]:
    return [local(tensor)]


def set_shards(variable: Any, shards: Sequence[np.ndarray]) -> None:
    with torch.no_grad():
        local(variable.value).copy_(from_numpy(shards[0]))


def compiler() -> str:
    return "torch.compile"


class Gradients(backends.Gradients):
    """Always eager: capturing layer outputs would break up a compiled graph anyway."""

    _logging = False

    def __call__(self, batch: Mapping[str, Any]) -> Pass:
        model = self.model
        inputs = {name: batch[name].requires_grad_() for name in self.nest.floats}
        copies: dict[Key, Any] = {}

        def tap(key: Key, output: Any) -> Any:
            if ROUNDING_SEED in batch:
                output = rounding.in_a_graph(output, batch[ROUNDING_SEED])
            copies[key] = output.detach().clone()  # a later `*=` would write to the tensor itself
            return output

        with self.capture.outputs(tap=None if self._logging else tap) as layers:
            loss, outputs = private.training_loss(model, *self.nest.unpack(batch))
        scaled = model.optimizer.scale_loss(loss)
        weights = [variable.value for variable in model.trainable_variables]
        taps = layers if self.cotangents else {}
        sources = [
            each for each in [*weights, *inputs.values(), *taps.values()] if each.requires_grad
        ]
        found = {}
        if scaled.requires_grad and sources:
            gradients = torch.autograd.grad(scaled, sources, allow_unused=True)
            found = dict(zip(map(id, sources), gradients, strict=True))
        return Pass(
            loss,
            outputs,
            copies,
            [found.get(id(each)) for each in weights],
            {name: found.get(id(each)) for name, each in inputs.items()},
            {name: found.get(id(each)) for name, each in taps.items()},
        )

    def collectives(self, batch: Mapping[str, Any], names: Sequence[str]) -> CollectiveLog | None:
        if not torch_private.ranks_are_real():
            return None
        weights = {name: each.value for name, each in zip(names, self.model.weights, strict=True)}
        self._logging = True  # copying a partial sum might add a collective of our own
        try:
            with torch_private.Recorder(weights) as recorder:
                self(batch)
        finally:
            self._logging = False
        return recorder.log()
