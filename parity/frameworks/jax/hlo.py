"""Reads the collectives out of a program that XLA has partitioned."""

import math
import re
from collections import Counter
from collections.abc import Mapping

from parity.core.holdings import CollectiveLog

_KINDS = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute")
_INSTRUCTION = re.compile(
    r"\s+(?:ROOT )?%?(?P<name>\S+) = (?P<type>.+?) (?P<op>[a-z][\w-]*)\((?P<operands>[^)]*)\)"
)
_MIXED = "<several sources>"


def collective_log(text: str, parameters: Mapping[str, tuple[str, int]]) -> CollectiveLog:
    """`parameters` gives the name and size of the weight behind each of the program's arguments.

    A weight counts as gathered when a collective turns a value made from that weight alone into
    one at least as large as the whole weight.
    """
    counts: Counter[str] = Counter()
    gathered = set()
    sizes = dict(parameters.values())
    sources: dict[str, str | None] = {}
    in_entry = False
    for line in text.splitlines():
        if not line.startswith(" "):
            in_entry = line.startswith("ENTRY")
        if not (found := _INSTRUCTION.match(line)):
            continue
        op = found["op"].removesuffix("-start")
        operands = [sources.get(each) for each in re.findall(r"%([\w.-]+)", found["operands"])]
        if op in _KINDS:
            counts[op] += 1
            results = [
                math.prod(int(size) for size in shape.split(",") if size)
                for shape in re.findall(r"\[([\d,]*)\]", found["type"])
            ]
            for source, size in zip(operands, results[-len(operands) :], strict=False):
                if source in sizes and size >= sizes[source] > 1:
                    gathered.add(source)
        if not in_entry:
            continue
        if op == "parameter":
            argument = re.search(r'op_name="([^"]*)"', line)
            sources[found["name"]] = parameters.get(argument[1] if argument else "", (_MIXED,))[0]
        else:
            distinct = {each for each in operands if each is not None}
            sources[found["name"]] = _MIXED if len(distinct) > 1 else next(iter(distinct), None)
    return CollectiveLog(dict(counts), frozenset(gathered))
