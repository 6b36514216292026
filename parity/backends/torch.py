"""Keras on torch."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch.distributed.tensor import DTensor

from parity.backends import Pass, torch_private
from parity.functions.backends import unwrapped
from parity.functions.backends.torch import from_numpy as from_numpy
from parity.judge.placement import CollectiveLog
from parity.keras_models import private
from parity.keras_models.capture import Capture
from parity.keras_models.inputs import Nest

RANKS_ARE_PROCESSES = True
TWIN_MODE = "eager"

calibrating = rebuilding = contextlib.nullcontext


def configure() -> None:
    """Nothing to set."""


def can_fork() -> bool:
    """A rank has one thread and no accelerator, and both are settled by the import."""
    return torch.get_num_threads() == 1 and not torch.accelerator.is_available()


def settings() -> dict[str, Any]:
    return {
        "dtype": torch.get_default_dtype(),
        "grad": torch.is_grad_enabled(),
        "matmul": torch.get_float32_matmul_precision(),
        "threads": torch.get_num_threads(),
        "autocast": torch.is_autocast_enabled("cpu"),
        "anomaly": torch.is_anomaly_enabled(),
    }


def to_numpy(tensor: Any) -> np.ndarray:
    tensor = torch.as_tensor(tensor).detach()
    if isinstance(tensor, DTensor):
        tensor = tensor.full_tensor()
    tensor = (tensor.to_dense() if tensor.is_sparse else tensor).cpu()
    if tensor.dtype == torch.bfloat16:
        return tensor.float().numpy().astype(ml_dtypes.bfloat16)
    return tensor.clone().numpy()  # a storage that NumPy has seen can't be freed


def free(variable: Any) -> None:
    """The storage itself is emptied, so that a view of it stays one. It takes a tensor too."""
    tensor = unwrapped(variable)
    tensor.grad = None
    if (storage := tensor.untyped_storage()).resizable() and storage.nbytes() == tensor.nbytes:
        storage.resize_(0)


def refill(variable: Any, array: np.ndarray) -> None:
    tensor = unwrapped(variable).detach()
    if not (storage := tensor.untyped_storage()).nbytes():
        storage.resize_(tensor.nbytes)
    tensor.copy_(from_numpy(array))


def output_shapes(model: Any, x: Any) -> Any:
    with torch.no_grad():
        return model(x)


def trace_scope() -> object:
    return None


def reseed() -> None:
    """Dropout with no seed of its own draws from torch's generator."""
    private.reset_global_seed()
    torch.default_generator.manual_seed(0)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(0)


def optimizer_step(model: Any) -> Callable[[Sequence[Any]], None]:
    def step(gradients: Sequence[Any]) -> None:
        with torch.no_grad():
            model.optimizer.apply(list(gradients), model.trainable_variables)

    return step


def densify(optimizer: Any, notify: Callable[[], None]) -> None:
    """Keras' gradients are always dense here."""


class Gradients:
    """Always eager: capturing layer outputs would break up a compiled graph anyway."""

    def __init__(
        self, model: Any, capture: Capture, nest: Nest, watched: Sequence[str], cotangents: bool
    ) -> None:
        self._model, self._capture, self._nest = model, capture, nest
        self._watched, self._cotangents = watched, cotangents

    def __call__(self, batch: Mapping[str, Any]) -> Pass:
        model = self._model
        inputs = {name: batch[name].requires_grad_() for name in self._watched}
        with self._capture.outputs() as layers:
            loss, outputs = private.training_loss(model, *self._nest.unpack(batch))
        scaled = model.optimizer.scale_loss(loss)
        weights = [variable.value for variable in model.trainable_variables]
        taps = layers if self._cotangents else {}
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
            layers,
            [found.get(id(each)) for each in weights],
            {name: found.get(id(each)) for name, each in inputs.items()},
            {name: found.get(id(each)) for name, each in taps.items()},
        )

    def collectives(self, batch: Mapping[str, Any], names: Sequence[str]) -> CollectiveLog | None:
        if not torch_private.ranks_are_real():
            return None
        weights = {name: each.value for name, each in zip(names, self._model.weights, strict=True)}
        with torch_private.collective_log(weights) as recorder:
            self(batch)
        return recorder.log()
