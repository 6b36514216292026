"""Brings each rank's own build of the module to the reference's starting values."""

from dataclasses import dataclass
from typing import Any

from parity.backends.torch import to_numpy
from parity.errors import CaseError
from parity.running.sides import Arrays
from parity.torch_modules.reference import assign
from parity.trace import checksum

_MOST_SENT = 2**26  # bytes; a pretrained module is rebuilt by each rank, and only checked


@dataclass(frozen=True)
class Start:
    sent: Arrays
    checksums: dict[str, int]

    def apply(self, module: Any) -> None:
        assign(module, self.sent)
        tensors = dict(module.named_parameters())
        for name, expected in self.checksums.items():
            if checksum(to_numpy(tensors[name])) != expected:
                raise CaseError(f"the case builds another module each time: seed what makes {name}")


def start_of(values: Arrays, as_built: list[str]) -> Start:
    """`as_built` names the parameters that the harness has not changed."""
    large = sum(values[name].nbytes for name in as_built) > _MOST_SENT
    checksums = {name: checksum(values[name]) for name in as_built} if large else {}
    return Start({name: each for name, each in values.items() if name not in checksums}, checksums)
