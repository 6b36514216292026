"""Picks one split for each layer, so that a column split feeds a row split where it can.

Between such a pair the activation stays in shards, and the pair costs one all-reduce each way.
"""

import math
from dataclasses import dataclass, replace

from tensor_parallel_keras.planning.recording import OUTPUT, Flow
from tensor_parallel_keras.planning.rules import Split


@dataclass(frozen=True)
class Option:
    """A split that fits the world size, and the length of the axis that it cuts."""

    split: Split
    length: int
    divides: bool

    def because(self, why: str) -> "Option":
        return replace(self, split=replace(self.split, reason=f"{self.split.reason}, {why}"))


def choose(options: dict[str, list[Option]], flow: Flow) -> dict[str, Split]:
    """One of each layer's `options`, which are listed best first."""
    consumers = flow.consumers()
    chosen: dict[str, Option] = {}
    for name, producers in flow.producers.items():
        if name in chosen:
            continue
        # A producer with another consumer would have to be gathered anyway.
        feeding = [p for p in sorted(producers) if consumers[p] - {OUTPUT} == {name} and p != name]
        best = {p: chosen.get(p) or options[p][0] for p in feeding if options.get(p)}
        for row in _rows(options.get(name, [])):
            columns = {p: c for p, c in best.items() if _lines_up(c, flow.output_shapes[p], row)}
            if any(OUTPUT not in consumers[producer] for producer in columns):
                fresh = {
                    p: c.because(f"into {name}") for p, c in columns.items() if p not in chosen
                }
                chosen.update(fresh)
                chosen[name] = row.because(f"after {', '.join(columns)}")
                break
    for name, choices in options.items():
        if choices and name not in chosen:
            chosen[name] = _alone(choices, forks=len(consumers.get(name, ())) > 1)
    return {name: option.split for name, option in chosen.items()}


def _on_heads(option: Option) -> bool:
    return option.split.even and option.split.input_axis is None


def _rows(options: list[Option]) -> list[Option]:
    """The options that consume shards. A projection onto heads is the start of a pair."""
    rows = [o for o in options if o.split.input_axis is not None and not o.split.last_resort]
    return [row for row in rows if row.split.even or not _on_heads(options[0])]


def _lines_up(column: Option, shape: tuple[int, ...], row: Option) -> bool:
    """Whether the sizes allow the axis that `row` consumes to be the one that `column` leaves."""
    if column.split.output_axis is None or column.split.last_resort:
        return False
    if column.length == row.length:
        return True
    if not (column.divides and row.divides):
        return False
    if column.split.even and not row.split.even:  # the heads were flattened on the way
        return row.length % math.prod(shape[column.split.output_axis :]) == 0
    # Key and value heads are repeated, and a fused kernel makes several tensors at once.
    return row.length % column.length == 0 or column.length % row.length == 0


def _alone(options: list[Option], forks: bool) -> Option:
    """An output that forks, like a residual stream, is best made whole once, by a row split."""
    if forks and options[0].split.input_axis is None and options[0].split.output_axis is not None:
        for row in _rows(options):
            if row.divides and row.split.output_axis is None:
                return row.because("as its output is used more than once")
    return options[0]
