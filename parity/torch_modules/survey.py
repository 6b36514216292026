"""What the ranks are told of the reference, so that they can match their module to it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Survey:
    weights: Mapping[str, Shape]
    """The trainable parameters."""
    frozen: Mapping[str, Shape]
    aliases: Mapping[str, str]
    """The further names of tied parameters, each with the first."""
    buffers: Mapping[str, Shape] = field(default_factory=dict)
    """Those that a training step changes. The effect of a constant one shows in the outputs."""
    slots: Mapping[str, Shape] = field(default_factory=dict)
    outputs: Mapping[str, Shape] = field(default_factory=dict)
    layers: Mapping[str, Shape] = field(default_factory=dict)
    narrow: frozenset[str] = frozenset()
    """The layer outputs that have 16 bits."""
    calls: Mapping[str, int] = field(default_factory=dict)
    training: frozenset[str] | None = None
    """The only modules that stay in training mode; None leaves every mode alone."""

    @property
    def parameters(self) -> dict[str, Shape]:
        return {**self.weights, **self.frozen}

    def shape_of(self, name: str, ndim: int) -> Shape | None:
        """In the reference. A slot that its first step did not make is taken as weight-shaped."""
        for known in (self.weights, self.frozen, self.buffers, self.slots):
            if name in known:
                return known[name]
        weight = self.weights.get(name.partition(":")[0])
        return weight if weight is not None and len(weight) == ndim else None

    def set_modes(self, module: Any, modules: Mapping[str, Any]) -> None:
        if self.training is not None:
            module.eval()
            for name in self.training & modules.keys():
                modules[name].training = True


def parameters_of(module: Any) -> Survey:
    first = {each: name for name, each in module.named_parameters()}
    return Survey(
        weights={name: tuple(each.shape) for each, name in first.items() if each.requires_grad},
        frozen={name: tuple(each.shape) for each, name in first.items() if not each.requires_grad},
        aliases={
            name: first[each]
            for name, each in module.named_parameters(remove_duplicate=False)
            if name != first[each]
        },
    )
