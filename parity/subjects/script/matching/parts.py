"""Pairs the outputs of two layers that return them under other names, as in a port."""

from collections.abc import Sequence

from parity.subjects.script.lines import Tensor
from parity.subjects.script.probe.keras import BEFORE_ACTIVATION
from parity.subjects.script.recording import Rank


class Parts:
    """Of one step. torch's attention returns a tuple, and transformers' models a dict."""

    def __init__(self, reference: Rank, run: Rank, step: int) -> None:
        self._theirs, self._ours = (
            _by_layer(each.tensors("output", step)) for each in (reference, run)
        )
        self._is_a_port = reference.steps[step].uncompiled != run.steps[step].uncompiled

    def as_references(self, line: Tensor, layer: int) -> tuple[str | None, bool]:
        """The part of the reference's `layer`, and whether it can be no other."""
        ours, theirs = self._ours[line.of], self._theirs.get(layer, [])
        if not (self._is_a_port and theirs) or (line.part in theirs and ours == theirs):
            return line.part, True
        # A Keras layer's own activation is a separate step elsewhere. What it is given comes first.
        if line.part == ours[0] and BEFORE_ACTIVATION in (ours[0], theirs[0]):
            return theirs[0], True
        if BEFORE_ACTIVATION in ours:
            return None, False
        if set(ours) & set(theirs):
            return line.part, True
        return (theirs[0], len(ours) == len(theirs) == 1) if line.part == ours[0] else (None, False)


def _by_layer(lines: Sequence[Tensor]) -> dict[int, list[str]]:
    found: dict[int, dict[str, None]] = {}
    for line in lines:
        found.setdefault(line.of, {})[line.part] = None
    return {layer: list(parts) for layer, parts in found.items()}
