"""Rounding or bug? Runs both sides again in float64, and sees whether the gap is still there."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

from parity.jobs import Job
from parity.judge.floors import distance
from parity.results import TensorResult
from parity.running.expectation import changes
from parity.running.sides import Batch, Experiment, Side, State
from parity.running.twin import in_float64
from parity.spill import stored
from parity.trace import Key, Value, eps_of, first_copy

_CHECKS = ("forward", "loss", "gradient", "update", "state")
_MOST_STEPS = 10  # both sides run free, and in time even float64 drifts apart
_MOST_ROUNDING = 64 * eps_of("float32")  # relative, of a part that stays in float32


def survival(
    job: Job, experiment: Experiment, start: State, batches: Sequence[Batch], first: TensorResult
) -> str:
    """A sentence for the diagnosis, or nothing where the question does not arise."""
    if first.check not in _CHECKS or not first.gap or first.step > _MOST_STEPS:
        return ""
    key, batches = Key(first.check, first.name), batches[: first.step]
    try:
        twin: Any = experiment.twin()
        twin.load(start)
        expected = first_copy(_value(twin, key, batches))
        del twin
        with experiment.candidate(job.world_size, float64=True) as candidate:
            found = _value(candidate, key, batches)
        assert expected is not None and found is not None
        gaps = [
            distance(each, expected) for each in (found if isinstance(found, list) else [found])
        ]
    except KeyError:
        return ""  # the twin has no such tensor
    except Exception as error:
        return f"It could not be run again in float64 ({type(error).__name__})."
    norm = attrgetter("two" if first.norm == "2-norm" else "largest")
    gap = max(map(norm, gaps))
    if gap <= 0.05 * first.gap:
        return (
            f"The gap shrinks to {gap:.3g} in float64, so it depends on precision: look for a sum "
            "or a cast in too narrow a type. It is still more than the reference's own rounding."
        )
    if gap <= _MOST_ROUNDING * norm(distance(expected)):
        return (
            f"The gap survives in float64 ({gap:.3g}), but is no more than float32's rounding: it "
            "is a very small bug, or a part of the model computes in float32 whatever its policy."
        )
    return f"The gap survives in float64 ({gap:.3g}): it is a bug, not rounding."


def _value(side: Side, key: Key, batches: Sequence[Batch]) -> Value:
    *earlier, last = map(in_float64, batches)
    for batch in earlier:
        side.step(batch)
    if key in (trace := side.observe(last).trace):
        return trace[key]
    before = side.state()
    return (side.step(last) | stored(changes(before, side.state())))[key]
