"""What differs between Keras' backends. Each framework's `with_keras` is a `Backend`."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol, cast

import keras
import numpy as np

from parity.core.holdings import CollectiveLog
from parity.core.keys import Key
from parity.frameworks.keras.capture import Capture
from parity.frameworks.keras.nest import Nest

ROUNDING_SEED = "rounding seed"
"""If a batch has it, each layer's output is rounded at random, unless it is 0."""


@dataclass(frozen=True)
class Pass:
    """One forward and backward pass, as the backend's tensors. Gradients carry the loss scale."""

    loss: Any
    outputs: Any
    layers: Mapping[Key, Any]
    weights: Sequence[Any]
    inputs: Mapping[str, Any]
    cotangents: Mapping[Key, Any]


@dataclass(eq=False)
class Gradients(ABC):
    """A compiled model's forward and backward pass, in the mode that it was compiled for."""

    model: Any
    capture: Capture
    nest: Nest
    cotangents: bool = False

    @abstractmethod
    def __call__(self, batch: Mapping[str, Any]) -> Pass: ...

    def collectives(self, batch: Mapping[str, Any], names: Sequence[str]) -> CollectiveLog | None:
        """`names` are those of `model.weights`. None where the backend keeps no log."""
        return None


class Backend(Protocol):
    Gradients: type[Gradients]
    RANKS_ARE_PROCESSES: bool
    TWIN_MODE: str
    """The cheapest mode for a model that runs only a few times."""

    def to_numpy(self, tensor: Any) -> np.ndarray:
        """The whole value as it is now. It may be read-only."""

    def from_numpy(self, array: np.ndarray) -> Any: ...

    def free(self, variable: Any) -> None:
        """Give up the memory of a variable on one device. Only `refill` may then touch it."""

    def refill(self, variable: Any, array: np.ndarray) -> None:
        """Give a variable on one device its value, whether or not it has been freed."""

    def output_shapes(self, model: Any, x: Any) -> Any:
        """Things with a `shape`, nested as the model's outputs are."""

    def compiling_quickly(self) -> AbstractContextManager[Any]:
        """For every program but the candidate's own, which is compiled as a user's is."""

    def calibrating(self, model: Any) -> AbstractContextManager[Any]:
        """Quicker still. Sums then round worse, so it is only for float64 and for replays."""

    def rebuilding(self) -> AbstractContextManager[Any]:
        """Around the building of a job's later models: keep what was compiled for the earlier."""

    def reseed(self) -> None:
        """Reset the random state that is in no variable."""

    def reseeding_all_draws(self) -> AbstractContextManager[Any]:
        """Inside, `reseed` holds for the backend's own random functions too."""

    def optimizer_step(
        self, model: Any, optimizer: Any, weights: Sequence[Any]
    ) -> Callable[[Sequence[Any]], None]:
        """A function that applies gradients to these weights of the model."""

    def densify(self, optimizer: Any, notify: Callable[[], None]) -> None:
        """Make the optimizer turn sparse gradients into dense ones, and notify when it does."""

    def local_ranks(self, world_size: int) -> tuple[int, ...]:
        """The ranks that live in this process."""

    def local_shards(self, tensor: Any) -> Sequence[Any]:
        """What each of those holds of one of the backend's own sharded tensors."""

    def set_shards(self, variable: Any, shards: Sequence[np.ndarray]) -> None: ...

    def compiler(self) -> str:
        """What `jit_compile=True` runs under. It raises if that is switched off."""


def current() -> Backend:
    return cast(
        Backend, importlib.import_module(f"parity.frameworks.{keras.backend.backend()}.with_keras")
    )


def step_gradients() -> type[Gradients]:
    """The pass is then the model's own `train_step`, while its optimizers are held back."""
    name = f"parity.frameworks.{keras.backend.backend()}.keras_step"
    return importlib.import_module(name).StepGradients
