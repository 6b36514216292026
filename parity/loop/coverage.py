"""The paths that a job never ran. A pass says nothing about them."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from parity.calibrate.expectation import Expectation
from parity.core.keys import Key
from parity.core.mesh import Mesh
from parity.core.pieces import Place, selection
from parity.core.sides import Experiment
from parity.core.wording import listed
from parity.judge import ranks
from parity.judge.floors import distance


class Coverage:
    """Gathered from the reference, over all steps."""

    def __init__(self, experiment: Experiment, mesh: Mesh) -> None:
        self._experiment, self._mesh = experiment, mesh
        self._reached: dict[Key, bool] = {}
        self._idle_ranks: dict[Key, set[int]] = {}
        self._idle_experts: dict[Key, set[int]] = {}
        self._clipped: list[bool] = []
        self._moved = False

    @property
    def never_trained(self) -> bool:
        return bool(self._reached) and not any(self._reached.values())

    def add(self, expectation: Expectation, layouts: Mapping[Key, Sequence[Place]]) -> None:
        trace = expectation.observed.trace
        for key, gradient in trace.items():
            if key.role != "weight":
                continue
            reached = gradient is not None and bool(distance(gradient).largest)
            self._reached[key] = self._reached.get(key, False) or reached
            if gradient is None or not reached:
                continue
            places = [each for each in layouts.get(key.owner, ()) if each.index]
            parts = [(each.rank, gradient[selection(each.index)]) for each in places]
            idle = {rank for rank, part in parts if part.size}
            idle -= {rank for rank, part in parts if part.any()}
            self._idle_ranks[key] = self._idle_ranks.get(key, idle) & idle
            if gradient.ndim == 3:  # a stack of matrices
                idle = set(np.flatnonzero(~gradient.any(axis=(1, 2))).tolist())
                self._idle_experts[key] = self._idle_experts.get(key, idle) & idle
        updates = (v for k, v in expectation.stepped.trace.items() if k.role == "weight")
        self._moved = self._moved or any(each is not None and each.any() for each in updates)
        if (clipped := self._experiment.clipped(trace)) is not None:
            self._clipped.append(clipped)

    def unexercised(self, failed: bool) -> Iterator[str]:
        if idle := [key.name for key, reached in self._reached.items() if not reached]:
            yield (
                f"No gradient reached {listed(sorted(idle))}: it is unused, detached or an expert "
                "that got no token."
            )
        for key, idle_ranks in self._idle_ranks.items():
            if idle_ranks:
                yield (
                    f"No gradient reached the shard of {key.name} on "
                    f"{ranks.in_words(idle_ranks, self._mesh)}: give it ids that do."
                )
        for key, experts in self._idle_experts.items():
            if experts:
                which = listed([str(each) for each in sorted(experts)], 8)
                yield f"No gradient reached index {which} of {key.name}, as with an idle expert."
        if self._clipped and not any(self._clipped):
            yield "Clipping never clipped: lower its limit, or make the gradients larger."
        # A job that has failed may have stopped before the reference's first update.
        if any(self._reached.values()) and not (self._moved or failed):
            yield "The optimizer never stepped: if it accumulates or warms up, raise --steps."
