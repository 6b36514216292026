"""Writes a jax script's arrays to the recording, with each device as a rank."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from parity.core.errors import CaseError
from parity.subjects.script import lines
from parity.subjects.script.lines import Tensor
from parity.subjects.script.probe.jax.seen import Seen
from parity.subjects.script.probe.process import Process


class Tape:
    def __init__(
        self,
        process: Process,
        devices: Collection[int],
        weights: Mapping[str, Seen],
        buffers: Mapping[str, Seen],
    ) -> None:
        self._writers = {
            device: process.writer("jax", (rank, len(devices)))
            for rank, device in enumerate(sorted(devices))
        }
        self.weights = {name: number for number, name in enumerate(weights)}
        self.buffers = {name: number for number, name in enumerate(buffers, len(weights))}
        self.layers: dict[str, int] = {}
        firsts = [*weights.values(), *buffers.values()]
        self.shapes = [each.shape for each in firsts]
        self._indices = [{device: each.index_on(device) for device in devices} for each in firsts]
        self.add(lines.Model(id=0, label="model"))
        names = [*_without_collection(weights), *buffers]
        for number, (name, first) in enumerate(zip(names, firsts, strict=True)):
            line = lines.Variable(
                id=number,
                names=[(0, dotted(name) or "params")],
                role="weight" if number < len(weights) else "buffer",
                whole=first.shape if first.is_split else None,
            )
            for device, writer in self._writers.items():
                writer.add(replace(line, index=lines.runs_of(first.index_on(device))))

    def add(self, line: lines.Line) -> None:
        for writer in self._writers.values():
            writer.add(line)

    def add_step(self, step: lines.Step, platform: str) -> None:
        for device, writer in self._writers.items():
            writer.add(replace(step, devices=[f"{platform}:{device}"]))

    def layer(self, path: str) -> int:
        if path not in self.layers:
            self.layers[path] = len(self.layers)
            self.add(lines.Layer(id=self.layers[path], names=[(0, dotted(path))]))
        return self.layers[path]

    def write_cut(self, line: Tensor, seen: Seen) -> None:
        """A variable's value, gradient or slot, cut as the variable was at first."""
        self._refuse_other_devices(seen)
        is_alike = seen.shape == self.shapes[line.of]
        for device, writer in self._writers.items():
            index = self._indices[line.of][device] if is_alike else None
            writer.add_array(line, seen.on(device, index))

    def write_whole(self, line: Tensor, seen: Seen) -> None:
        """Each device's own, if the code is written for one device; or else as the first rank's."""
        self._refuse_other_devices(seen)
        for device in seen.pieces if seen.is_per_device else [min(self._writers)]:
            self._writers[device].add_array(line, seen.on(device))

    def write_given(self, line: Tensor, array: np.ndarray) -> None:
        self._writers[min(self._writers)].add_array(line, array)

    def _refuse_other_devices(self, seen: Seen) -> None:
        if not seen.pieces.keys() <= self._writers.keys():
            raise CaseError("it trains on devices that its first step did not use")


def dotted(path: str) -> str:
    return path.replace("/", ".")


def _without_collection(names: Collection[str]) -> list[str]:
    """Linen's weights are then named after their layers."""
    in_one = all(each.startswith("params/") for each in names)
    return [each.removeprefix("params/") if in_one else each for each in names]
