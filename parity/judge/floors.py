"""Each tensor's floor: how far rounding alone moves it, measured on the reference."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from parity import spill
from parity.trace import Key, Trace, Value, eps_of, is_float, widened

K = 4.0
"""A tensor passes if gap ≤ K · floor. docs/verdict.md has the study that fixes it."""

_CHUNK = 1 << 16  # copies of this many entries stay in the cache


@dataclass(frozen=True)
class Floor:
    two: float = 0.0
    """In the 2-norm."""
    largest: float = 0.0
    """In the max norm."""
    zero: bool = False
    """The tensor's true value is zero, so no relative error means anything."""

    def __or__(self, other: "Floor") -> "Floor":
        two, largest = max(self.two, other.two), max(self.largest, other.largest)
        return Floor(two, largest, self.zero or other.zero)

    def __mul__(self, factor: float) -> "Floor":
        return Floor(self.two * factor, self.largest * factor, self.zero)


def chunks(*arrays: np.ndarray) -> Iterator[tuple[int, list[np.ndarray]]]:
    """The arrays flat and a piece at a time, with its offset, in a type that holds them all."""
    floats = all(is_float(each) and each.itemsize <= 4 for each in arrays)
    flat = [each.reshape(-1) for each in arrays]
    for start in range(0, flat[0].size, _CHUNK):
        parts = [each[start : start + _CHUNK] for each in flat]
        yield start, [np.asarray(each, np.float32) if floats else widened(each) for each in parts]
    spill.release()


def distance(a: np.ndarray, b: np.ndarray | None = None) -> Floor:
    """The two norms of a − b, or of a, over the entries where that is finite."""

    def sizes(parts: list[np.ndarray]) -> np.ndarray:
        return np.abs(parts[0] if b is None else parts[0] - parts[1])

    two = largest = 0.0
    with np.errstate(invalid="ignore", over="ignore"):
        for _, parts in chunks(a) if b is None else chunks(a, b):
            part = sizes(parts)
            peak = scale = float(part.max())
            if 1e-12 < peak < 1e12:
                scale = 1.0
            elif peak:  # the squares would overflow or vanish, or are not finite
                part = sizes([widened(each) for each in parts])
                part = part[np.isfinite(part)]
                peak = scale = float(part.max(initial=0.0))
                part /= scale or 1.0
            two = math.hypot(two, scale * math.sqrt(part @ part))
            largest = max(largest, peak)
    return Floor(two, largest)


def nudged(
    arrays: Mapping[str, np.ndarray],
    names: Collection[str],
    size: float,
    seed: int,
    graded: bool = False,
    in_float64: bool = False,
) -> dict[str, np.ndarray]:
    """The arrays, with each entry of the named ones multiplied by 1 ± size.

    The same seed with the size negated gives the opposite nudge. A graded nudge takes any size up
    to twice that, so that the nudges of a few equal terms can't cancel.
    """
    rng = np.random.default_rng(seed)

    def moved(array: np.ndarray) -> np.ndarray:
        array = widened(array) if in_float64 else array
        draws = np.frombuffer(rng.bytes(array.size if graded else array.size // 8 + 1), np.uint8)
        draws = draws if graded else np.unpackbits(draws)[: array.size]
        factors = draws.astype(array.dtype if array.itemsize > 2 else np.float32)
        factors *= size * (4 / 255 if graded else 2)
        factors += 1 - size * (2 if graded else 1)
        factors *= array.reshape(-1)
        return np.asarray(factors, array.dtype).reshape(array.shape)

    return spill.stored((n, moved(each) if n in names else each) for n, each in arrays.items())


def in_any_order(shape: tuple[int, ...]) -> float:
    """In eps, the rounding of a sum over a tensor's rows, or along them, taken term by term.

    Nudges average out over a long sum, and the reference's kernel may add in a better order than
    the candidate's. n terms added in turn typically err by √n / 4 eps in the max norm.
    """
    return math.sqrt(max(math.prod(shape[:-1]), *shape[-1:], 0)) / 4


def least_rounding(eps: float, order: float) -> float:
    """Relative, for a sum that errs by `order` eps. Kernels accumulate in float32 or wider."""
    return max(eps, order * min(eps, eps_of("float32")))


def _of_any_order(trace: Trace) -> dict[Key, float]:
    """For each layer's output, the longest sum that it may have been through."""
    found, longest = {}, 0.0
    for key, value in trace.items():
        if key.check == "forward" and isinstance(value, np.ndarray):
            found[key] = longest = max(longest, in_any_order(value.shape))
    return found


def _of_equal_terms(trace: Trace) -> float:
    """Where m rows of the output are equal, as behind dead ReLUs, so are the terms that they add to
    a sum over the batch. Their roundings then add up rather than cancel, to about m / 16 eps."""
    most = 0
    for key, value in trace.items():
        is_output = (key.check, key.layer) == ("forward", "output")
        if is_output and isinstance(value, np.ndarray) and value.ndim and value.size:
            with np.errstate(all="ignore"):
                marks = (widened(value) * np.arange(1, value.shape[-1] + 1)).sum(axis=-1)
            most = max(most, np.unique(marks, return_counts=True)[1].max())
    return most / 16


class Calibration:
    """Collects the floors of one reference trace, from other runs of the reference's own code."""

    def __init__(self, reference: Trace, eps: float, forward: Trace | None = None) -> None:
        """`forward` has the layers' outputs, if `reference` does not."""
        self._eps = eps
        self._reference = {
            key: value
            for key, value in reference.items()
            if isinstance(value, np.ndarray) and is_float(value)
        }
        self._sizes = {key: distance(value) for key, value in self._reference.items()}
        self._true_sizes: dict[Key, float] = {}
        orders = _of_any_order(forward or reference)
        worst = max([*orders.values(), _of_equal_terms(forward or reference)])
        self._floors = {}
        for key, size in self._sizes.items():
            self._floors[key] = size * least_rounding(self._eps_at(key), orders.get(key, worst))

    def add(self, other: Trace) -> None:
        """Take in a nudged run."""
        for key, value in other.items():
            self.add_pair(key, self._reference.get(key), value)

    def add_pair(self, key: Key, a: Value, b: Value) -> None:
        if isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and a.shape == b.shape:
            self.raise_to(key, distance(a, b))

    def add_twin(self, twin: Trace) -> None:
        self.add(twin)
        for key, value in twin.items():
            if key in self._reference and isinstance(value, np.ndarray):
                self._true_sizes[key] = distance(value).largest

    def raise_to(self, key: Key, floor: Floor) -> None:
        if key in self._floors:
            self._floors[key] |= floor

    def floors(self) -> dict[Key, Floor]:
        """Tensors that are not floats get no floor: they must be equal."""
        in_layer: dict[tuple[str, str], float] = defaultdict(float)
        in_check: dict[str, float] = defaultdict(float)
        for key, size in self._sizes.items():
            peak = self._true_sizes.get(key, size.largest)
            in_layer[key.check, key.layer] = max(in_layer[key.check, key.layer], peak)
            in_check[key.check] = max(in_check[key.check], peak)

        floors = dict(self._floors)
        for key, floor in self._floors.items():
            if key.check != "gradient" and not floor.zero:
                continue
            eps, scale = self._eps_at(key), in_layer[key.check, key.layer]
            zero = floor.zero or self._is_zero(key, scale, eps, max(16 * eps, eps**0.5))
            # Where a whole layer is zero, such as the queries of a single token, the model gives
            # the scale. A gradient that has merely vanished is far above float64's rounding.
            if not zero and self._is_zero(key, in_check[key.check], 1e-13, 16 * eps):
                zero, scale = True, in_check[key.check]
            if zero:
                least = eps * scale
                floors[key] = floor | Floor(least * self._reference[key].size ** 0.5, least, True)
        return floors

    def _is_zero(self, key: Key, scale: float, in_twin: float, without: float) -> bool:
        """The last two are how small it must be, as shares of the scale."""
        if key in self._true_sizes:
            return self._true_sizes[key] < in_twin * scale
        # With no twin, a tensor is zero if it is tiny and a nudge changes it as much as it is.
        size = self._sizes[key]
        return size.largest < without * scale and size.two <= 2 * self._floors[key].two

    def _eps_at(self, key: Key) -> float:
        return max(self._eps, eps_of(self._reference[key].dtype))
