"""What a case can return. Each is plain data; `parity.running.job` picks the code that runs it."""

from collections.abc import Callable, Mapping, Sequence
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
    """A `torch.nn.Module`; `parallelize(copy, mesh)` runs on every rank and returns it sharded.

    Attributes:
        inputs: A tuple of the module's arguments, or a dict of its keywords.
        loss: `loss(output)` or `loss(output, target)`; else mean squared error.
        optimizer: A name, a class, or a function of the parameters. It overrides `--optimizer`.
        hooks: The candidate's own code, as a dict or as attributes: `loss`, `backward`,
            `finish_gradients`, `optimizer`, `step`, `save`, `load` and `gather`.
        target: For the loss; else it is drawn to suit the output.
        step: `step(module, optimizer)` in place of `optimizer.step()`, to clip for instance.
        split: Glob patterns of the parameters that are meant to be split.
        reproduces_draws: Whether the candidate draws the reference's dropout masks from the same
            seed. If not, dropout is off on both sides.
        resume_world_size: At which the checkpoint is reloaded; else the harness finds one.
    """

    module: Any
    parallelize: Callable[[Any, Any], Any]
    inputs: Any
    loss: Callable[..., Any] | None = None
    optimizer: Any = None
    hooks: Any = None
    target: Any = None
    step: Callable[..., Any] | None = None
    split: tuple[str, ...] = ()
    reproduces_draws: bool = False
    resume_world_size: int | None = None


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
    wrt: Sequence[str] | None = None
    """The tensors to differentiate by."""


Subject = KerasModel | TorchModule | Pair | Derivatives
