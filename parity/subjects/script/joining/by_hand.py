"""Along which axis a script has cut a weight of the reference's, where no runtime says so.

Ranks whose values differ have either shards or replicas that went wrong. The candidate tells which,
and the axis: its own parts of that weight must add up to the same tensor.
"""

import re
from collections.abc import Mapping, Sequence

from parity.core.errors import CaseError
from parity.subjects.script.joining.holders import Held, Parts, ranks_by_part
from parity.subjects.script.lines import Name, Shape


class Axes:
    def __init__(
        self,
        ours: Sequence[Held],
        theirs: Sequence[Mapping[Name, Held]],
        layout: Mapping[str, Sequence[str | None]],
    ) -> None:
        """`theirs` are the candidate's variables, by stage. `layout` is that of `--layout`."""
        self._theirs, self._layout = theirs, layout
        drawn = [each for each in ours if each.is_trained and not each.is_constant]
        self._is_one_model = any(len(each.parts) == 1 for each in drawn) or _share_losses(ours)
        """Or the ranks may each be training a model of their own."""
        self._splits = [
            (ranks_by_part(held.parts), len(other.parts))
            for held in drawn
            for other in self._namesakes(held)
            if len(held.parts) > 1 and self._between(held.parts, _blocks(other.parts)) is not None
        ]
        """Who has each part of some weight, and how many parts the candidate has of it."""

    def of(self, held: Held) -> int | None:
        """`held` has several parts. None if nothing shows that they are shards."""
        if _is_reduced_as_a_replica(held):
            return None
        if (axis := self._by_rule(held)) is not None:
            return axis
        found = (self._beside(held, other) for other in self._namesakes(held))
        return next((each for each in found if each is not None), None)

    def _namesakes(self, held: Held) -> list[Held]:
        found = (stage.get(held.name) for stage in self._theirs)
        return [each for each in found if each and each.copies]

    def _by_rule(self, held: Held) -> int | None:
        rules = (axes for each, axes in self._layout.items() if re.search(each, held.name[1]))
        cut = [axis for axis, name in enumerate(next(rules, ())) if name]
        if len(cut) != 1 or (whole := end_to_end(_blocks(held.parts), cut[0])) is None:
            return None
        for other in self._namesakes(held):
            theirs = end_to_end([copy[0].block for copy in other.copies], cut[0])
            if theirs and theirs[cut[0]] < whole[cut[0]]:
                return None
        return cut[0]

    def _beside(self, held: Held, other: Held) -> int | None:
        if not held.is_constant:
            return self._between(held.parts, _blocks(other.parts))
        # Its parts were told apart by their gradients, as a replica's that is not reduced are too.
        for ranks, count in self._splits:
            blocks = [copy[0].block for copy in other.copies[:count]]
            is_same = blocks == _blocks(held.parts)
            if ranks != ranks_by_part(held.parts) or (is_same and len(other.parts) < count):
                continue
            if (axis := self._between(held.parts, blocks)) is not None:
                return axis
        return None

    def _between(self, parts: Parts, theirs: Sequence[Shape]) -> int | None:
        """Where both sides have the same blocks, any axis will do."""
        ours = _blocks(parts)
        if ours == theirs and not self._is_one_model:
            return None
        wholes = ((axis, end_to_end(ours, axis)) for axis in range(len(ours[0])))
        return next((a for a, whole in wholes if whole and whole == end_to_end(theirs, a)), None)


def end_to_end(blocks: Sequence[Shape], axis: int) -> Shape | None:
    """The shape that they make along that axis, if they fit together."""
    if len({(len(each), each[:axis], each[axis + 1 :]) for each in blocks}) != 1:
        return None
    if axis >= len(first := blocks[0]):
        return None
    return (*first[:axis], sum(each[axis] for each in blocks), *first[axis + 1 :])


def not_placed(held: Held) -> CaseError:
    (first, *_), (second, *_), *_ = ranks_by_part(held.parts)
    if held.name[0] < 0:
        return CaseError(
            "The reference can't be put together: its optimizer steps a tensor that is in no "
            f"module, and that differs on ranks {first} and {second}, as a flat shard cut by hand "
            "does. Give a reference whose optimizer holds the model's own weights."
        )
    what = "gradients for" if held.is_constant else "first values of"
    return CaseError(
        f"The reference can't be put together: its ranks {first} and {second} have different "
        f"{what} {held.name[1]}, and nothing shows that those are shards. If they are replicas, "
        "the reference is wrong itself: judge it against one rank. If the script has cut it, name "
        "the axis with --layout."
    )


def _blocks(parts: Parts) -> list[Shape]:
    return [part[0][0].block for part in parts]


def _is_reduced_as_a_replica(held: Held) -> bool:
    first = held.copies[0][0]
    if len(held.told_apart_by("gradient", list(first.run.steps))) > 1:
        return False
    found = (first.run.get("gradient", step, first.variable.id) for step in first.run.steps)
    return any(each is not None and each.any() for each in found)


def _share_losses(ours: Sequence[Held]) -> bool:
    """Ranks along a model axis do."""
    runs = {each.run for held in ours for each in held.holders}
    losses = [[run.read(each).item() for each in run.tensors("loss", 1)] for run in runs]
    return all(losses.count(each) > 1 for each in losses if each)
