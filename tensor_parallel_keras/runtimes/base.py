"""What a backend's runtime gives the wrapper.

Each package beside this file exports three names:

- `reserve_devices()`, called on import: sets aside 8 CPU devices where there is no accelerator and
  the user has set no count. It never raises; `Runtime()` does, with the line to add.
- `Runtime`, a subclass of the one below.
- `Trainer`, a `keras.Model` subclass and the base of `TensorParallelKeras`. It overrides what Keras
  needs overridden for call, `compile`, `fit` and the rest to work on shards. It may rely on
  `self.runtime` and on `self.sharded_model`, the copy that `Runtime.distribute` has changed.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

import keras
import numpy as np

from tensor_parallel_keras.grid import Grid
from tensor_parallel_keras.plan import Placement, Plan


class Runtime(ABC):
    """The ranks of a grid on one backend. `world_size` of them split each replica's weights."""

    uneven: ClassVar[bool]
    """Whether an axis can be split when the world size does not divide it."""

    fuses_convolutions: ClassVar[bool] = False
    """Whether its compiler merges one with the layers around it, which a gather would prevent."""

    ranks: tuple[int, ...]
    """The ranks that this process holds, numbered over the whole grid."""

    def __init__(self, ranks: int | Grid, device_ids: Sequence[Any] | None = None) -> None:
        self.grid = ranks if isinstance(ranks, Grid) else Grid(1, ranks)
        self.world_size = self.grid.model

    @classmethod
    def limit(cls, layer: keras.Layer, placement: Placement) -> Placement:
        """Lower a wanted split of one of `layer`'s own weights to what this runtime can do."""
        return placement

    @classmethod
    def limit_inside(cls, holder: keras.Layer, placement: Placement) -> Placement:
        """The same for a weight of a layer somewhere inside `holder`."""
        return placement

    @abstractmethod
    def distribute(self, model: keras.Layer, plan: Plan) -> None:
        """Move every variable of `model`, seed state too, onto the mesh, in place.

        It is called again when the model has gained weights, and leaves the others as they are.
        """

    @abstractmethod
    def scope(self) -> AbstractContextManager[None]:
        """Make Keras' and the backend's operations work on the mesh. It can be nested.

        Inside it, the wrapper called on tensors from `put` returns tensors on the mesh, and the
        backend's own autodiff reaches the inputs and the variables' values.
        """

    @abstractmethod
    def put(self, array: np.ndarray) -> Any:
        """The array as a tensor that is replicated over the mesh."""

    @abstractmethod
    def fetch(self, tensor: Any) -> np.ndarray:
        """A tensor's whole value. Every process must call it; an ordinary tensor is fine too."""

    @abstractmethod
    def shards(self, tensor: Any) -> list[np.ndarray]:
        """What each of `ranks` really holds of a tensor, such as `variable.value`."""

    @abstractmethod
    def set_shards(self, variable: keras.Variable, shards: Sequence[np.ndarray]) -> None:
        """Overwrite what each of `ranks` holds of a variable, with no communication."""

    @abstractmethod
    def whole(self, tensor: Any, axis: int | None = None) -> Any:
        """The tensor on every rank, with its gradient and its mask. It is split on `axis` now."""

    def for_trial(self, function: Callable[..., Any], traced: bool) -> Callable[..., Any]:
        """A function to run on one device, with no gradient. If `traced`, as Keras' steps are."""
        return function

    def as_kernel(self, tensor: Any, weight: keras.Variable, is_shard: bool) -> Any:
        """A tensor that stands for the weight in a trial, or for one of its shards."""
        return tensor

    def kernel_key(self, tensor: Any) -> Hashable:
        """All of an operand, besides its shape, by which the backend picks a kernel."""
        return str(tensor.dtype), self.has_value(tensor)

    def laid_out_as(self, array: np.ndarray, tensor: Any) -> Any:
        """The array on one device, with the tensor's dtype and its order in memory."""
        return keras.ops.convert_to_tensor(array, keras.backend.standardize_dtype(tensor.dtype))

    def adapt(self, optimizer: keras.Optimizer) -> None:  # noqa: B027
        """Before it is built: make it lay out each slot as its weight is, if it would not."""

    def check_trainable(self, model: keras.Model) -> None:  # noqa: B027
        """Raise if the model's own step would leave the shards as they are."""

    def run(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call one of the model's own methods, and return whole tensors."""
        return method(*args, **kwargs)

    def on_replicas(
        self, model: keras.Model, call: Callable[..., Any], args: Sequence[Any], kwargs: Any
    ) -> Any:
        """Make a call of `model`, with the batch split over the data axis."""
        return call(*args, **kwargs)

    def has_value(self, tensor: Any) -> bool:
        """False for one that stands for a value while a function is traced."""
        return True

    def eagerly(self) -> AbstractContextManager[Any]:
        """Step out of the function that is being traced, if any."""
        return nullcontext()

    @classmethod
    def host(cls) -> AbstractContextManager[Any]:
        """Where whole copies of variables are made, so that they need not fit an accelerator."""
        return keras.device("cpu")

    @classmethod
    def building(cls) -> AbstractContextManager[Any]:
        """Where a model is built that is only there to be split."""
        return cls.host()

    def borrow(self, weight: keras.Variable) -> Any:
        """An unsplit weight's value, not copied. `distribute` ends the sharing of its memory."""
        return keras.ops.convert_to_tensor(weight.value, weight.dtype)

    def agree(self, number: int) -> int:
        """The number that the process of rank 0 gives. Every process must call it."""
        return number

    def barrier(self) -> None:  # noqa: B027  (one process has nobody to wait for)
        """Return once every process has got here."""


def needed_by_regularizer(layer: keras.Layer, placement: Placement) -> str | None:
    """The reason, if the weight's regulariser can't work on its shards."""
    variable = next((weight for weight in layer.weights if weight.path == placement.path), None)
    if isinstance(getattr(variable, "regularizer", None), keras.regularizers.OrthogonalRegularizer):
        return "its regulariser multiplies it by itself"
    return None
