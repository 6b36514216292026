"""What the reference's ranks say of one step, as one process would have said it."""

from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

from parity.core.errors import CaseError
from parity.subjects.script.joining.layout import Layout
from parity.subjects.script.joining.passes import Passes
from parity.subjects.script.lines import Dropout, Place, Step
from parity.subjects.script.recording import Rank


def joined_step(layout: Layout, passes: Passes, ranks: Sequence[Rank], number: int) -> Step:
    steps = [each.steps[number] for each in ranks]
    if len({each.skipped for each in steps}) > 1:
        raise CaseError(
            f"The reference is wrong itself: loss scaling skips step {number} on only some of its "
            "ranks. Judge it against one rank."
        )

    def moved(name: str, numbers: dict[tuple[int, int], int]) -> dict[int, Any]:
        """A field that holds a rank's own numbers, as a list or as keys."""
        found: dict[int, Any] = {}
        for rank, own in enumerate(getattr(each, name) for each in steps):
            for key in (each for each in own if (rank, each) in numbers):
                found.setdefault(numbers[rank, key], own[key] if isinstance(own, dict) else None)
        return found

    unused, used = set[Place | None](), set[Place | None]()
    for run, step in zip(ranks, steps, strict=True):
        idle = set(step.unused)
        for line in run.tensors("output", number):
            (unused if line.place in idle else used).add(passes.place_of(run.rank, line.place))
    numbered: dict[str, Any] = {
        "batches": sorted(moved("batches", passes.numbers)),
        "reached": sorted(moved("reached", layout.variables)),
        **{name: list(moved(name, layout.layers)) for name in ("called", "roots", "random")},
        **{name: moved(name, layout.variables) for name in ("optimizers", "settings")},
        "unused": sorted(filter(None, unused - used)),
        "dropouts": _dropouts(layout, passes, steps),
    }
    others = (each.name for each in fields(Step) if each.name not in numbered)
    return Step(**numbered, **{name: _any([getattr(s, name) for s in steps]) for name in others})


def _any(values: Sequence[Any]) -> Any:
    """What holds for one rank holds for the run."""
    if isinstance(values[0], list):
        every = [each for own in values for each in own]
        return [each for at, each in enumerate(every) if each not in every[:at]]
    return next(filter(None, values), False if False in values and values[0] is None else values[0])


def _dropouts(layout: Layout, passes: Passes, steps: Sequence[Step]) -> list[Dropout] | None:
    """Of the ranks that share a pass and a stage, the first speaks for all."""
    found, speakers = [], dict[tuple[int, int], int]()
    for stage, rank in ((n, rank) for n, ranks in enumerate(layout.stages) for rank in ranks):
        if (own := steps[rank].dropouts) is None:
            return None
        for each in own:
            batch = passes.numbers.get((rank, each.batch), 0)
            if each.layers and not batch and each.batch in steps[rank].batches:
                return None
            if speakers.setdefault((stage, batch), rank) == rank:
                layers = [layout.layers[rank, layer] for layer in each.layers]
                found.append(replace(each, layers=layers, batch=batch))
    return found
