"""Writes a Keras model's variables to the recording. Each device in the process is a rank."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from parity import frameworks
from parity.core.keys import Key
from parity.core.pieces import Index, join, selection
from parity.frameworks.keras.names import named_layers, variable_keys
from parity.subjects.script import lines
from parity.subjects.script.lines import Tensor
from parity.subjects.script.probe.process import Process


def array_of(tensor: Any) -> np.ndarray:
    """Also in the middle of a differentiated function."""
    if hasattr(tensor, "dense_shape"):  # an embedding's gradient on TensorFlow
        tensor = keras.ops.convert_to_tensor(tensor)
    return frameworks.whole(keras.ops.stop_gradient(tensor))


class Tape:
    def __init__(self, process: Process, model: Any, values: Mapping[int, Any]) -> None:
        """`values` has each variable's tensor, by the variable's `id`."""
        keys = variable_keys(model)
        self.variables: dict[Key, Any] = {keys[id(each)]: each for each in model.weights}
        self.ids = {id(each): number for number, each in enumerate(self.variables.values())}
        self.layers = [("", model), *named_layers(model, into_built_in=False)]
        self._indices: dict[int, dict[int, Index | None]] = {
            number: {piece.rank: piece.index for piece in frameworks.pieces(values[key])}
            for key, number in self.ids.items()
        }
        backend = keras.backend.backend()
        joined = frameworks.load(backend).process()
        size = max((len(each) for each in self._indices.values()), default=1)
        places = [joined] if joined and joined[1] > 1 else [(rank, size) for rank in range(size)]
        self._writers = {each[0]: process.writer(backend, each) for each in places}
        self.devices = [f"{backend}:{rank}" for rank in self._writers]
        self.first = next(iter(self._writers.values()))
        """The batch, the layers' outputs and the loss are recorded whole, as this rank's."""
        self.add(lines.Model(id=0, label=type(model).__name__))
        for number, (name, _) in enumerate(self.layers):
            self.add(lines.Layer(id=number, names=[(0, name.replace("/", "."))]))
        for number, (key, variable) in enumerate(self.variables.items()):
            names, shape = [(0, key.name.replace("/", "."))], tuple(variable.shape)
            role: Any = key.role
            for rank, writer in self._writers.items():
                index = lines.runs_of(self._indices[number].get(rank))
                writer.add(
                    lines.Variable(id=number, names=names, role=role, whole=shape, index=index)
                )

    def add(self, line: lines.Line) -> None:
        for writer in self._writers.values():
            writer.add(line)

    def write(self, line: Tensor, value: Any) -> None:
        """A variable's value, gradient or slot, cut as the variable was at first."""
        indices = self._indices[line.of]
        pieces = {each.rank: each for each in frameworks.pieces(value) if not each.term}
        as_at_first = {rank: each.index for rank, each in pieces.items()} == indices
        whole = None if as_at_first else join(frameworks.pieces(value, gather=True)).first
        shape = tuple(list(self.variables.values())[line.of].shape)
        for rank, writer in self._writers.items():
            if whole is None:
                array = pieces[rank if rank in pieces else min(pieces)].array
            else:
                array = whole[selection(indices.get(rank))] if whole.shape == shape else whole
            writer.add_array(line, np.asarray(array))
