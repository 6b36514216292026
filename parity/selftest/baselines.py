"""In a worker: what the usual hand-written test says of the same two models.

That test takes the same steps on both sides, and compares rank 0's outputs at each step and the
weights at the end, with a fixed tolerance.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from parity.core.jobs import Job
from parity.core.pieces import join
from parity.frameworks.torch.tensors import from_numpy
from parity.loop.loading import build_subject
from parity.subjects.torch.experiment import ModuleExperiment


def usual_verdicts(job: Job) -> dict[str, bool]:
    """Whether each of the usual comparisons passes."""
    subject: Any = build_subject(job)
    experiment = ModuleExperiment(job, subject)
    batch, reference = experiment.inputs.batch, experiment.reference
    expected: list[np.ndarray] = []
    found: list[np.ndarray] = []
    with experiment.candidate(job.mesh) as candidate:
        for _ in range(job.steps):
            expected += [v for key, v in reference.forward(batch).items() if key.role == "output"]
            found += candidate.first("outputs", batch)
            reference.step(batch)
            candidate.step(batch)
        state = candidate.state()
        for key, weight in reference.state().items():
            if key.role == "weight":
                expected.append(weight)
                found.append(join(state[key]).copies[0])
    pairs = [(from_numpy(a), from_numpy(b)) for a, b in zip(found, expected, strict=True)]
    return {name: all(close(*pair) for pair in pairs) for name, close in _COMPARISONS.items()}


def _assert_close(found: Any, expected: Any) -> bool:
    try:
        torch.testing.assert_close(found, expected)
    except AssertionError:
        return False
    return True


_COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    "allclose": lambda found, expected: torch.allclose(found, expected, rtol=1e-6, atol=1e-6),
    "assert_close": _assert_close,
}
