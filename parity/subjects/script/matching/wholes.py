"""The reference's variables, each once and whole."""

import math
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from parity.core.errors import CaseError
from parity.core.keys import Key
from parity.subjects.script.lines import Kind, Tensor
from parity.subjects.script.matching.names import Names, parent
from parity.subjects.script.recording import Rank


@dataclass
class Whole:
    name: str
    aliases: list[str]
    shape: tuple[int, ...]
    role: str
    variables: list[int] = field(default_factory=list)
    """The one that the optimizer steps, and then any copies of it, such as one in 16 bits."""
    trained: bool = False

    @property
    def key(self) -> Key:
        role = "weight" if self.role == "weight" else "buffer"
        return Key.of_variable(self.name, parent(self.name), role)  # type: ignore[arg-type]

    def line(self, run: Rank, kind: Kind, step: int, part: str = "") -> Tensor | None:
        return run.find(kind, step, self.variables[0], part)

    def start_line(self, run: Rank, step: int) -> Tensor | None:
        return self.line(run, "start", step) or self.line(run, "value", step)

    def read(self, run: Rank, kind: Kind, step: int, part: str = "") -> np.ndarray | None:
        if (line := self.line(run, kind, step, part)) is None:
            return None
        array = run.read(line)
        array = array if line.factor == 1 else np.asarray(array * line.factor, array.dtype)
        is_flat = run.variables[self.variables[0]].start is not None and array.ndim
        return array.reshape(self.shape) if is_flat and array.size == self.size else array

    def start(self, run: Rank, step: int) -> np.ndarray | None:
        given = self.read(run, "start", step)
        return self.read(run, "value", step) if given is None else given

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Wholes(dict[str, Whole]):
    def __init__(self, survey: Rank, followers: bool = False) -> None:
        super().__init__()
        self.survey, self.names = survey, Names(survey, followers)
        self.are_followers = followers
        by_path: dict[str, set[str]] = {}
        for key, aliases in self.names.variables.items():
            variable = survey.variables[key]
            if (line := survey.find("value", 1, key)) is None:
                continue
            shape, name = variable.whole or line.shape, aliases[0]
            if math.prod(line.shape) != math.prod(shape):
                raise CaseError(f"the reference holds only a part of {name}: it must be unsharded")
            role = "frozen" if followers and variable.role == "weight" else variable.role
            whole = self.setdefault(name, Whole(name, aliases, shape, role))
            whole.variables.insert(0 if key in self.names.stepped else len(whole.variables), key)
            whole.trained |= key in self.names.reached
            for path in self.names.paths(key):
                by_path.setdefault(path, set()).add(name)
        uses = Counter(alias for each in self.values() for alias in each.aliases)
        self._by_alias = {path: min(each) for path, each in by_path.items() if len(each) == 1}
        self._by_alias |= {a: w.name for w in self.values() for a in w.aliases if uses[a] == 1}

    def named(self, *names: str | None) -> Whole | None:
        return next((self[self._by_alias[n]] for n in names if n and n in self._by_alias), None)

    def first_value(self, whole: Whole) -> np.ndarray:
        value = whole.read(self.survey, "value", 1)
        assert value is not None
        return value
