"""What `parity.running.training` needs of a model that trains, whatever its framework.

All that crosses these interfaces is NumPy and picklable, so a side can be in other processes.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import numpy as np

from parity.judge.placement import CollectiveLog, Held
from parity.trace import Trace

Arrays = dict[str, np.ndarray]
Batch = Arrays
"""Inputs, targets and sample weights, flat. Only the sides know how they nest."""


@dataclass(frozen=True)
class State:
    """The whole value of every variable. The arrays are never changed in place."""

    weights: Arrays
    """Trainable."""
    buffers: Arrays
    """Frozen weights, moving statistics and seed state."""
    slots: Arrays
    """The optimizer's: `WEIGHT:SLOT`, or `optimizer/NAME` for those of no weight."""


@dataclass(frozen=True)
class Observation:
    """One forward and backward pass."""

    trace: Trace
    """`forward` in execution order, then `loss`, then `gradient` in backward order."""
    cotangents: Arrays = field(default_factory=dict)
    """Of a reference: gradients whose first axis is the sample, in which ties are looked for."""
    left_out: Mapping[str, str] = field(default_factory=dict)
    """Of a candidate: the tensors that it could not capture, by name, each with the reason."""
    assigned: frozenset[str] = frozenset()
    """The trainable weights that the pass itself changes, as spectral normalisation does."""


class Side(Protocol):
    def state(self) -> State: ...

    def observe(self, batch: Batch) -> Observation:
        """Leaves the state as it was."""

    def step(self, batch: Batch) -> Trace:
        """Take one training step as a user does. Returns the `loss` that it reported, if any."""


class Reference(Side, Protocol):
    @property
    def adaptive(self) -> bool:
        """Whether the optimizer's step is anything but linear in the gradient."""

    @property
    def scales_loss(self) -> bool:
        """Whether the optimizer skips a step whose gradients overflow."""

    def load(self, state: State) -> None:
        """Floats are cast to each variable's dtype. A twin ignores the slots."""

    def unload(self) -> None:
        """Free the large variables' memory while another side runs. Only `load` may follow."""

    def probe(self, batch: Batch) -> Observation:
        """As `observe`, but only the model's outputs, inputs' gradients and cotangents."""

    def apply(self, gradients: Mapping[str, np.ndarray | None]) -> None:
        """Have the optimizer take one step on these (unscaled) gradients."""


class Candidate(Side, Protocol):
    """Where the ranks are processes, each has a candidate, and lists cover its own rank."""

    def holdings(self) -> list[Held] | None:
        """How each weight and slot is stored; None for an engine that does not shard weights."""

    def output_changes(self, batch: Batch, weight: str, rank: int, training: bool) -> bool:
        """Whether the output, or in training the loss, changes while that rank's shard is NaN."""

    def collectives(self, batch: Batch) -> CollectiveLog | None:
        """The log of one forward and backward pass; None where the runtime keeps none."""

    def remarks(self) -> tuple[list[str], list[str]]:
        """The engine's own findings: what fails `placement`, and notes for the result."""

    def copies(self) -> dict[str, list[np.ndarray]]:
        """Each rank's copy of every replicated variable, by its name in `State`."""

    def save(self, folder: Path) -> None: ...

    def restore(self, folder: Path) -> None: ...


class Inputs(Protocol):
    @property
    def nudged(self) -> frozenset[str]:
        """The keys of the float inputs that are neither ids nor masks."""

    @property
    def generated(self) -> bool:
        """Whether `draw` gives new inputs each time, rather than the user's own."""

    def draw(self, rng: np.random.Generator) -> Batch: ...


class Experiment(Protocol):
    """A subject made ready for one job."""

    eps: float
    """Of the compute dtype."""
    notes: list[str]
    resumes: bool
    """Whether the `checkpoint` check applies."""

    @property
    def inputs(self) -> Inputs: ...

    @property
    def reference(self) -> Reference:
        """Holds the state from which both sides start."""

    @property
    def resume_size(self) -> int | None:
        """The world size at which to reload, if there is one. Read while no candidate is open."""

    def twin(self) -> Side | None:
        """The reference in float64. It also has `load`, `unload` and `probe`."""

    def candidate(
        self, world_size: int, float64: bool = False
    ) -> AbstractContextManager[Candidate]:
        """A new candidate in the starting state. Only one is open at a time."""


def backward_order(weights: Iterable[str], layers: Sequence[str]) -> list[str]:
    """Weights in the order in which a backward pass finishes them, given the layers' order."""
    position = {layer: index for index, layer in reversed(list(enumerate(layers)))}

    def owner(name: str) -> int:
        while name:
            name = name.rpartition("/" if "/" in name else ".")[0]
            if name in position:
                return position[name]
        return -1

    return sorted(weights, key=owner)[::-1]
