"""The ranks' losses, over all micro-batches, as one number.

Each may be a term of a sum or of a mean, or a copy. Which of those is right depends on what is done
to the gradients afterwards, so every reading is allowed here, and the gradients decide.
"""

from collections.abc import Sequence

import numpy as np

from parity.subjects.script.recording import Rank


def nearest_reading(
    expected: np.ndarray, reference: Rank, ranks: Sequence[Rank], step: int
) -> np.ndarray | None:
    """The reading that is nearest to the reference's loss; None if no rank has one."""
    terms = [
        float(run.read(line).item()) * line.factor
        for run in ranks
        for line in run.tensors("loss", step)
    ]
    if not terms:
        return None
    passes = len(reference.tensors("loss", step))
    counts = [each for each in range(1, len(terms) + 1) if len(terms) % each == 0]
    readings = [sum(terms) * times / count for count in counts for times in {1, passes}]
    nearest = min(readings, key=lambda each: abs(each - float(expected)))
    return np.asarray(nearest, expected.dtype)
