"""The subject's own `save` and `load`, and the mesh on which a checkpoint is reloaded."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from parity.core.errors import CaseError
from parity.core.mesh import Mesh
from parity.frameworks.jax.trees import Tree, Values
from parity.subjects.jax.model import Model
from parity.subjects.jax.optimizers import Optimizer
from parity.subjects.jax.steps import read

_RETURNS = "load= must return (params, opt_state)"


@dataclass(frozen=True)
class CheckpointHooks:
    own_save: Callable[..., object]
    own_load: Callable[..., Tree]
    model: Model
    optimizer: Optimizer

    def save(self, values: Values, folder: Path) -> None:
        self.own_save(self.model.params(values), self.optimizer.opt_state(values), folder)

    def load(self, values: Values, folder: Path) -> Values:
        model, optimizer = self.model, self.optimizer
        result = self.own_load(model.params(values), optimizer.opt_state(values), folder)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise CaseError(f"{_RETURNS}, and it returned {type(result).__name__}")
        params = read(_RETURNS, "params", result[0], model.keys)
        return params | read(_RETURNS, "opt_state", result[1], optimizer.keys)


def smaller(mesh: Mesh) -> Mesh:
    """Its last axis of several ranks shrinks to a divisor, so whatever was cut can be cut again."""
    axis = max((at for at, size in enumerate(mesh.shape) if size > 1), default=0)
    size = mesh.shape[axis]
    return mesh.resized(axis, max((n for n in range(1, size) if size % n == 0), default=1))
