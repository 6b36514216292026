"""Chooses the values that take the place of the reference's own at each mark.

It is asked before a program runs, so it follows the steps by itself.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from parity.core.arrays import eps_of
from parity.frameworks.jax.marks import Mark
from parity.subjects.script.lines import Kind, Tensor
from parity.subjects.script.probe.jax import kinds
from parity.subjects.script.probe.nudging import given_for
from parity.subjects.script.probe.process import Process

Shape = tuple[int, ...]


class Given:
    def __init__(self, process: Process) -> None:
        self._process, self._step = process, 1
        self._has_passed = self._has_gradients = False

    def at(self, mark: Mark, types: Sequence[Any]) -> dict[int, np.ndarray]:
        """By position among the mark's arrays."""
        step, kind = self._step, mark.kind
        if kind == kinds.AFTER:
            self._step, self._has_passed, self._has_gradients = step + 1, False, False
        self._has_passed |= kind == kinds.PASS
        if kind == kinds.GRADIENTS and self._has_passed and not self._has_gradients:
            self._has_gradients = True
            return self._values("gradient", step, types, dict(enumerate(range(len(types)))))
        if not (given := self._process.given) or not self._has_passed:
            return {}
        if kind in (kinds.PASS, kinds.WEIGHTS, kinds.BEFORE):
            shapes = {line.of: line.shape for line in given.tensors("start", step)}
            return self._values("start", step, types, places_of(shapes, types))
        return {}

    def value(self, kind: Kind, step: int, variable: int, dtype: Any) -> np.ndarray | None:
        nudge = self._process.orders.nudge
        if kind == "gradient" and nudge:
            nudge = eps_of("float32")
        array = given_for(self._process, Tensor(kind=kind, step=step, of=variable), nudge)
        return None if array is None else array.astype(dtype)

    def _values(
        self, kind: Kind, step: int, types: Sequence[Any], places: Mapping[int, int]
    ) -> dict[int, np.ndarray]:
        found = {
            at: self.value(kind, step, number, types[at].dtype) for number, at in places.items()
        }
        return {at: each for at, each in found.items() if each is not None}


def places_of(shapes: Mapping[int, Shape], arrays: Sequence[Any]) -> dict[int, int]:
    """Where each variable is among the arrays, up to the first that is not there.

    They come in the same order, though `jax.grad` may have them under other names and among others.
    """
    found, rest = {}, iter(enumerate(arrays))
    for number in sorted(shapes):
        at = next((at for at, each in rest if tuple(each.shape) == shapes[number]), None)
        if at is None:
            break
        found[number] = at
    return found
