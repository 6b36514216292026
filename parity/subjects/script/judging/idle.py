"""Weights that have yet to be trained, as under a warm-up from 0 or behind a factor of zeros.

Until then both sides have zeros, and comparing those shows nothing.
"""

from collections.abc import Iterator

from parity.core.keys import Key
from parity.core.wording import listed
from parity.judge.floors import distance
from parity.judge.verdict import Verdict
from parity.subjects.script.matching.wholes import Wholes
from parity.subjects.script.recording import Rank


class Training:
    """What a run of the reference did to each weight that an optimizer has."""

    def __init__(self, wholes: Wholes, run: Rank) -> None:
        self._last = max(run.steps)
        self._first_steps: dict[str, int] = {}
        """For each weight, the first step that gave it a gradient at a rate above 0."""
        self._in_the_graph: set[str] = set()
        stepped: set[str] = set()
        for number, step in run.steps.items():
            for whole in (each for each in wholes.values() if each.role == "weight"):
                if whole.variables[0] not in step.optimizers or whole.name in self._first_steps:
                    continue
                stepped.add(whole.name)
                if (gradient := whole.read(run, "gradient", number)) is None or step.skipped:
                    continue
                self._in_the_graph.add(whole.name)
                settings = step.settings.get(whole.variables[0], {})
                if (
                    settings.get("lr", settings.get("learning_rate")) != 0
                    and distance(gradient).two
                ):
                    self._first_steps[whole.name] = number
        self.waiting = sorted(stepped - self._first_steps.keys())

    @property
    def steps_needed(self) -> int:
        """A step after the last weight has begun to move shows whether the rest ever will."""
        if not self._first_steps:
            return self._last
        zeros = bool(self._in_the_graph.intersection(self.waiting))
        return max(self._first_steps.values()) + zeros

    def judge(self, verdict: Verdict) -> Iterator[str]:
        """Yields what was not exercised."""
        zeros = [name for name in self.waiting if name in self._in_the_graph]
        if zeros and (not self._first_steps or self.steps_needed > self._last):
            problem = (
                "no step so far has given it a gradient at a rate above 0, so only zeros were "
                "compared. Raise --steps, in a recording too"
            )
            for name in zeros:
                verdict.fact(Key.named("update", name), self._last, problem, if_so="inconclusive")
        elif zeros:
            yield f"The gradient or the rate of {listed(zeros)} is 0 in all these steps."
