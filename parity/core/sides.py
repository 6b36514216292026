"""What the step loop needs of a subject, whatever its kind and framework.

All that crosses these interfaces is NumPy and picklable, so a side can be in other processes. A
plain function is a side with no variables, whose step does nothing.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, Protocol, TypeVar, runtime_checkable

import numpy as np

from parity.core.holdings import CollectiveLog, Holding
from parity.core.keys import Key, Role
from parity.core.mesh import Mesh
from parity.core.pieces import Value
from parity.core.records import Check
from parity.core.results import Result

Batch = dict[str, np.ndarray]
"""Inputs, targets and sample weights, flat. Only the sides know how they nest."""
Trace = Mapping[Key, np.ndarray | None]
"""A reference's tensors, in the order of the run. None is a gradient that autodiff did not give."""
State = dict[Key, np.ndarray]
"""The whole value of every variable. The arrays are never changed in place."""
GivenState = Mapping[Key, np.ndarray]
"""A state whose arrays may be made as they are read, so it is best read one at a time."""

V_co = TypeVar("V_co", covariant=True)


@dataclass(frozen=True)
class Observation(Generic[V_co]):
    """One forward and backward pass."""

    trace: Mapping[Key, V_co]
    """`forward` in execution order, then `loss`, then `gradient` in backward order."""
    cotangents: Mapping[Key, np.ndarray] = field(default_factory=dict)
    """Of a reference: the gradients of layers' outputs, in which ties are looked for."""
    left_out: Mapping[Key, str] = field(default_factory=dict)
    """Of a candidate: the tensors that it could not capture, each with the reason."""
    assigned: frozenset[Key] = frozenset()
    """The trainable weights that the pass itself changes, as spectral normalisation does."""


@dataclass(frozen=True)
class Remarks:
    """An engine's own findings."""

    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    """Each fails `placement`."""
    only_splits_batch: bool = False
    """Every rank has a part of the batch to itself, so it is right if no weight is split."""
    may_be_whole: bool = False
    """That is right for another reason: the optimizer's state is split, or the subject says so."""
    hides_slots: bool = False
    """The optimizer's state can't be matched to the weights, so only the updates show it."""


class Side(Protocol):
    def state(self) -> Mapping[Key, Value]: ...

    def observe(self, batch: Batch) -> Observation[Value]:
        """Leaves the state as it was, or else only `step` on the same batch may follow."""

    def step(self, batch: Batch) -> Mapping[Key, Value]:
        """Take one training step as a user does. Returns the `loss` that it reported, if any."""


class Twin(Protocol):
    """The reference in float64."""

    def state(self) -> State: ...

    def observe(self, batch: Batch) -> Observation[np.ndarray | None]: ...

    def step(self, batch: Batch) -> Trace: ...

    def load(self, state: GivenState) -> None:
        """Floats are cast to each variable's dtype. A twin ignores the slots."""

    def unload(self) -> None:
        """Free the large variables' memory while another side runs. Only `load` may follow."""

    def probe(self, batch: Batch) -> Observation[np.ndarray | None]:
        """As `observe`, but it may leave out layers' outputs and weights' gradients."""


@runtime_checkable
class CanStopEarly(Protocol):
    def forward(self, batch: Batch) -> Trace:
        """The `forward` tensors of `observe`, with no backward pass."""


class Reference(Twin, Protocol):
    @property
    def adaptive(self) -> bool:
        """Whether the optimizer's step is anything but linear in the gradient."""

    @property
    def scales_loss(self) -> bool:
        """Whether the optimizer skips a step whose gradients overflow."""

    def round_randomly(self, seed: int) -> None:
        """From now on, move each intermediate result by up to its last bit; 0 stops that."""

    def apply(self, gradients: Trace) -> None:
        """Have the optimizer take one step on these (unscaled) gradients."""


class Candidate(Side, Protocol):
    """Where the ranks are processes, each has a candidate, which answers for its own rank."""

    def remarks(self) -> Remarks: ...

    def holdings(self) -> list[Holding] | None:
        """How each weight and slot is stored; None if there is no `placement` to prove."""


class ShardedCandidate(Candidate, Protocol):
    """One that has holdings."""

    def output_changes(self, batch: Batch, weight: Key, rank: int, training: bool) -> bool:
        """Whether the output, or in training the loss, changes while that rank's shard is NaN."""

    def collectives(self, batch: Batch) -> CollectiveLog | None:
        """The log of one forward and backward pass; None where the runtime keeps none."""


class ResumingCandidate(Candidate, Protocol):
    """One whose experiment `resumes`."""

    def save(self, folder: Path) -> None: ...

    def restore(self, folder: Path) -> None: ...


class Inputs(Protocol):
    @property
    def nudged(self) -> frozenset[str]:
        """The names of the float inputs that are neither ids nor masks."""

    @property
    def generated(self) -> bool:
        """Whether `draw` gives new inputs each time, rather than the user's own."""

    def draw(self, rng: np.random.Generator) -> Batch: ...


@dataclass(frozen=True)
class GivenInputs:
    batch: Batch
    nudged: frozenset[str]
    generated: bool = False

    def draw(self, rng: np.random.Generator) -> Batch:
        return dict(self.batch)


class Experiment(ABC):
    """A subject made ready for one job."""

    eps: float
    """Of the compute dtype."""
    inputs: Inputs
    reference: Reference
    """Holds the state from which both sides start."""
    notes: list[str]
    checks: tuple[Check, ...] = ("forward", "loss", "gradient", "update")
    """These are inconclusive if nothing is compared or waived under them."""
    has_samples: bool = True
    """Whether the inputs' first axis counts samples. If not, they are one sample together."""
    random: bool = False
    """Whether the reference draws random numbers."""
    calibrated: bool = True
    """False if no floor is needed at all."""
    reruns_cheaply: bool = True
    """Whether a small one is worth running in float64 even when nothing looks amiss."""
    steps_on_gradients: bool = False
    """Whether `apply` on a pass's gradients does all that the reference's `step` does."""
    resumes: bool = False
    """Whether the `checkpoint` check applies."""
    wrong_meshes: tuple[Mesh, ...] = ()
    """Those that `resume_mesh` has tried, and on which the candidate gave wrong results."""
    guessed: tuple[Role, ...] = ()
    """Forward tensors that may have been misplaced. Right gradients and loss clear them."""

    @abstractmethod
    def twin(self) -> Twin | None: ...

    @abstractmethod
    def candidate(
        self, mesh: Mesh, float64: State | None = None
    ) -> AbstractContextManager[Candidate]:
        """A new candidate in the starting state. Only one is open at a time.

        Given `float64`, it computes in float64, and those variables start with those values.
        """

    def exactly(self) -> "Experiment | None":
        """The same, but its float64 sides widen the code's own casts too, or else raise."""
        return None

    def begin_step(self, step: int) -> None:  # noqa: B027
        """The states that the reference is given from now on are those before this step."""

    def clipped(self, gradients: Trace) -> bool | None:
        """Whether the reference's step on these gradients clipped them; None if it never would."""
        return None

    def resume_mesh(self) -> Mesh:
        """On which to reload the checkpoint. It is asked while no candidate is open."""
        raise NotImplementedError

    def annotated(self, result: Result) -> Result:
        """The result, with whatever only this kind of subject knows."""
        return result


class StartOver(Exception):
    """The candidate has shown that the job needs another experiment, as for a narrower dtype."""

    def __init__(self, experiment: Callable[[], Experiment]) -> None:
        super().__init__()
        self.experiment = experiment
