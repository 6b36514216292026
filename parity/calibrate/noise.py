"""From other runs of the reference's own code to each tensor's floor."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from parity.core import spill
from parity.core.arrays import eps_of, is_float, widened
from parity.core.keys import Key
from parity.core.sides import Trace
from parity.judge import constants
from parity.judge.floors import Floor, distance
from parity.judge.scales import Scales


@dataclass(frozen=True)
class Noise:
    """What is known of one float tensor of the reference. A recorded trace stores these fields."""

    entries: int
    eps: float
    size: Floor
    nudges: Floor = field(default_factory=Floor)
    """The furthest that a nudged run was from it."""
    twin_gap: Floor = field(default_factory=Floor)
    twin_size: Floor | None = None
    """Only from a twin that is float64 throughout."""

    @classmethod
    def of(cls, array: np.ndarray, eps: float) -> "Noise":
        return cls(array.size, max(eps, eps_of(array.dtype)), distance(array))

    def raised_to(self, floor: Floor) -> "Noise":
        return replace(self, nudges=self.nudges | floor)

    def beside(self, other: "Noise") -> "Noise":
        """Of two shards together. Each had scales of its own, so the shares are dropped."""

        def both(a: Floor, b: Floor) -> Floor:
            return Floor(math.hypot(a.two, b.two), max(a.largest, b.largest))

        size, nudges = both(self.size, other.size), both(self.nudges, other.nudges)
        return Noise(self.entries + other.entries, max(self.eps, other.eps), size, nudges)

    @property
    def floor(self) -> Floor:
        return self.size * self.eps | self.nudges | self.twin_gap

    @property
    def signal(self) -> float:
        """Its largest entry, or 0 if it is all rounding."""
        size = self.twin_size or self.size
        return size.largest if size.two > constants.SIGNAL * self.floor.two else 0.0


class Calibration:
    """Collects the noise of one reference trace."""

    def __init__(
        self,
        reference: Trace,
        eps: float,
        forward: Trace | None = None,
        inputs: Iterable[np.ndarray] = (),
    ) -> None:
        """`forward` has the layers' outputs, if `reference` does not. Where there are no layers,
        `inputs` tell how long the sums are, and give a scale."""
        self._reference, self._scales = reference, dict[Key, Scales]()
        self.noise: dict[Key, Noise] = {}
        for key, value in reference.items():
            if value is not None and is_float(value):
                self.noise[key], self._scales[key] = Noise.of(value, eps), scales_for(key, value)
        inputs, forward = list(inputs), forward or reference
        self._scale = max(
            (distance(each).largest for each in inputs if is_float(each)), default=0.0
        )
        longest = max((in_any_order(each.shape) for each in inputs), default=0.0)
        orders = {}
        for key in forward:
            if (key.role == "layer" or key.is_models_output) and (
                value := forward[key]
            ) is not None:
                orders[key] = longest = max(longest, in_any_order(value.shape))
        worst = max(longest, _of_equal_terms(forward))
        self.orders = {key: orders.get(key, worst) for key in self.noise}
        for key, noise in self.noise.items():
            self.raise_to(key, self._scales[key].at_least(noise.eps))

    def add(self, other: Trace, share: float = 1.0) -> None:
        """Take in a nudged run, at this share of how far it is."""
        for key, value in other.items():
            self.add_pair(key, self._reference.get(key), value, share)

    def add_pair(
        self, key: Key, a: np.ndarray | None, b: np.ndarray | None, share: float = 1.0
    ) -> None:
        if key in self.noise and a is not None and b is not None and a.shape == b.shape:
            gap = self._scales[key].distance(a, b)
            self.raise_to(key, replace(gap, two=gap.two * share, largest=gap.largest * share))

    def add_twin(self, twin: Trace) -> None:
        for key in self.noise:
            value, true = self._reference[key], twin.get(key)
            if value is not None and true is not None and true.shape == value.shape:
                found = {
                    "twin_gap": self._scales[key].distance(value, true),
                    "twin_size": distance(true),
                }
                self.noise[key] = replace(self.noise[key], **found)  # type: ignore[arg-type]

    def raise_to(self, key: Key, floor: Floor) -> None:
        if key in self.noise:
            self.noise[key] = self.noise[key].raised_to(floor)

    def floors(self) -> dict[Key, Floor]:
        """Tensors that are not floats get no floor: they must be equal."""
        return floors_of(self.noise, self.orders, self._scale)


def floors_of(
    tensors: Mapping[Key, Noise], orders: Mapping[Key, float], scale: float
) -> dict[Key, Floor]:
    """`orders` are from `in_any_order`. `scale` is for true zeros, if no other tensor gives one."""
    in_layer: dict[tuple[str, str], float] = defaultdict(float)
    in_check: dict[str, float] = defaultdict(float)
    for key, noise in tensors.items():
        in_check[key.check] = max(in_check[key.check], noise.signal)
        if key.role != "named":
            in_layer[key.check, key.layer] = max(in_layer[key.check, key.layer], noise.signal)
    floors = {}
    for key, noise in tensors.items():
        # Kernels accumulate in float32 or wider.
        long_sum = orders[key] * min(noise.eps, eps_of("float32"))
        floor = noise.floor | noise.size * long_sum
        by_entry, by_slice = (
            constants.ENTRY_MARGIN * max(share, long_sum) if share else 0.0
            for share in (floor.by_entry, floor.by_slice)
        )
        floors[key] = replace(floor, by_entry=by_entry, by_slice=by_slice)
        layer, check = in_layer[key.check, key.layer], in_check[key.check] or scale
        if _is_zero(key, noise, layer, check):
            least = noise.eps * (layer or check)
            if key.role == "named" and (shown := (noise.size | noise.nudges).largest):
                least = min(least, constants.TINY * shown)  # its neighbours may be unrelated to it
            floors[key] = Floor(floor.two, floor.largest) | Floor(
                least * noise.entries**0.5, least, zero=True
            )
    return floors


def scales_for(key: Key, reference: np.ndarray) -> Scales:
    """An optimizer magnifies the rounding of a few entries, so only a pass is judged by entry."""
    scales = Scales.of(reference) if key.check in ("forward", "outputs", "gradient") else Scales()
    spill.release()
    return scales


def in_any_order(shape: tuple[int, ...]) -> float:
    """In eps, the rounding of a sum over a tensor's rows, or along them, taken term by term.

    Nudges average out over a long sum, and the reference's kernel may add in a better order than
    the candidate's.
    """
    return math.sqrt(max(math.prod(shape[:-1]), *shape[-1:], 0)) * constants.SUM_IN_TURN


def _is_zero(key: Key, noise: Noise, in_layer: float, in_check: float) -> bool:
    """Whether it is all rounding. A tensor that is merely small is not: nudges leave it be."""
    if noise.nudges.zero or (key.check != "gradient" and key.role != "named"):
        return noise.nudges.zero
    if (true := noise.twin_size) is None:
        tiny = constants.TINY * noise.eps
        largest = max(max(tiny, noise.eps**0.5) * in_layer, tiny * in_check)
        return not noise.signal and noise.size.largest <= largest
    comparable = key.role != "named" or not noise.size.largest
    return (
        true.largest < noise.eps * in_layer
        or true.two <= constants.ZERO_IN_TWIN * noise.floor.two
        or (comparable and true.largest <= constants.VANISHED * in_check)
    )


def _of_equal_terms(trace: Trace) -> float:
    """Where rows of the output are equal, as behind dead ReLUs, so are the terms that they add to a
    sum over the batch."""
    most = 0
    for value in (trace[key] for key in trace if key.role == "output"):
        if value is not None and value.ndim and value.size:
            with np.errstate(all="ignore"):
                marks = (widened(value) * np.arange(1, value.shape[-1] + 1)).sum(axis=-1)
            most = max(most, np.unique(marks, return_counts=True)[1].max())
    return most * constants.EQUAL_TERMS
