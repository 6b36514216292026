"""How values get to and from wherever a Keras model lives."""

import contextlib
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import keras
import numpy as np

from parity.frameworks.keras import backends


class Devices(Protocol):
    """Our engine's `Runtime` is one."""

    ranks: tuple[int, ...]

    def scope(self) -> AbstractContextManager[Any]: ...

    def put(self, array: np.ndarray) -> Any: ...

    def fetch(self, tensor: Any) -> np.ndarray: ...

    def shards(self, tensor: Any) -> list[np.ndarray]: ...

    def set_shards(self, variable: keras.Variable, shards: Sequence[np.ndarray]) -> None: ...


class OneDevice:
    ranks: tuple[int, ...] = (0,)

    def scope(self) -> AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def put(self, array: np.ndarray) -> Any:
        return keras.ops.convert_to_tensor(np.array(array), array.dtype.name)

    def fetch(self, tensor: Any) -> np.ndarray:
        return backends.current().to_numpy(tensor)

    def shards(self, tensor: Any) -> list[np.ndarray]:
        return [self.fetch(tensor)]

    def set_shards(self, variable: keras.Variable, shards: Sequence[np.ndarray]) -> None:
        variable.assign(self.put(shards[0]))
