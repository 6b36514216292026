"""Parses a compiled program's text, and follows values through its calls, loops and branches."""

import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

Tags = frozenset[Hashable]
"""What a caller knows of a value. Where paths meet, their tags are united."""
_Value = Tags | tuple["_Value", ...]

COLLECTIVES = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute")

_HEADER = re.compile(r"(?P<entry>ENTRY )?%?(?P<name>[\w.-]+) .*\{$")
_INSTRUCTION = re.compile(
    r"\s+(?P<root>ROOT )?%?(?P<name>\S+) = (?P<type>.+?) (?P<op>[a-z][\w-]*)"
    r"\((?P<operands>[^)]*)\)(?P<attributes>.*)"
)
_NAME = re.compile(r"%([\w.-]+)")


@dataclass(frozen=True)
class Instruction:
    name: str
    op: str
    type: str
    inside: str
    """What stands between its brackets."""
    attributes: str

    @property
    def operands(self) -> list[str]:
        return _NAME.findall(self.inside)

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """Of each array in its result."""
        found = re.findall(r"\[([\d,]*)\]", self.type)
        return [tuple(int(size) for size in each.split(",") if size) for each in found]

    def attribute(self, name: str) -> str:
        found = re.search(rf'\b{name}=("[^"]*"|\{{[^}}]*\}}|[^,\s]+)', self.attributes)
        return found[1].strip('"') if found else ""

    def computations(self, *attributes: str) -> list[str]:
        return [name for each in attributes for name in _NAME.findall(self.attribute(each))]


@dataclass(frozen=True)
class Site:
    """An instruction, as one chain of calls reaches it."""

    instruction: Instruction
    operands: tuple[Instruction, ...]
    callers: tuple[Instruction, ...]


Rule = Callable[[Site, list[Tags]], Tags]
"""The tags of a result, from those of the operands. It also gets the program's parameters."""


class Program:
    """An asynchronous pair stands as the one operation that it performs, and a copy."""

    def __init__(self, text: str) -> None:
        self._computations: dict[str, dict[str, Instruction]] = {}
        self._roots: dict[str, str] = {}
        self._entry = current = ""
        for line in text.splitlines():
            if header := _HEADER.match(line):
                self._computations[current := header["name"]] = {}
                self._entry = current if header["entry"] else self._entry
            elif current and (found := _INSTRUCTION.match(line)):
                fields = found.group("name", "op", "type", "operands", "attributes")
                _add(self._computations[current], Instruction(*fields))
                if found["root"]:
                    self._roots[current] = found["name"]
        if not self._entry:
            raise ValueError("the text of the compiled program has no ENTRY computation")

    def instructions(self) -> list[Instruction]:
        return [each for found in self._computations.values() for each in found.values()]

    def follow(self, rule: Rule) -> tuple[list[Tags], dict[Site, list[Tags]]]:
        """The tags of the program's results, and of the operands of each collective."""
        collectives: dict[Site, list[Tags]] = {}

        def run(name: str, given: Sequence[_Value], callers: tuple[Instruction, ...]) -> _Value:
            computation, values = self._computations[name], dict[str, _Value]()
            for each in computation.values():
                if each.op == "parameter" and callers:
                    values[each.name] = given[int(each.inside)]
                    continue
                names = each.operands
                site = Site(each, tuple(computation[n] for n in names), callers)
                values[each.name] = result(site, [values[n] for n in names])
            return values[self._roots[name]]

        def result(site: Site, operands: list[_Value]) -> _Value:
            each, callers = site.instruction, (*site.callers, site.instruction)
            match each.op, operands:
                case "tuple", _:
                    return tuple(operands)
                case "get-tuple-element", [tuple() as parts]:
                    return parts[int(each.attribute("index"))]
                case "copy" | "opt-barrier", [value, *_]:
                    return value
                case "call" | "fusion" | "async", _:
                    return run(each.computations("to_apply", "calls")[0], operands, callers)
                case "conditional", [_, *given]:
                    names = ("true_computation", "false_computation", "branch_computations")
                    branches = zip(each.computations(*names), given, strict=True)
                    return reduce(_merged, (run(name, [v], callers) for name, v in branches))
                case "while", [carried]:
                    condition, body = each.computations("condition", "body")
                    while (after := _merged(carried, run(body, [carried], callers))) != carried:
                        carried = after
                    run(condition, [carried], callers)
                    return carried
            tags = list(map(_flat, operands))
            if each.op not in COLLECTIVES:
                return rule(site, tags)
            collectives[site] = tags  # of a loop's last round, which has all that it can carry
            if len(tags) > 1 and len(tags) == len(each.shapes):  # XLA has combined several
                return tuple(rule(site, [one]) for one in tags)
            return rule(site, tags)

        found = run(self._entry, (), ())
        return list(map(_flat, found)) if isinstance(found, tuple) else [found], collectives


def _add(computation: dict[str, Instruction], each: Instruction) -> None:
    op, _, phase = each.op.rpartition("-")
    if phase == "start":
        each = replace(each, op=op)
    elif phase in ("update", "done"):
        each, start = replace(each, op="copy"), computation[each.operands[0]]
        while start.op == "copy":
            start = computation[start.operands[0]]
        if phase == "done" and start.op == op:  # the start's own type has its buffers too
            computation[start.name] = replace(start, type=each.type)
    computation[each.name] = each


def _flat(value: _Value) -> Tags:
    return frozenset().union(*map(_flat, value)) if isinstance(value, tuple) else value


def _merged(a: _Value, b: _Value) -> _Value:
    if isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b):
        return tuple(map(_merged, a, b))
    return _flat(a) | _flat(b)
