"""Batches that reveal faults, drawn from a model's signature."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from parity.core.sides import Batch


@dataclass(frozen=True)
class Field:
    """How to draw one array."""

    shape: tuple[int, ...]
    dtype: str
    kind: Literal["normal", "ids", "mask", "one-hot", "simplex", "positive"] = "normal"
    count: int = 2
    """Ids are below this."""
    padded: bool = False
    """Id 0 is padding."""
    scale: float = 1.0
    """Of normal values."""


@dataclass(frozen=True)
class KerasInputs:
    fields: Mapping[str, Field]
    given: Batch = field(repr=False)
    nudged: frozenset[str]
    generated: bool
    world_size: int
    micro_batches: int = 1

    def draw(self, rng: np.random.Generator) -> Batch:
        filled: dict[tuple[int, ...], np.ndarray] = {}  # so that ids and their mask agree
        drawn = {name: self._draw(each, rng, filled) for name, each in self.fields.items()}
        return {**self.given, **drawn}

    def _draw(
        self, spec: Field, rng: np.random.Generator, filled: dict[tuple[int, ...], np.ndarray]
    ) -> np.ndarray:
        shape = spec.shape
        values: Any
        if spec.kind == "mask" or spec.padded:
            values = filled.setdefault(shape, self._mask(shape, rng))
            if spec.padded:
                values = values * _ids(
                    shape, min(1, spec.count - 1), spec.count, self.world_size, rng
                )
        elif spec.kind == "ids":
            values = _ids(shape, 0, spec.count, self.world_size, rng)
        elif spec.kind == "one-hot":
            values = rng.integers(shape[-1], size=(*shape[:-1], 1)) == np.arange(shape[-1])
        elif spec.kind == "normal":
            values = spec.scale * rng.standard_normal(shape, np.float32)
        else:
            values = rng.exponential(size=shape)
            if spec.kind == "simplex":
                values /= values.sum(axis=-1, keepdims=True)
        return np.asarray(values).astype(spec.dtype)

    def _mask(self, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
        """Micro-batches must weigh the same, even once some of their rows have been redrawn."""
        if self.micro_batches == 1:
            return _uneven_mask(shape, rng)
        rows = max(1, shape[0] // self.micro_batches)
        return np.resize(_uneven_mask((rows, *shape[1:]), np.random.default_rng(0)), shape)


def _ids(
    shape: tuple[int, ...], low: int, count: int, world_size: int, rng: np.random.Generator
) -> np.ndarray:
    """Ids from both edges of every rank's share of the vocabulary, and some of them twice."""
    ids = rng.integers(low, count, size=int(np.prod(shape)))
    starts = np.arange(world_size + 1) * -(-count // world_size)
    edges = np.unique(np.clip([*starts, *(starts - 1)], low, count - 1))
    chosen = np.tile(rng.permutation(edges), 2)[: ids.size // 2]
    ids[: chosen.size] = chosen
    return ids.reshape(shape[::-1]).T.copy()  # down the first columns, which are never padding


def _uneven_mask(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """Each row keeps its first entry at least, and the first row keeps all."""
    if len(shape) < 2:
        return np.asarray(rng.random(shape) < 0.7)
    lengths = rng.integers(max(1, shape[-1] // 3), shape[-1] + 1, size=(*shape[:-1], 1))
    lengths[0] = shape[-1]
    return np.arange(shape[-1]) < lengths
