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
        assign(module, ((n, each) for n, each in self.values.items() if n not in parked))
        values = {name: self.in_float64.get(name, each) for name, each in parked.items()}
        copied = copy_of(module, values, in_float64, in_files=True)
        assign(copied, ((n, each) for n, each in self.in_float64.items() if n not in parked))
        return copied
