"""Brings each rank's own build of the module to the reference's starting values."""

from dataclasses import dataclass, field

import numpy as np
from torch import nn

from parity.core.arrays import checksum
from parity.core.errors import CaseError
from parity.frameworks.torch.tensors import to_numpy
from parity.subjects.torch.reference import assign

_MOST_SENT = 2**26  # bytes; a pretrained module is rebuilt by each rank, and only checked


@dataclass(frozen=True)
class Start:
    sent: dict[str, np.ndarray]
    checksums: dict[str, int]
    in_float64: dict[str, np.ndarray] = field(default_factory=dict)
    """Finer values, for a copy that has been made float64."""

    def apply(self, module: nn.Module) -> None:
        assign(module, self.sent)
        tensors = dict(module.named_parameters())
        for name, expected in self.checksums.items():
            if checksum(to_numpy(tensors[name])) != expected:
                raise CaseError(f"the case builds another module each time: seed what makes {name}")


def start_of(values: dict[str, np.ndarray], as_built: list[str]) -> Start:
    """`as_built` names the parameters that the harness has not changed."""
    large = sum(values[name].nbytes for name in as_built) > _MOST_SENT
    checksums = {name: checksum(values[name]) for name in as_built} if large else {}
    return Start({name: each for name, each in values.items() if name not in checksums}, checksums)
