"""Both sides in exact float64: their passes and steps, with no cast to a narrower type."""

from collections.abc import Mapping

import numpy as np

from parity.calibrate.twin import in_float64
from parity.core.keys import Key
from parity.core.pieces import Value
from parity.core.sides import Batch, Observation, Trace
from parity.frameworks.torch.exact import scope
from parity.subjects.torch.candidate import ModuleCandidate
from parity.subjects.torch.own_step import OwnStepCandidate
from parity.subjects.torch.ranks import OnRank
from parity.subjects.torch.reference import ModuleReference


class ExactReference(ModuleReference):
    def observe(self, batch: Batch, with_weights: bool = True) -> Observation[np.ndarray | None]:
        with scope():
            return super().observe(batch, with_weights)

    def step(self, batch: Batch) -> Trace:
        with scope():
            return super().step(batch)


class _Exact(OnRank):
    """The module is built outside the scope, so that it is the one that was judged."""

    def observe(self, batch: Batch) -> Observation[Value]:
        self._fresh()
        with scope():
            return super().observe(batch)

    def step(self, batch: Batch) -> Mapping[Key, Value]:
        self._fresh()
        with scope():
            return super().step(batch)

    def _prepare(self, batch: Batch) -> None:
        with scope():
            super()._prepare(in_float64(batch))


class ExactCandidate(_Exact, ModuleCandidate): ...


class ExactOwnStepCandidate(_Exact, OwnStepCandidate): ...
