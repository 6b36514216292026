"""Both sides again in float64, where rounding is out of the way."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from parity.calibrate.nudges import nudged
from parity.calibrate.twin import in_float64
from parity.calibrate.updates import change
from parity.core.arrays import eps_of, is_float, widened
from parity.core.keys import REPORTED_LOSS, Key
from parity.core.mesh import Mesh
from parity.core.pieces import Joined, join, stored_joins
from parity.core.sides import Batch, Experiment, Side, State
from parity.judge import constants
from parity.judge.floors import Floor, distance
from parity.judge.scales import Scales
from parity.judge.verdict import Compared
from parity.processes.parent import progress

Tensor = tuple[int, Key]
"""A step, and which tensor of it."""


def tensor_of(compared: Compared) -> Tensor:
    return compared.row.step, compared.key


@dataclass(frozen=True)
class Rerun:
    """One tensor on both sides. All copies have the reference's shape."""

    expected: np.ndarray
    found: Joined
    exact: bool = False
    """Whether the code's own casts to narrower types were widened too, on both sides."""

    @cached_property
    def scales(self) -> Scales:
        return Scales.of(self.expected)

    @cached_property
    def gap(self) -> Floor:
        gap = Floor()
        for each in self.found.copies:
            gap |= self.scales.distance(self.expected, each)
        return gap

    @cached_property
    def share(self) -> float:
        """The largest error of an entry, as a share of that entry's scale."""
        if not self.gap.largest:
            return 0.0
        return float(np.max(np.abs(self.errors()) / self.entry_scales()))

    def exceeds(self, share: float) -> bool:
        return self.gap.largest > share * self.scales.least and self.share > share

    @cached_property
    def least_scale(self) -> float:
        """An entry that float32 would lose beside the largest is judged at this scale."""
        sizes = np.abs(widened(self.expected))
        unmasked = sizes[sizes < self.scales.masks_above]
        return eps_of("float32") * float(unmasked.max(initial=0.0))

    def entry_scales(self) -> np.ndarray:
        return np.maximum(widened(self.scales.each(self.expected)), self.least_scale)

    def errors(self) -> np.ndarray:
        """Of the worst copy."""
        worst = max(self.found.copies, key=lambda each: distance(each, self.expected).two)
        with np.errstate(invalid="ignore"):
            return np.nan_to_num(widened(worst) - widened(self.expected), posinf=0, neginf=0)


class Reruns:
    def __init__(
        self, experiment: Experiment, mesh: Mesh, start: State, batches: Sequence[Batch]
    ) -> None:
        self._experiment, self._mesh, self._start, self._batches = experiment, mesh, start, batches
        self._exactly = experiment.exactly()
        self.can_be_exact = self._exactly is not None

    def run(
        self, wanted: Collection[Tensor], nudge: float = 0.0, seed: int = 0, exact: bool = False
    ) -> dict[Tensor, Rerun]:
        """Both sides run free from the start. A tensor that either lacks is absent."""
        experiment = self._exactly if exact else self._experiment
        assert experiment
        last = max(step for step, _ in wanted)
        batches, weights = list(map(in_float64, self._batches[:last])), {}
        if nudge:
            weights = {key: each for key, each in self._start.items() if key.role == "weight"}
            weights = nudged(weights, weights, nudge, seed, graded=True, in_float64=True)
            inputs = experiment.inputs.nudged
            batches = [nudged(each, inputs, nudge, seed + 1, graded=True) for each in batches]
        if not (twin := experiment.twin()):
            return {}
        twin.load(self._start | weights)
        ours = _collected(twin, batches, wanted)
        del twin
        with experiment.candidate(self._mesh, float64=weights) as candidate:
            theirs = _collected(candidate, batches, wanted)
        return {
            tensor: Rerun(expected, found, exact)
            for tensor, joined in ours.items()
            if (expected := joined.first) is not None
            and is_float(expected)
            and (found := theirs.get(tensor, Joined())).first is not None
            and all(each.shape == expected.shape for each in found.copies)
        }

    def steady(self, suspects: dict[Tensor, Rerun]) -> set[Tensor]:
        """Those whose gap stays as it is when weights and inputs are nudged.

        A mistake is a smooth function of them. What a cast to a narrower type does is not, and such
        a cast survives a run in float64 that is not exact.
        """
        if not (self._start or self._experiment.inputs.nudged):
            return set()
        exact = any(each.exact for each in suspects.values())
        weights = {tensor: _weights(each) for tensor, each in suspects.items()}
        errors = {tensor: each.errors() * weights[tensor] for tensor, each in suspects.items()}
        sizes = {tensor: distance(each) for tensor, each in errors.items()}
        few = {
            t for t, size in sizes.items() if size.two**2 < constants.FEW_IN_GAP * size.largest**2
        }
        coarse = (constants.COARSE_NUDGE, constants.COARSE_CHANGE)
        if exact:
            coarse = (constants.EXACT_NUDGE, constants.EXACT_CHANGE)
        tests = [
            (constants.FINE_NUDGE, constants.FINE_CHANGE),
            *[coarse] * constants.COARSE_NUDGES_IF_FEW,
        ]
        steady = set(suspects)
        for seed, (nudge, share) in enumerate(tests):
            if not (wanted := steady & few if seed > 1 else set(steady)):
                break
            again = self.run(wanted, nudge, 2 * seed, exact)
            for tensor in wanted:
                other = again.get(tensor)
                if (
                    other is None
                    or other.expected.shape != errors[tensor].shape
                    or distance(other.errors() * weights[tensor], errors[tensor]).two
                    > share * sizes[tensor].two
                ):
                    steady.remove(tensor)
        return steady


def _weights(rerun: Rerun) -> np.ndarray | float:
    """Of each entry's error."""
    if rerun.exact:
        return 1 / rerun.entry_scales()
    uneven = rerun.gap.by_entry or rerun.gap.by_slice
    return 1 / rerun.scales.each(rerun.expected) if uneven else 1.0


def _collected(
    side: Side, batches: Sequence[Batch], wanted: Collection[Tensor]
) -> dict[Tensor, Joined]:
    def tensors() -> Iterator[tuple[Tensor, Joined]]:
        for step, batch in enumerate(batches, 1):
            progress()
            keys = {key for at, key in wanted if at == step}
            variables = {key for key in keys if key.is_variable}
            state = side.state() if variables else {}
            before = {
                k: v for k in variables & state.keys() if (v := join(state[k]).first) is not None
            }
            del state
            if of_pass := keys - variables - {REPORTED_LOSS}:
                trace = side.observe(batch).trace
                yield from (((step, key), join(trace[key])) for key in of_pass & trace.keys())
                del trace
            if step == len(batches) and keys == of_pass:
                return
            yield from (((step, k), join(v)) for k, v in side.step(batch).items() if k in keys)
            state = side.state() if variables else {}
            for key in variables & state.keys():
                yield (step, key), join(state[key]).mapped(partial(change, before, key))

    return stored_joins(tensors())
