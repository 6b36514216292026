"""What a tensor would be after some well-known mistakes, for the diagnosis."""

import contextlib
import functools
from collections.abc import Iterator

import numpy as np

from parity.core.arrays import is_float, widened
from parity.core.keys import Key
from parity.core.mesh import Mesh
from parity.core.sides import Batch, Experiment, State, Trace
from parity.judge.constants import MICRO_BATCHES

_BEHIND = (
    "It is what the reference had a step earlier: look for a stale copy, such as gathered or cast "
    "weights that are not refreshed after the optimizer's step."
)


def lookalikes(
    experiment: Experiment, mesh: Mesh, state: State, batch: Batch, earlier: Trace, key: Key
) -> Iterator[tuple[str, np.ndarray]]:
    """`earlier` has the reference's tensors of the step before."""
    if (before := earlier.get(key)) is not None:
        yield _BEHIND, before
    if key.is_variable or key.role not in ("weight", "loss", "named"):
        return
    lengths = list(dict.fromkeys(len(each) for each in batch.values() if each.ndim))
    for length in lengths[:1] if experiment.has_samples else lengths:
        for count in sorted(n for n in {*MICRO_BATCHES, *mesh.shape} if 1 < n <= length):
            parts = np.array_split(np.arange(length), count)
            for number in dict.fromkeys([count - 1, 0]):
                on_part = functools.partial(_take, length, parts[number])
                value = _value(experiment, state, {n: on_part(a) for n, a in batch.items()}, key)
                sentence = (
                    f"It comes from only part of the batch, block {number + 1} of {count}: look "
                    "for a gradient that is not synced over the data axis, or is cleared or "
                    "overwritten between micro-batches."
                )
                for factor in () if value is None else (1, 1 / count, count):
                    yield sentence, factor * widened(np.asarray(value))


def _take(length: int, rows: np.ndarray, array: np.ndarray) -> np.ndarray:
    return array[rows] if array.shape[:1] == (length,) else array


def _value(experiment: Experiment, state: State, batch: Batch, key: Key) -> np.ndarray | None:
    reference, value = experiment.reference, None
    with contextlib.suppress(Exception):  # it may be written for one size of batch
        reference.load(state)
        value = reference.observe(batch).trace.get(key)
    reference.unload()
    return value if value is not None and is_float(value) else None
