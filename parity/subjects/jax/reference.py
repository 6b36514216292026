"""The reference: the subject's loss and optimizer, on one device."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, TypeVar

import jax
import numpy as np

from parity.core.arrays import is_float, widened
from parity.core.errors import CaseError, in_reference
from parity.core.keys import Key
from parity.core.sides import Batch, GivenState, Observation, State, Trace
from parity.core.spill import stored
from parity.frameworks.jax import exact as widening
from parity.frameworks.jax import rounding
from parity.frameworks.jax.trees import Values
from parity.subjects.jax.optimizers import Optimizer, PlainSgd
from parity.subjects.jax.passes import LOSS, Passes

Result = TypeVar("Result")


@contextlib.contextmanager
def running_on(mesh: jax.sharding.Mesh | None, float64: bool = False) -> Iterator[None]:
    with jax.set_mesh(mesh), jax.enable_x64(True) if float64 else contextlib.nullcontext():
        try:
            yield
        except ValueError as error:
            if not str(error).startswith("The context mesh"):
                raise
            raise CaseError(
                "the case makes a mesh of its own, or calls jax.pmap over another axis. Use the "
                "job's: it is the last argument of step=, and the context mesh of both step= and "
                f"the loss ({error})"
            ) from None


def _in_float64(state: GivenState) -> State:
    """Without the slots, which the optimizer makes anew."""
    return {k: widened(v) if is_float(v) else v for k, v in state.items() if k.role != "slot"}


def fetched(values: Values) -> State:
    return stored((key, np.asarray(each)) for key, each in values.items())


class _Program(Generic[Result]):
    def __init__(self, function: Callable[..., Result], exact: bool) -> None:
        function = widening.of_pytrees(function) if exact else function
        self._plain, self._rounded = jax.jit(function), rounding.of_pytrees(function)

    def __call__(self, seed: int, *arguments: object) -> Result:
        return self._rounded(seed, *arguments) if seed else self._plain(*arguments)


class JaxReference:
    """It keeps its state in NumPy, and its programs are pure functions of that."""

    scales_loss = False

    def __init__(
        self,
        passes: Passes,
        optimizer: Optimizer,
        order: Sequence[Key],
        mesh: jax.sharding.Mesh,
        float64: bool = False,
        exact: bool = False,
        shows_layers: bool = False,
    ) -> None:
        self._outputs = _Program(passes.outputs, exact) if shows_layers else None
        self._order, self._mesh, self._float64 = order, mesh, float64
        self._pass = _Program(passes.plain if float64 else passes.with_cotangents, exact)
        self._apply = _Program(optimizer.apply, exact)
        self._init = jax.jit(optimizer.first_slots)
        self.adaptive = not isinstance(optimizer.rule, PlainSgd)
        self._variables: State = {}
        self._slots: State | None = None
        self._seed = 0

    def round_randomly(self, seed: int) -> None:
        self._seed = seed

    def state(self) -> State:
        if self._slots is None:
            with self._scope():
                self._slots = fetched(self._init(self._variables))
        return self._variables | self._slots

    def load(self, state: GivenState) -> None:
        """Without any slot, the optimizer starts afresh."""
        state = _in_float64(state) if self._float64 else state
        self._variables = {key: each for key, each in state.items() if key.role != "slot"}
        self._slots = {key: each for key, each in state.items() if key.role == "slot"} or None

    def unload(self) -> None:
        self._variables, self._slots = {}, None

    def probe(self, batch: Batch) -> Observation[np.ndarray | None]:
        return self.observe(batch)

    def observe(self, batch: Batch) -> Observation[np.ndarray | None]:
        with self._scope():
            found = self._pass(self._seed, self._variables, batch)
            trace = dict(self._outputs(self._seed, self._variables, batch)) if self._outputs else {}
        trace |= {LOSS: found.loss} | {key.gradient: found.gradients[key] for key in self._order}
        return Observation(fetched(trace), fetched(found.cotangents))

    def step(self, batch: Batch) -> Trace:
        with self._scope():
            found = self._pass(self._seed, self._variables, batch)
        self._update(found.gradients)
        self._variables |= fetched(found.buffers)
        return {}

    def apply(self, gradients: Trace) -> None:
        given = {key: gradients.get(key.gradient) for key in self._order}
        self._update(
            {k: np.zeros_like(self._variables[k]) if v is None else v for k, v in given.items()}
        )

    def _update(self, gradients: Values) -> None:
        state = self.state()
        with self._scope():
            after = fetched(self._apply(self._seed, state, gradients))
        self._variables = {key: after.get(key, each) for key, each in self._variables.items()}
        self._slots = {key: each for key, each in after.items() if key.role == "slot"}

    @contextlib.contextmanager
    def _scope(self) -> Iterator[None]:
        own = contextlib.nullcontext() if self._float64 or self._seed else in_reference()
        with running_on(self._mesh, self._float64), own:
            yield
