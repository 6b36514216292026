"""The candidate's training step as a pure function: the reference's, or the user's own."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import jax
from jax.sharding import NamedSharding

from parity.core.errors import CaseError
from parity.core.keys import Key
from parity.core.wording import listed
from parity.frameworks.jax.trees import Arrays, Tree, Values, arrays_in
from parity.subjects.jax.model import Model, scalar
from parity.subjects.jax.optimizers import Optimizer
from parity.subjects.jax.passes import Passes

_RETURNS = "step= must return (params, opt_state, loss, gradients)"


class Stepped(NamedTuple):
    values: Values
    loss: jax.Array
    gradients: Values
    """Under the keys of the weights."""


@dataclass(frozen=True)
class ShardedStep:
    passes: Passes
    optimizer: Optimizer
    shardings: Mapping[Key, NamedSharding]
    micro_batches: int
    blocks: int

    def __call__(self, values: Values, batch: Arrays) -> Stepped:
        if self.micro_batches > 1:
            found = self.passes.accumulated(values, batch, self.micro_batches, self.blocks)
        else:
            found = self.passes.plain(values, batch)
        gradients = self._placed(found.gradients)
        after = values | found.buffers | self.optimizer.apply(values, gradients)
        return Stepped(self._placed(after), found.loss, gradients)

    def _placed(self, values: Values) -> Values:
        return jax.lax.with_sharding_constraint(values, {k: self.shardings[k] for k in values})


@dataclass(frozen=True)
class OwnStep:
    step: Callable[..., Tree]
    model: Model
    optimizer: Optimizer
    mesh: jax.sharding.Mesh

    def __call__(self, values: Values, batch: Arrays) -> Stepped:
        model, optimizer = self.model, self.optimizer
        inputs = model.arguments.as_given(batch)
        result = self.step(model.params(values), optimizer.opt_state(values), inputs, self.mesh)
        if not isinstance(result, tuple | list) or len(result) != 4:
            several = isinstance(result, tuple | list)
            found = f"{len(result)} values" if several else type(result).__name__
            raise CaseError(f"{_RETURNS}, and it returned {found}")
        params, opt_state, loss, gradients = result
        return Stepped(
            read(_RETURNS, "params", params, model.keys)
            | read(_RETURNS, "opt_state", opt_state, optimizer.keys),
            scalar(loss, f"{_RETURNS}, of which the loss is"),
            read(_RETURNS, "gradients", gradients, model.weights, also=model.keys),
        )


def read(
    rule: str, what: str, tree: Tree, keys: Mapping[str, Key], also: Collection[str] = ()
) -> Values:
    """`rule` says what the user's function must return, and `what` which part of it this is."""
    found = arrays_in(tree)
    missing = [name or key.name for name, key in keys.items() if name not in found]
    extra = [name or "a lone array" for name in found if name not in keys and name not in also]
    if missing or extra:
        faults = [f"nothing for {listed(missing)}"] * bool(missing)
        faults += [f"{listed(extra)}, which the reference does not"] * bool(extra)
        raise CaseError(f"{rule}, and in the place of {what} it has {', and '.join(faults)}")
    return {key: found[name] for name, key in keys.items()}
