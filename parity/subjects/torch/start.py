"""Brings each rank's own build of the module to the reference's starting values."""

from dataclasses import dataclass, field

from torch import nn

from parity.subjects.torch.copies import Values, assign, copy_of, park


@dataclass(frozen=True)
class Start:
    values: Values
    in_float64: Values = field(default_factory=dict)
    """Finer values, for a copy that is made float64."""

    def copy_of(self, module: nn.Module, in_float64: bool) -> nn.Module:
        """The module gets the values too, since `parallelize` may read it."""
        parked = park(module, self.values)
        assign(module, {name: each for name, each in self.values.items() if name not in parked})
        copied = copy_of(module, parked, in_float64)
        assign(copied, self.in_float64)
        return copied
