"""What the adapters need of each backend. Each module here defines what `Runtime` lists."""

import importlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol, cast

if TYPE_CHECKING:
    import numpy as np

    from parity.keras_models.recipe import Recipe
    from parity.keras_models.side import KerasSide

Scope = Callable[[], AbstractContextManager[Any]]

NO_GRAPH_REPLAY = "Graph capture and replay is skipped: it needs torch on a CUDA device."


class Runtime(Protocol):
    def local_ranks(self, world_size: int) -> tuple[int, ...]:
        """The ranks that live in this process."""

    def local_shards(self, tensor: Any) -> Sequence[Any]:
        """What each of those holds of the tensor."""

    def set_shards(self, variable: Any, shards: Sequence["np.ndarray"]) -> None: ...

    def around_log(self, scope: Scope) -> AbstractContextManager[Any]:
        """A distribution's scope, if that has to be open before collectives are logged."""

    def compiled_side(self, recipe: "Recipe", model: Any) -> "KerasSide":
        """For a model with `jit_compile=True`. It raises rather than run uncompiled."""


def runtime() -> Runtime:
    import keras

    return cast(Runtime, importlib.import_module(f"{__name__}.{keras.backend.backend()}"))
