"""What differs between Keras' backends. Each module here defines what `Backend` lists."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, cast

if TYPE_CHECKING:
    import numpy as np

    from parity.judge.placement import CollectiveLog
    from parity.keras_models.capture import Capture
    from parity.keras_models.inputs import Nest


@dataclass(frozen=True)
class Pass:
    """One forward and backward pass, as the backend's tensors. Gradients carry the loss scale."""

    loss: Any
    outputs: Any
    layers: Mapping[str, Any]
    weights: Sequence[Any]
    inputs: Mapping[str, Any]
    cotangents: Mapping[str, Any]


class Gradients(Protocol):
    """A compiled model's forward and backward pass, in the mode that it was compiled for."""

    def __init__(
        self, model: Any, capture: "Capture", nest: "Nest", watched: Sequence[str], cotangents: bool
    ) -> None: ...

    def __call__(self, batch: Mapping[str, Any]) -> Pass: ...

    def collectives(self, batch: Mapping[str, Any], names: Sequence[str]) -> "CollectiveLog | None":
        """`names` are those of `model.weights`."""


class Backend(Protocol):
    Gradients: type[Gradients]
    RANKS_ARE_PROCESSES: bool
    TWIN_MODE: str
    """The cheapest mode for a model that runs only a few times."""

    def configure(self) -> None:
        """Set up a new worker."""

    def can_fork(self) -> bool:
        """Whether a copy of a new worker can serve as a rank."""

    def settings(self) -> dict[str, Any]:
        """The global settings that a case might change."""

    def to_numpy(self, tensor: Any) -> "np.ndarray":
        """The whole value as it is now. It may be read-only."""

    def from_numpy(self, array: "np.ndarray") -> Any: ...

    def free(self, variable: Any) -> None:
        """Give up the memory of a variable on one device. Only `refill` may then touch it."""

    def refill(self, variable: Any, array: "np.ndarray") -> None:
        """Give a variable on one device its value, whether or not it has been freed."""

    def output_shapes(self, model: Any, x: Any) -> Any:
        """Things with a `shape`, nested as the model's outputs are."""

    def trace_scope(self) -> object:
        """Differs inside a loop's or a branch's body, from which no tensor may be taken."""

    def calibrating(self, model: Any) -> AbstractContextManager[Any]:
        """Compile quickly. Sums then round worse, so it is not for a pass that is compared."""

    def rebuilding(self) -> AbstractContextManager[Any]:
        """Around the building of a job's later models: keep what was compiled for the earlier."""

    def reseed(self) -> None:
        """Reset the random state that is in no variable."""

    def optimizer_step(self, model: Any) -> Callable[[Sequence[Any]], None]:
        """A function that applies gradients to the model's trainable variables."""

    def densify(self, optimizer: Any, notify: Callable[[], None]) -> None:
        """Make the optimizer turn sparse gradients into dense ones, and notify when it does."""


def current() -> Backend:
    import keras

    return cast(Backend, importlib.import_module(f"parity.backends.{keras.backend.backend()}"))
