"""What a case can return. Each is plain data; `parity.running.job` picks the code that runs it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class KerasModel:
    """A Keras model, run through `--engine`. The harness supplies whatever is left out.

    Attributes:
        x: The inputs, as the model takes them; else they are drawn from its signature.
        y: The targets; else they are drawn to suit the loss.
        loss: As for `compile`; else the compiled model's, else mean squared error.
        optimizer: A Keras optimizer or its name. It overrides `--optimizer`.
        layout: Weight-name patterns to lists of axes, or a `LayoutMap`.
        sample_weight: As for `train_on_batch`.
        batch_size: Of drawn inputs.
    """

    model: Any
    x: Any = None
    y: Any = None
    loss: Any = None
    optimizer: Any = None
    layout: Any = None
    sample_weight: Any = None
    batch_size: int = 8


@dataclass(frozen=True)
class TorchModule:
    """A `torch.nn.Module`; `parallelize(copy, mesh)` runs on every rank and returns it sharded."""

    module: Any
    parallelize: Callable[[Any, Any], Any]
    inputs: Any
    loss: Callable[..., Any] | None = None
    optimizer: Any = None
    hooks: Any = None


@dataclass(frozen=True)
class Pair:
    """Two functions of the same tensors: `reference(t)` and `candidate(t, world)`."""

    tensors: Mapping[str, Any]
    reference: Callable[..., Mapping[str, Any]]
    candidate: Callable[..., Mapping[str, Any]]


@dataclass(frozen=True)
class Derivatives:
    """A hand-written JVP and VJP of `f`, against autodiff."""

    f: Callable[..., Any]
    tensors: Mapping[str, Any]
    jvp: Callable[..., Any] | None = None
    vjp: Callable[..., Any] | None = None


Subject = KerasModel | TorchModule | Pair | Derivatives
