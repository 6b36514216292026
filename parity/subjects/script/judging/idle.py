"""Weights that have yet to be trained, as under a warm-up from 0 or behind a factor of zeros.

Until then both sides have zeros, and comparing those shows nothing.
"""

from collections.abc import Iterator

from parity.core.keys import Key
from parity.core.wording import listed
from parity.judge.floors import distance
from parity.judge.verdict import Verdict
from parity.subjects.script.lines import Tensor
from parity.subjects.script.matching.wholes import Wholes
from parity.subjects.script.recording import Rank


class Training:
    """What a run of the reference did to each weight."""

    def __init__(self, wholes: Wholes, run: Rank) -> None:
        self._last = max(run.steps)
        weights = [each for each in wholes.values() if each.role == "weight"]
        self._stepped: dict[str, list[int]] = {each.name: [] for each in weights}
        """The steps at which an optimizer was given a gradient for it."""
        self._first_moves: dict[str, int] = {}
        """The first of those at which neither the gradient nor the rate was 0."""
        for number, step in run.steps.items():
            for whole in weights if not step.skipped else ():
                if not (line := whole.line(run, "gradient", number)):
                    continue
                self._stepped[whole.name].append(number)
                settings = step.settings.get(whole.variables[0], {})
                rate = settings.get("lr", settings.get("learning_rate"))
                if whole.name not in self._first_moves and rate != 0 and _largest(run, line):
                    self._first_moves[whole.name] = number
        self._zeros = [
            n for n, steps in self._stepped.items() if steps and n not in self._first_moves
        ]

    @property
    def wants_more(self) -> bool:
        """Two optimizers may take turns, and each is to have two steps."""
        waiting = (len(v) < 2 or name not in self._first_moves for name, v in self._stepped.items())
        return any(waiting) or self.steps_needed > self._last

    @property
    def steps_needed(self) -> int:
        """A step after the first move shows what is stale, and after the last what is still 0."""
        if not (moves := self._first_moves.values()):
            return self._last
        seconds = [steps[1] for steps in self._stepped.values() if len(steps) > 1]
        return max(min(moves) + 1, max(moves) + bool(self._zeros), *seconds)

    def judge(self, verdict: Verdict) -> Iterator[str]:
        """Yields what was not exercised."""
        zeros = self._zeros
        if zeros and (max(self._first_moves.values(), default=self._last) == self._last):
            problem = (
                "no step so far has given it a gradient at a rate above 0, so only zeros were "
                "compared. Raise --steps, in a recording too"
            )
            for name in zeros:
                verdict.fact(Key.named("update", name), self._last, problem, if_so="inconclusive")
        elif zeros:
            yield f"The gradient or the rate of {listed(zeros)} is 0 in all these steps."


def _largest(run: Rank, line: Tensor) -> float:
    return distance(run.read(line)).largest if line.largest is None else line.largest
