"""What the marks of one step have shown."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from parity.frameworks.jax import layers
from parity.frameworks.jax.marks import Mark
from parity.subjects.script.probe.jax import kinds
from parity.subjects.script.probe.jax.seen import Seen

Named = dict[str, Seen]
_MOST_READ = 8
"""A pass that reads more arrays has frozen weights among them, which can't be told from data."""


@dataclass
class Batch:
    """One call of a Flax model, or else one pass."""

    inputs: Named = field(default_factory=dict)
    outputs: list[tuple[str, Named]] = field(default_factory=list)
    """Each with its layer."""


@dataclass
class OpenStep:
    passes: list[list[Seen]] = field(default_factory=list)
    """The weights of each."""
    batches: list[Batch] = field(default_factory=list)
    losses: list[Seen] = field(default_factory=list)
    passed: list[Seen] = field(default_factory=list)
    """The gradients of the last pass."""
    buffers: Named = field(default_factory=dict)
    gradients: Named | None = None
    states: list[Named] = field(default_factory=list)
    """Of each transformation that the script calls."""
    before: Named = field(default_factory=dict)
    devices: set[int] = field(default_factory=set)
    narrowest: set[str] = field(default_factory=set)
    """The type of each of its compiled programs."""
    draws: bool = False

    def add(self, mark: Mark, arrays: Sequence[Seen]) -> None:
        named = dict(zip(mark.names, arrays, strict=True))
        if mark.kind == kinds.PASS:
            self.passes.append(list(arrays))
            self.batches.append(Batch())
        elif not self.passes:  # as the update of a moving average after a step
            return
        self.devices.update(device for each in arrays for device in each.pieces)
        batch = self.batches[-1]
        match mark.kind:
            case layers.INPUTS if not batch.inputs:
                batch.inputs = named
            case layers.INPUTS if _shapes(named) == _shapes(batch.inputs):
                self.batches.append(Batch(inputs=named))
            case kinds.READS if not batch.inputs:
                batch.inputs = _data_among(named)
            case layers.BUFFERS:
                self.buffers = named | self.buffers
            case layers.OUTPUT:
                batch.outputs.append((mark.layer, named))
            case kinds.PASSED:
                self.losses.append(arrays[0])
                self.passed = list(arrays[1:])
            case kinds.GRADIENTS if self.gradients is None:
                self.gradients = named
            case kinds.SLOTS:
                self.states.append(named)
            case kinds.BEFORE:
                self.before = named

    def slots(self) -> Iterator[tuple[str, str, Seen]]:
        """Each with its weight and its name. The first weight has those of none, as a count."""
        for number, state in enumerate(self.states):
            for path, seen in state.items():
                owners = (each for each in self.before if not each or path.endswith(f"/{each}"))
                owner = max(owners, key=len, default=None)
                name = path.removesuffix(f"/{owner}") if owner else path
                weight = next(iter(self.before)) if owner is None else owner
                yield weight, f"{number + 1}:{name}" if number else name, seen


def _shapes(arrays: Named) -> list[tuple[int, ...]]:
    return [each.shape[1:] for each in arrays.values()]


def _data_among(read: Named) -> Named:
    """Inputs, labels and masks have the same number of rows."""
    if not read or len(read) > _MOST_READ:
        return {}
    ((rows, _),) = Counter(each.shape[0] for each in read.values()).most_common(1)
    return {name: each for name, each in read.items() if each.shape[0] == rows}
