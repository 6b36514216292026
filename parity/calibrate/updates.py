"""The floors of an optimizer's step, which magnifies the rounding of the gradients."""

from collections.abc import Iterator, Mapping

import numpy as np

from parity.calibrate.noise import Calibration
from parity.core.arrays import eps_of, is_float
from parity.core.keys import Key
from parity.core.pieces import Value, join
from parity.core.sides import GivenState, Reference, State, Trace
from parity.core.spill import stored
from parity.judge.constants import TYPICAL_ENTRY, K
from parity.judge.floors import Floor, distance


def change(before: GivenState, key: Key, value: np.ndarray) -> np.ndarray:
    """Weights and moving statistics are judged by how far they moved, which a step decides."""
    old = None if key.role == "slot" else before.get(key)
    if old is None or not is_float(value) or old.shape != value.shape:
        return value
    with np.errstate(invalid="ignore"):
        return np.asarray(
            np.subtract(value, old, dtype=np.float32 if value.itemsize < 4 else value.dtype)
        )


def changes(before: GivenState, after: State) -> Iterator[tuple[Key, np.ndarray]]:
    return ((key, change(before, key, value)) for key, value in after.items())


def calibration_of_step(
    stepped: Trace, before: GivenState, eps: float, observed: Trace | None = None
) -> Calibration:
    calibration = Calibration(stepped, eps, observed)
    # A change is no finer than the stored value that it is read from.
    for key, value in before.items():
        if key.role != "slot" and is_float(value):
            calibration.raise_to(key, distance(value) * eps_of(value.dtype))
    return calibration


class Replays:
    """Runs the reference's optimizer alone from one state, on gradients that have these floors."""

    def __init__(self, reference: Reference, state: State, floors: Mapping[Key, Floor]) -> None:
        self._reference, self._state, self._floors = reference, state, floors
        self._gradients = [key.gradient for key in state if key.role == "weight"]

    def carry_over(self, observed: Trace, stepped: Trace, calibration: Calibration) -> None:
        """Carry each gradient's floor through the optimizer, to its update and its slots.

        Adam magnifies the rounding of the few entries that are nearly zero, and three draws may
        all happen to be small in just those entries. So all entries are moved by the floor.
        """
        floors, adaptive = self._floors, self._reference.adaptive
        gradients = {key: observed.get(key) for key in self._gradients}
        for key, value in stepped.items():
            gradient, floor = gradients.get(key.gradient), floors.get(key.gradient)
            if gradient is None or floor is None or value is None:
                continue
            if floor.zero:
                calibration.raise_to(key, Floor(zero=True))
            if not adaptive and (size := distance(gradient).two):
                calibration.raise_to(key, floor * (distance(value).two / size))
        if not adaptive:
            return
        exact = self._replay(gradients)
        gradients |= stored(
            (key, _toward_zero(each, floors[key]))
            for key, each in gradients.items()
            if each is not None and each.size
        )
        for key, value in self._replay(gradients).items():
            if not is_float(value):
                continue
            moved = distance(value, exact[key])
            # A slot's worst entry follows the gradient's worst, not its typical one.
            gradient, floor = gradients.get(key.gradient), floors.get(key.gradient)
            if key.role == "slot" and floor and floor.two and gradient is not None:
                moved = Floor(
                    moved.two, moved.largest * floor.largest / _typical(floor, gradient.size)
                )
            calibration.raise_to(key, moved)

    def on_candidates_gradients(
        self, found: Mapping[Key, Value], weights: list[Key], eps: float
    ) -> tuple[State, dict[Key, Floor]]:
        """The updates of these weights, and their floors, from gradients that have passed.

        In 16 bits an adaptive optimizer turns the rounding of small gradients into whole steps.
        The candidate's training step may round them differently again, so each entry of its update
        may lie anywhere that moving the gradient by its floor takes the reference's.
        """
        centre = {key: join(found.get(key)).first for key in self._gradients}

        def moved(sign: int) -> State:
            shifted = dict(centre)
            for key, each in centre.items():
                if each is not None and (floor := self._floors.get(key)):
                    shift = sign * floor.largest * ((each != 0) | floor.zero)
                    shifted[key] = np.asarray(each + shift, each.dtype)
            return self._replay(shifted)

        replays = [moved(sign) for sign in (0, -1, 1)]
        updates = {key: replays[0][key] for key in weights}
        calibration = calibration_of_step(updates, self._state, eps)
        for key in weights:
            reach = np.stack([each[key] for each in replays])
            low, high = reach.min(axis=0), reach.max(axis=0)
            if (theirs := join(found.get(key)).first) is not None and theirs.shape == low.shape:
                updates[key] = np.asarray(np.fmin(np.fmax(theirs, low), high), low.dtype)
            # So that the sensitivity owns up to that freedom.
            if (widths := (high - low)[high > low]).size:
                slack = float(np.median(widths)) / 2 / K
                calibration.raise_to(key, Floor(slack * widths.size**0.5, slack))
        return updates, calibration.floors()

    def _replay(self, gradients: Trace) -> State:
        self._reference.load(self._state)
        self._reference.apply(gradients)
        after = {k: v for k, v in self._reference.state().items() if k.role in ("weight", "slot")}
        self._reference.unload()
        return stored(changes(self._state, after))


def _typical(floor: Floor, size: int) -> float:
    """How far rounding may well move any one entry."""
    return min(floor.largest, TYPICAL_ENTRY * floor.two / size**0.5)


def _toward_zero(gradient: np.ndarray, floor: Floor) -> np.ndarray:
    shift = _typical(floor, gradient.size)
    signs = np.where(gradient < 0, -1, 1) if floor.zero else np.sign(gradient)
    return np.asarray(gradient - shift * signs, gradient.dtype)
