"""The optimizer that the subject or the job gave, with its state as slots."""

import importlib
import importlib.util
from collections import Counter
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np

from parity.core.axes import OPTIMIZERS, one_of
from parity.core.errors import CaseError, Skip, in_reference
from parity.core.keys import Key
from parity.frameworks.jax import trees
from parity.frameworks.jax.trees import Template, Tree, Values
from parity.subjects.jax.model import Model

_RATE = 1e-3
_RATES = {"adadelta": 1.0, "adafactor": 1e-2, "adagrad": 1e-2}
"""As in torch.optim. optax has no default rates."""


@runtime_checkable
class Transformation(Protocol):
    def init(self, params: Tree) -> Tree: ...

    def update(self, gradients: Tree, state: Tree, params: Tree) -> tuple[Tree, Tree]: ...


@dataclass
class PlainSgd:
    """It needs no optax. The rate is chosen before the first step is traced."""

    rate: float = 0.0

    def init(self, params: Tree) -> Tree:
        return ()

    def update(self, gradients: Tree, state: Tree, params: Tree) -> tuple[Tree, Tree]:
        return jax.tree.map(lambda each: -self.rate * each, gradients), state


def transformation(given: object) -> Transformation:
    if isinstance(given, str):
        return _named(given.lower())
    if isinstance(given, Transformation) and not isinstance(given, type):
        return given
    hint = ""
    if trees.instance_of("flax.nnx", "Optimizer")(given):
        hint = ": pass its .tx"
    elif callable(given):
        hint = ": call it, as in optax.adam(1e-3)"
    raise CaseError(
        f"optimizer= takes an optax transformation or a name, not {type(given).__name__}{hint}"
    )


def _named(name: str) -> Transformation:
    one_of("optimizer", name, OPTIMIZERS, CaseError)
    if name == "sgd":
        return PlainSgd()
    if not importlib.util.find_spec("optax"):
        raise Skip(f"the optimizer {name} needs optax, which is not installed")
    optax = importlib.import_module("optax")
    if not (make := getattr(optax, name, None) or getattr(optax.contrib, name, None)):
        raise Skip(f"optax has no {name}: pass the subject an optimizer= of your own")
    return make(_RATES.get(name, _RATE))


class Optimizer:
    def __init__(self, model: Model, rule: Transformation) -> None:
        self._model, self.rule = model, rule
        with in_reference():
            state = jax.jit(self._init)(model.start)
        self._template = Template(state, "the optimizer's state")
        self.keys = _slot_keys(trees.arrays_in(state), model)
        """By path in the optimizer's state."""

    def first_slots(self, values: Values) -> Values:
        return self.slots_in(self._init(values))

    def opt_state(self, values: Values) -> Tree:
        return self._template.filled({name: values[key] for name, key in self.keys.items()})

    def slots_in(self, opt_state: Tree) -> Values:
        found = trees.arrays_in(opt_state)
        return {key: found[name] for name, key in self.keys.items()}

    def apply(self, values: Values, gradients: Values) -> Values:
        """The new weights and slots. `gradients` has the keys of the weights."""
        model = self._model
        updates, state = self.rule.update(
            model.trainable(gradients), self.opt_state(values), model.trainable(values)
        )
        changes = trees.arrays_in(updates)
        return self.slots_in(state) | {
            key: jnp.asarray(values[key] + changes[name], values[key].dtype)
            for name, key in model.weights.items()
        }

    def _init(self, values: Values) -> Tree:
        return self.rule.init(self._model.trainable(values))


def _slot_keys(slots: dict[str, jax.Array], model: Model) -> dict[str, Key]:
    """A slot belongs to the weight with whose path its own ends: `0/mu/up/bias` is `up/bias:mu`."""

    def owner_and_part(path: str) -> tuple[Key | None, str]:
        levels = path.split("/")
        for at in range(len(levels) + 1):
            key = model.weights.get("/".join(levels[at:]))
            # A lone number may only share a weight's name, as Adam's injected `b1` does.
            if key and (slots[path].ndim or not np.ndim(model.start[key])):
                return key, "/".join(levels[:at])
        return None, path

    def short(part: str) -> str:
        return "/".join(each for each in part.split("/") if not each.isdigit())

    found = {path: owner_and_part(path) for path in slots}
    counts = Counter((owner, short(part)) for owner, part in found.values())
    keys = {}
    for path, (owner, part) in found.items():
        name = (short(part) if counts[owner, short(part)] == 1 else "") or part or "state"
        unowned = Key("state", f"optimizer:{name}", "optimizer", "slot", part=name)
        keys[path] = owner.slot(name) if owner else unowned
    return keys
