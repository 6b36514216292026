"""One of the candidate's variables on one rank, and what is known of where it lies."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from parity.subjects.script.lines import Variable, index_from
from parity.subjects.script.matching.names import Names
from parity.subjects.script.matching.search import Cut, flat_cut, is_constant
from parity.subjects.script.matching.wholes import Whole
from parity.subjects.script.recording import Rank


@dataclass(eq=False)
class Shard:
    run: Rank
    variable: Variable
    names: list[str]
    paths: list[str]
    shape: tuple[int, ...]
    reached: bool
    """It has had a gradient."""
    stepped: bool
    """And an optimizer has it."""

    @property
    def name(self) -> str:
        return self.names[0]

    def first_value(self) -> np.ndarray:
        lines = (self.run.find("value", step, self.variable.id) for step in self.run.steps)
        return self.run.read(next(filter(None, lines)))

    @cached_property
    def constant(self) -> bool:
        return is_constant(self.first_value()) and math.prod(self.shape) > 1

    def declared_in(self, whole: Whole) -> Cut | None:
        """As the runtime has it; or whole, if it has the shape of the whole."""
        variable = self.variable
        if (variable.whole or self.shape) != whole.shape:
            return None
        if variable.start is not None:
            return flat_cut(0, variable.start, math.prod(self.shape))
        return Cut(index_from(variable.index))


def shards_of(names: Names) -> list[Shard]:
    run, found = names.rank, []
    for key, aliases in names.variables.items():
        line = next(filter(None, (run.find("value", step, key) for step in run.steps)), None)
        if line and math.prod(line.shape):
            reached = key in names.reached
            stepped = reached and key in names.stepped
            variable, paths = run.variables[key], names.paths(key)
            found.append(Shard(run, variable, aliases, paths, line.shape, reached, stepped))
    return found
