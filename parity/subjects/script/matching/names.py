"""The names of one rank's layers and variables."""

from collections import Counter
from collections.abc import Iterable
from functools import cached_property

from parity.subjects.script.lines import Name
from parity.subjects.script.recording import Rank


class Names:
    """With one model in use, a name is its path in that. With several, their classes come first."""

    def __init__(self, rank: Rank, followers: bool = False) -> None:
        """`followers` are the other models: never called, but changed, as a moving average is."""
        self.rank, steps = rank, rank.steps.values()
        self.stepped = {each for step in steps for each in step.optimizers}
        self.reached = {each for step in steps for each in step.reached}
        in_use = [rank.layers[each] for step in steps for each in step.called]
        in_use += [rank.variables[each].names for each in self.reached]
        used = sorted({names[0][0] for names in in_use if names})
        if followers:
            idle = [v for v in rank.variables.values() if v.names and v.names[0][0] not in used]
            moving = [each for each in idle if _moves(rank, each.id)]
            used = sorted({each.names[0][0] for each in moving or idle})
            self.stepped, self.reached = set(), set()
        self.is_empty = not used or (followers and not moving)
        met: Counter[str] = Counter()
        self._prefixes = {}
        for model in used:
            met[label := rank.models[model]] += 1
            prefix = label if met[label] == 1 else f"{label}#{met[label]}"
            prefix = f"second {prefix}" if followers else prefix
            self._prefixes[model] = prefix if followers or len(used) > 1 else ""

    @cached_property
    def variables(self) -> dict[int, list[str]]:
        """Those of the models in use, and those that only an optimizer holds."""
        found, bare = {}, 0
        for key, each in self.rank.variables.items():
            if names := self._full(each.names):
                found[key] = names
            elif key in self.reached:
                found[key], bare = [f"parameter{bare}"], bare + 1
        return found

    @cached_property
    def layers(self) -> dict[int, str]:
        found = {key: self._full(names) for key, names in self.rank.layers.items()}
        return {key: names[0] for key, names in found.items() if names}

    def paths(self, variable: int) -> list[str]:
        """Its names without the model's, also in a model that it was taken out of."""
        return [path for _, path in self.rank.variables[variable].names]

    def _full(self, names: Iterable[Name]) -> list[str]:
        return [joined(self._prefixes[m], path) for m, path in names if m in self._prefixes]


def _moves(rank: Rank, variable: int) -> bool:
    first, last = (rank.find("value", step, variable) for step in (1, max(rank.steps)))
    return bool(first and last) and not rank.is_same(first, last)


def joined(*parts: str) -> str:
    return ".".join(filter(None, parts))


def parent(name: str) -> str:
    return name.rpartition(".")[0]


def leaf(name: str) -> str:
    return name.rpartition(".")[2]


def is_under(name: str, layer: str) -> bool:
    return not layer or name.startswith(f"{layer}.")


def _by_contents(variables: Iterable[str]) -> dict[tuple[int, ...], list[str]]:
    """The modules that hold just the variables with these numbers, innermost first."""
    held: dict[str, list[int]] = {}
    for number, name in enumerate(variables):
        while name := parent(name):
            held.setdefault(name, []).append(number)
    found: dict[tuple[int, ...], list[str]] = {}
    for module in sorted(held, key=len, reverse=True):
        found.setdefault(tuple(held[module]), []).append(module)
    return found


class Renaming:
    """From the names of a rank's modules to the reference's, learnt from its placed variables."""

    def __init__(self, pairs: Iterable[tuple[str, str]]) -> None:
        pairs = list(pairs)
        options: dict[str, set[str]] = {}
        self._renumbered: set[str] = set()
        for ours, theirs in pairs:
            ours, theirs = parent(ours), parent(theirs)
            options.setdefault(ours, set()).add(theirs)
            while ours and theirs:
                if leaf(ours) != leaf(theirs):
                    self._renumbered.add(parent(ours))
                ours, theirs = parent(ours), parent(theirs)
                options.setdefault(ours, set()).add(theirs)
        self._modules = {name: min(each) for name, each in options.items() if len(each) == 1}
        self._pair_by_contents(pairs)

    def _pair_by_contents(self, pairs: list[tuple[str, str]]) -> None:
        """Where the sides nest their layers differently, those with the same variables match."""
        ours, theirs = (_by_contents(pair[side] for pair in pairs) for side in (0, 1))
        for contents in (each for each in ours if each in theirs):
            if not any(self._modules.get(name) in theirs[contents] for name in ours[contents]):
                match = theirs[contents][0]
                self._modules = {
                    name: each for name, each in self._modules.items() if each != match
                }
                self._modules[ours[contents][0]] = match

    def of_module(self, name: str) -> str | None:
        if name in self._modules or not name:
            return self._modules.get(name)
        if parent(name) in self._renumbered and leaf(name).isdecimal():
            return None
        above = self.of_module(parent(name))
        return None if above is None else joined(above, leaf(name))

    def of_variable(self, name: str) -> str | None:
        module = self.of_module(parent(name))
        return None if module is None else joined(module, leaf(name))
