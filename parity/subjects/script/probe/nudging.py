"""Reads what a Keras or jax script is given, as a NumPy array."""

import numpy as np

from parity.calibrate.nudges import nudged
from parity.core.arrays import is_float
from parity.subjects.script.lines import Tensor
from parity.subjects.script.probe.process import Process


def given_for(process: Process, line: Tensor, nudge: float) -> np.ndarray | None:
    """What is to take the place of the script's own tensor, if anything is."""
    if not (given := process.given) or not (found := given.like(line)):
        return None
    array = given.read(found)
    if nudge and is_float(array):
        return nudged({0: array}, [0], nudge, process.seed_of_nudge(line))[0]
    return array
