"""For an engine that promises the bits of one device: any gap in `forward` fails."""

from collections.abc import Mapping

import numpy as np

from parity.core.arrays import identical, widened
from parity.core.keys import Key
from parity.core.pieces import Value, join
from parity.core.sides import Batch, GivenState
from parity.frameworks.keras import backends
from parity.judge.verdict import Verdict
from parity.subjects.keras.recipe import Recipe, assign
from parity.subjects.keras.side import KerasSide


class Exactness:
    """Has a model of its own, which runs as the candidate does.

    The reference's programs can round at random and are compiled more quickly, and a compiler may
    give those other bits.
    """

    def __init__(self, recipe: Recipe) -> None:
        subject = recipe.build()
        recipe.compile(subject.model, subject)
        self._side = KerasSide(recipe, subject.model)

    def judge(
        self,
        verdict: Verdict,
        step: int,
        state: GivenState,
        batch: Batch,
        found: Mapping[Key, Value],
    ) -> None:
        with backends.current().compiling_quickly():
            assign(self._side.weights | self._side.buffers, state)
        for key, expected in self._side.observe(batch).trace.items():
            if key.check != "forward" or key not in found:
                continue
            gaps = [
                np.abs(widened(each) - widened(expected)).max()
                for each in join(found[key]).copies
                if each.shape == expected.shape and not identical(each, expected)
            ]
            if gaps:
                problem = f"it is {max(gaps):.3g} off, and this engine must give one device's bits"
                verdict.fact(key, step, problem)
