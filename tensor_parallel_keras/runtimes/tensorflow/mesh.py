"""A one-axis DTensor mesh, and the moves between it and ordinary tensors."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf
from tensorflow.experimental import dtensor

from tensor_parallel_keras.runtimes.tensorflow import private

MARK = "_tensor_parallel_home"
"""The attribute that holds the `Home` of an eager tensor or variable handle that is on a mesh."""

_AXIS = "model"


class Mesh:
    def __init__(self, devices: tuple[str, ...]) -> None:
        self.devices = devices
        self.size = len(devices)
        # DTensor tells groups of collectives apart by the name of their mesh.
        specs = [tf.DeviceSpec.from_string(device) for device in devices]
        name = "_".join(f"{spec.device_type}{spec.device_index}" for spec in specs)
        self._mesh = dtensor.create_mesh([(_AXIS, self.size)], name, list(devices))
        self._layouts: dict[tuple[int, int | None], dtensor.Layout] = {}

    def layout(self, rank: int, axis: int | None) -> dtensor.Layout:
        if (rank, axis) not in self._layouts:
            specs = [_AXIS if index == axis else dtensor.UNSHARDED for index in range(rank)]
            self._layouts[rank, axis] = dtensor.Layout(specs, self._mesh)
        return self._layouts[rank, axis]

    def cut(self, tensor: Any, axis: int | None) -> list[Any]:
        """Each rank's part of a tensor, wherever it is now."""
        home = home_of(tensor)
        if home and home.axis == axis:
            return list(dtensor.unpack(tensor))
        tensor = whole(tensor)
        return [tensor] * self.size if axis is None else tf.split(tensor, self.size, axis)

    def pack(self, parts: Sequence[Any], axis: int | None) -> Any:
        return self.mark(dtensor.pack(parts, self.layout(len(parts[0].shape), axis)), axis)

    def place(self, tensor: Any, axis: int | None) -> Any:
        home = home_of(tensor)
        return tensor if home and home.axis == axis else self.pack(self.cut(tensor, axis), axis)

    def mark(self, tensor: Any, axis: int | None, source: "Store | None" = None) -> Any:
        setattr(tensor, MARK, Home(self, axis, source=source))
        return tensor


@functools.cache
def mesh_on(devices: tuple[str, ...]) -> Mesh:
    """Models on the same devices share a mesh, and so the programs compiled for it."""
    return Mesh(devices)


@dataclass(frozen=True, eq=False)
class Home:
    """Where a tensor lives."""

    mesh: Mesh
    axis: int | None
    store: "Store | None" = None
    """For a variable's handle, that variable."""
    source: "Store | None" = None
    """For a tensor that was read from a variable and at most cast or rearranged, that variable."""


class Store:
    """A DVariable, read and written a shard at a time: each eager DTensor op is a compilation."""

    def __init__(self, name: str, value: Any, mesh: Mesh, axis: int | None, split: bool) -> None:
        self.name, self.mesh, self.axis = name, mesh, axis
        self.split = split
        """Whether the plan promises that it is never made whole for computing."""
        self.exact = False
        """Whether it belongs to an exact plan."""
        parts = mesh.cut(value, axis)
        self.variable = dtensor.DVariable(dtensor.pack(parts, mesh.layout(len(value.shape), axis)))
        private.wait()  # DTensor assigns in the background, and its parts are used behind its back
        self._handles = dtensor.unpack(self.variable.handle)

    def read_parts(self) -> list[Any]:
        parts = []
        for device, handle in zip(self.mesh.devices, self._handles, strict=True):
            with tf.device(device):
                parts.append(tf.raw_ops.ReadVariableOp(resource=handle, dtype=self.variable.dtype))
        return parts

    def write_parts(self, parts: Sequence[Any], op: str = "AssignVariableOp") -> None:
        for device, handle, part in zip(self.mesh.devices, self._handles, parts, strict=True):
            with tf.device(device):
                getattr(tf.raw_ops, op)(resource=handle, value=part)

    def read(self) -> Any:
        return _join(self.read_parts(), self.mesh, self.axis)

    def write(self, value: Any, op: str = "AssignVariableOp") -> None:
        self.write_parts(self.mesh.cut(value, self.axis), op)


def home_of(tensor: Any) -> Home | None:
    return getattr(tensor, MARK, None)


def store_of(handle: Any) -> Store:
    home = home_of(handle)
    assert home and home.store
    return home.store


@contextlib.contextmanager
def lend(tensors: Sequence[Any], written: Sequence[Any]) -> Iterator[list[Any]]:
    """Ordinary tensors and variables to stand for these. Those `written` are copied back."""
    handles = {id(t): t for t in tensors if (home := home_of(t)) and home.store}
    copies = {key: tf.Variable(store_of(handle).read()) for key, handle in handles.items()}
    yield [copies[id(t)].handle if id(t) in copies else whole(t) for t in tensors]
    for key in copies.keys() & map(id, written):
        store_of(handles[key]).write(copies[key].read_value())


def whole(tensor: Any) -> Any:
    """The ordinary tensor that has the same value."""
    home = home_of(tensor)
    if home is None or home.store:
        return tensor
    return _join(dtensor.unpack(tensor), home.mesh, home.axis)


def _join(parts: Sequence[Any], mesh: Mesh, axis: int | None) -> Any:
    if axis is None:
        return parts[0]
    with tf.device(mesh.devices[0]):
        return tf.concat(parts, axis)
