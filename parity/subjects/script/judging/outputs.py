"""Gathers the layers' outputs of one step for the judge."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial

import numpy as np

from parity.core.arrays import is_float
from parity.core.keys import Key
from parity.core.pieces import Joined, Value, join, stored_joins
from parity.core.spill import OnDemand
from parity.judge.floors import Floor
from parity.judge.step import Expected, Step, judge_step
from parity.judge.verdict import Verdict
from parity.subjects.script.judging.expected import Makers, ReferenceStep
from parity.subjects.script.lines import Tensor
from parity.subjects.script.matching.names import is_under
from parity.subjects.script.matching.outputs import Layers, Outputs
from parity.subjects.script.matching.placement import Placement
from parity.subjects.script.matching.rows import match_rows
from parity.subjects.script.recording import Rank

ROWS = Key("data", "the rows that enter the model", "", "input")


class OutputJudge:
    """What a step of training, one of inference and an evaluation have in common."""

    def __init__(
        self,
        verdict: Verdict,
        placement: Placement,
        layers: Sequence[Layers],
        reference: Rank,
        expectation: ReferenceStep,
        step: int,
    ) -> None:
        self._verdict, self._placement, self._layers = verdict, placement, layers
        self._reference, self._expectation, self._step = reference, expectation, step
        self._ranks = [each.run for each in layers]
        self._ours: Makers = {}
        self._theirs: dict[Key, Callable[[], Value]] = {}
        self._trace, self._found = OnDemand(self._ours), OnDemand(self._theirs)
        self._floors: dict[Key, Floor] = {}
        self._unseen: dict[Key, str] = {}
        self._rows = rows = match_rows(reference, self._ranks, step, verdict.mesh)
        self._total = sum(shape[0] for shape in rows.shapes.values())
        self.outputs: list[tuple[Tensor, np.ndarray]] = []
        """The candidate's layer outputs that were compared, each with the reference's line."""
        self.splits_batch = not rows.compared or any(
            len(each.rows) < self._total or each.columns or each.axis
            for each in rows.blocks.values()
        )
        """False if every rank is known to get all rows."""
        self.clipping_hides = False
        """A factor that is common to all gradients may not have shown."""

    def _compare(self, did: Step) -> None:
        verdict, lines = self._verdict, self._expectation.outputs
        compared = judge_step(verdict, abs(self._step), Expected(self._trace, self._floors), did)
        for key in (each for each in compared if each in lines):
            if len((found := join(compared[key])).copies) == 1 and not found.problem:
                self.outputs.append((lines[key], found.copies[0]))
        first, tokens = verdict.first_failure(), self._rows.tokens
        if tokens and first and first.key in lines and first.row.ratio is not None:
            expected = np.asarray(self._trace[first.key])
            found = join(self._found[first.key])
            verdict.diagnosis += tokens.first_apart(lines[first.key], expected, found)

    def _gather_outputs(self, expected: Expected, same_maths: Collection[Key] | None) -> set[Key]:
        """Returns those that may mean something else. A script does not say what its layers do."""
        outputs, guessed = Outputs(self._reference, self._layers, self._rows, self._step), set()
        # A dropout that is off changes nothing, so only its own output shows where it stands.
        applied = [each.layers for each in self._reference.steps[self._step].dropouts or ()]
        names = self._placement.wholes.names.layers
        dropouts = {
            layers[-1]
            for layers in filter(None, applied)
            if not any(is_under(name, names.get(layers[-1], "")) for name in names.values())
        }

        def placed() -> Iterator[tuple[Key, Joined]]:
            for key, line in self._expectation.outputs.items():
                value = expected.trace.get(key)
                if same_maths is not None and (
                    key not in same_maths or value is None or not is_float(value)
                ):
                    continue
                if value is None or not (found := outputs.like(line, value)):
                    self._unseen[key] = ""
                    continue
                is_open = same_maths is None and not self._expectation.is_steered(line)
                if is_open and (found.guessed or (key.role == "layer" and line.of not in dropouts)):
                    guessed.add(key)
                self._expect(key, key, expected)
                yield key, found.joined

        joins = stored_joins(placed())
        self._theirs |= {key: partial(joins.__getitem__, key) for key in joins}
        return guessed

    def _expect(self, key: Key, shown: Key, expected: Expected) -> None:
        self._ours[shown] = partial(expected.trace.__getitem__, key)
        self._floors[shown] = expected.floors.get(key, Floor())
