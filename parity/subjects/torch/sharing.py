"""On a rank: how its loss and its inputs' gradients count towards those of the whole batch."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from parity.core.blocks import Blocks
from parity.core.keys import Key
from parity.core.pieces import Piece, join
from parity.core.sides import Batch
from parity.frameworks.torch.groups import from_every_rank
from parity.frameworks.torch.tensors import pieces, to_numpy
from parity.judge.floors import distance
from parity.subjects.torch.passes import input_key
from parity.subjects.torch.survey import Survey

InputGradients = Sequence[Mapping[Key, torch.Tensor | None]]
"""Of each micro-batch."""


class Share:
    def __init__(self, survey: Survey, blocks: Blocks, batch: Batch) -> None:
        self._survey, self._blocks = survey, blocks
        self._inputs = {input_key(name): (name, each.shape) for name, each in batch.items()}
        self._of_loss = self._of_gradients = next(blocks.divisors())

    def of_outputs(self) -> dict[Key, float]:
        """The size of this rank's block of each output, as a multiple of an even share."""
        found = {}
        for key in self._survey.with_role("output"):
            shape, layout = self._survey.shapes[key], self._survey.layouts.get(key, ())
            if (index := self._blocks.index(shape, layout)) and math.prod(shape):
                found[key] = (
                    math.prod(map(len, index)) * self._blocks.count(layout) / math.prod(shape)
                )
        return found

    def settle(
        self, loss: torch.Tensor | None, gradients: InputGradients, own_backward: bool
    ) -> None:
        """Decide once, on the first batch, between a sum and a mean along each axis. A collective.

        The inputs' gradients follow the loss, unless what is reported may not be what was
        differentiated: the candidate has code of its own for it, or has combined the ranks' losses.
        """
        self._of_loss = self._of_gradients = 1
        everyone = from_every_rank((self.loss(loss), self.input_gradients(gradients)))
        losses = [piece for own, _ in everyone for piece in own]
        if not losses:
            return
        total = float(join(losses).copies[0])
        self._of_loss = self._of_gradients = self._nearest(total, self._survey.loss)
        if gradients and (
            own_backward
            or len({piece.array.tobytes() for piece in losses if piece.array is not None}) == 1
        ):
            wholes = [
                join([p for _, own in everyone for p in own[key]]).first for key in everyone[0][1]
            ]
            size = math.hypot(*(distance(each).two for each in wholes if each is not None))
            self._of_gradients = self._nearest(size, self._survey.input_gradients)

    def loss(self, loss: torch.Tensor | None) -> list[Piece]:
        if loss is None:
            return []
        blocks = self._blocks
        return [Piece(blocks.rank, to_numpy(loss), term=blocks.term(), factor=1 / self._of_loss)]

    def input_gradients(self, gradients: InputGradients) -> dict[Key, list[Piece]]:
        """An input that every block has all of gets a term from each."""
        found: dict[Key, list[Piece]] = {}
        for blocks, of_micro_batch in zip(self._blocks.micro_batches(), gradients, strict=False):
            for key, gradient in of_micro_batch.items():
                name, shape = self._inputs[key]
                layout = self._survey.batch_layouts.get(name, ())
                found.setdefault(key, []).extend(
                    replace(
                        blocks.placed(each, shape, layout),
                        term=(each.term, blocks.term(layout)),
                        factor=each.factor / self._of_gradients,
                    )
                    for each in (
                        [Piece(blocks.rank, None)] if gradient is None else pieces(gradient)
                    )
                )
        return found

    def _nearest(self, total: float, wanted: float) -> int:
        return min(self._blocks.divisors(), key=lambda divisor: abs(total / divisor - wanted))
