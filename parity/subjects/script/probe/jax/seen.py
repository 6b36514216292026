"""A marked array as each device holds it."""

from dataclasses import dataclass, replace

import jax
import numpy as np

from parity.core.errors import CaseError
from parity.core.pieces import Index, Piece, join, selection
from parity.frameworks.jax import tensors
from parity.frameworks.jax.taps_private import Position


@dataclass(frozen=True)
class Seen:
    shape: tuple[int, ...]
    """As the script's code has it. Under `pmap` and `shard_map` that is one device's."""
    pieces: dict[int, Piece]
    """By device. Those with the same term are parts of one array."""
    is_per_device: bool

    @classmethod
    def of(cls, array: jax.Array, position: Position = ()) -> "Seen":
        shape, pieces = array.shape[len(position) :], {}
        for piece in tensors.pieces(array):
            index = piece.index or tuple(map(range, array.shape))
            leading, own = [*zip(index, position, strict=False)], index[len(position) :]
            if any(len(along) > 1 for along, turn in leading if turn is None):
                raise CaseError("the compiler has gathered the devices' values of a marked array")
            if all(turn is None or turn in along for along, turn in leading):
                at = tuple(0 if turn is None else along.index(turn) for along, turn in leading)
                term = tuple(along[0] for along, turn in leading if turn is None)
                part = None if own == tuple(map(range, shape)) else own
                values = np.asarray(np.asarray(piece.array)[at])
                pieces[piece.rank] = Piece(piece.rank, values, part, term=term)
        return cls(shape, pieces, None in position)

    @property
    def is_split(self) -> bool:
        return any(each.index for each in self.pieces.values())

    def index_on(self, device: int) -> Index | None:
        return self.pieces[device].index if device in self.pieces else None

    def on(self, device: int | None = None, index: Index | None = None) -> np.ndarray:
        """That part of it, or else all. A device that holds none of it gets the first one's."""
        own = self.pieces[device if device in self.pieces else min(self.pieces)]
        if own.index == index:
            return np.asarray(own.array)
        parts = [replace(each, term=()) for each in self.pieces.values() if each.term == own.term]
        whole = own.array if own.index is None else join(parts).first
        return np.asarray(whole)[selection(index)]
