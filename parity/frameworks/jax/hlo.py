"""Reads the collectives out of a program that XLA has partitioned."""

import math
from collections import Counter
from collections.abc import Collection, Mapping
from typing import NamedTuple

from parity.core.holdings import CollectiveLog
from parity.frameworks.jax.hlo_flow import COLLECTIVES, Program, Site, Tags


class _Source(NamedTuple):
    name: str
    size: int
    """Of the whole weight, or of the one layer that a loop has taken from a stack."""


_MIXED = _Source("<several sources>", 0)
_OWN_ROWS, _WEIGHT = "what differs between the devices", "a weight"


def collective_log(text: str, parameters: Mapping[str, tuple[str, int]]) -> CollectiveLog:
    """`parameters` gives the name and size of the weight behind each of the program's arguments.

    A weight counts as gathered when a collective turns a value made from that weight alone into
    one at least as large as the whole weight.
    """

    def rule(site: Site, operands: list[Tags]) -> Tags:
        if site.instruction.op == "parameter":
            known = parameters.get(site.instruction.attribute("op_name"))
            return frozenset({_Source(*known) if known else _MIXED})
        source = _only(frozenset().union(*operands))
        if source is None:
            return frozenset()
        return frozenset({source._replace(size=source.size // _layers(site))})

    program, gathered = Program(text), set()
    for site, operands in program.follow(rule)[1].items():
        for tags, shape in zip(operands, site.instruction.shapes[-len(operands) :], strict=False):
            if (source := _only(tags)) and math.prod(shape) >= source.size > 1:
                gathered.add(source.name)
    counts = Counter(each.op for each in program.instructions() if each.op in COLLECTIVES)
    return CollectiveLog(dict(counts), frozenset(gathered))


def shares_batch(text: str, split_inputs: Collection[str], weights: Collection[str]) -> bool:
    """Whether a device's own part of the inputs meets a weight, or only the gathered batch does.

    The arguments are given by name. That an input is gathered does not tell: XLA may gather ids
    for an embedding's gradient alone.
    """

    def rule(site: Site, operands: list[Tags]) -> Tags:
        op, tags = site.instruction.op, frozenset().union(*operands)
        if op == "parameter":
            name = site.instruction.attribute("op_name")
            return frozenset([_OWN_ROWS] * (name in split_inputs) + [_WEIGHT] * (name in weights))
        if op in ("partition-id", "replica-id"):  # with which it cuts its part out again
            return frozenset({_OWN_ROWS})
        if op in ("all-gather", "all-reduce") and _WEIGHT not in tags:
            return frozenset()
        return tags

    return any({_OWN_ROWS, _WEIGHT} <= each for each in Program(text).follow(rule)[0])


def _only(tags: Tags) -> _Source | None:
    sources = [each for each in tags if isinstance(each, _Source)]
    return _MIXED if len({each.name for each in sources}) > 1 else max(sources, default=None)


def _layers(site: Site) -> int:
    """Of how many this takes one, if it is a scan's slice of a stack."""
    if site.instruction.op != "dynamic-slice" or all(c.op != "while" for c in site.callers):
        return 1
    stack, taken = site.operands[0].shapes[0], site.instruction.shapes[0]
    return stack[0] if len(stack) > 1 and taken == (1, *stack[1:]) else 1
