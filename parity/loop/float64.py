"""Rounding or bug? Runs both sides again in float64, and sees whether the gap is still there."""

from collections.abc import Sequence
from functools import partial
from operator import attrgetter

from parity.calibrate.twin import in_float64
from parity.calibrate.updates import change
from parity.core.arrays import eps_of, is_float
from parity.core.errors import in_a_sentence
from parity.core.keys import Key
from parity.core.mesh import Mesh
from parity.core.pieces import Joined, join
from parity.core.records import TensorResult
from parity.core.sides import Batch, Experiment, Side, State
from parity.judge import constants
from parity.judge.floors import distance


def survival(
    experiment: Experiment,
    mesh: Mesh,
    start: State,
    batches: Sequence[Batch],
    first: TensorResult,
    key: Key,
) -> str:
    """A sentence for the diagnosis, or nothing where the question does not arise."""
    if first.check != key.check or key.check == "checkpoint":
        return ""
    if not first.gap or first.step > constants.MOST_STEPS_RERUN:
        return ""
    try:
        if not (twin := experiment.twin()):
            return ""
        twin.load(start)
        expected = _value(twin, key, batches[: first.step]).first
        del twin
        if expected is None or not is_float(expected):
            return ""
        with experiment.candidate(mesh, float64=True) as candidate:
            found = _value(candidate, key, batches[: first.step])
    except Exception as error:
        return f"It could not be run again in float64: {in_a_sentence(error)}."
    if found.first is None or any(each.shape != expected.shape for each in found.copies):
        return ""
    norm = attrgetter("two" if first.norm == "2-norm" else "largest")
    gap = max(norm(distance(each, expected)) for each in found.copies)
    if gap <= constants.SHRUNK * first.gap:
        return (
            f"The gap shrinks in float64, to {gap:.3g}, so it depends on precision: look for a sum "
            "or a cast in too narrow a type. It is still more than the reference's own rounding."
        )
    if gap <= constants.STAYS_IN_FLOAT32 * eps_of("float32") * norm(distance(expected)):
        return (
            f"The gap survives in float64 ({gap:.3g}), but is no more than float32's rounding: it "
            "is a very small bug, or a part of the model computes in float32 whatever its policy."
        )
    return f"The gap survives in float64 ({gap:.3g}): it is a bug, not rounding."


def _value(side: Side, key: Key, batches: Sequence[Batch]) -> Joined:
    *earlier, last = map(in_float64, batches)
    for batch in earlier:
        side.step(batch)
    if not key.is_variable:
        trace = side.observe(last).trace
        return join(trace[key] if key in trace else side.step(last).get(key))
    before = join(side.state().get(key)).first
    side.step(last)
    moved = partial(change, {} if before is None else {key: before}, key)
    return join(side.state().get(key)).mapped(moved)
