"""What an adapter says about its engine. Reading it imports no framework."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from parity.axes import BACKENDS

if TYPE_CHECKING:
    from parity.keras_models.recipe import Recipe
    from parity.running.sides import Candidate


@dataclass(frozen=True)
class Engine:
    name: str
    candidate: Callable[["Recipe"], AbstractContextManager["Candidate"]]
    """Builds the recipe's model under the engine, at `recipe.job.world_size`."""
    backends: tuple[str, ...] = BACKENDS
    ranks: bool = True
    """False if the world size means nothing to it. Its jobs then have world size 1."""
    reproduces_draws: bool = False
    """Whether random layers draw what they draw on one device. If not, they are switched off."""
    dense_gradients: bool = False
    """Whether it makes sparse gradients dense before the optimizer. The reference then does too."""
    checkpoints: bool = False
    """Whether its candidate can `save`, and `restore` at another world size."""
    mode: str | None = None
    """The reference's mode, for an engine that is itself about modes."""

    def applies(self, backend: str, reference_backend: str) -> bool:
        return backend in self.backends
