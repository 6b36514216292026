"""The subject's `params` as variables, and its loss as a function of them."""

import sys
from collections.abc import Collection

import jax
import jax.numpy as jnp
import numpy as np

from parity.core.errors import CaseError, in_reference
from parity.core.keys import Key, Role
from parity.core.sides import State
from parity.core.wording import listed
from parity.frameworks.jax import trees
from parity.frameworks.jax.trees import Arrays, Template, Tree, Values
from parity.subjects.jax import JaxModel
from parity.subjects.jax.inputs import Arguments


class Model:
    """Every float array is a weight, unless its library or the loss treats it as state."""

    def __init__(self, subject: JaxModel, arguments: Arguments) -> None:
        self._loss, self.arguments, self._graph = subject.loss, arguments, None
        if trees.has_nnx_module(tree := subject.params):
            self._graph, tree = sys.modules["flax.nnx"].split(tree)
        else:
            tree = _with_numbers_as_arrays(tree)
        self._template = Template(tree, "params")
        self.given = trees.arrays_in(tree)
        arrays = {name: trees.to_numpy(each) for name, each in self.given.items()}
        floats = [name for name, each in arrays.items() if trees.is_inexact(each)]
        _refuse_if_empty(floats, f"params ({type(subject.params).__name__}) has no float array")
        with in_reference():
            _, moved = jax.eval_shape(self._call, arrays, arguments.inputs.batch)
        weights = set(floats) - moved.keys() - _declared_state(tree, arrays)
        _refuse_if_empty(weights, "every float array of params is state, and none is trained")
        self.keys = {n: _key(n, "weight" if n in weights else "buffer") for n in arrays}
        """By path."""
        self.weights = {name: key for name, key in self.keys.items() if key.role == "weight"}
        self.start: State = {key: arrays[name] for name, key in self.keys.items()}
        if self._graph is not None:
            nnx = sys.modules["flax.nnx"]
            tree = nnx.filter_state(tree, nnx.Param)
        self._trainable = Template(tree, "params")

    def params(self, values: Values) -> Tree:
        """In the form that the subject has them."""
        return self._params({name: values[key] for name, key in self.keys.items()})

    def trainable(self, values: Values) -> Tree:
        """The weights, or their gradients, as the optimizer gets them."""
        return self._trainable.only({name: values[key] for name, key in self.weights.items()})

    def loss(self, values: Values, batch: Arrays) -> tuple[jax.Array, Values]:
        """With the new values of the buffers that the loss may move."""
        loss, moved = self._call({name: values[key] for name, key in self.keys.items()}, batch)
        return loss, {self.keys[name]: each for name, each in moved.items()}

    def _params(self, arrays: Arrays) -> Tree:
        tree = self._template.filled(arrays)
        return tree if self._graph is None else sys.modules["flax.nnx"].merge(self._graph, tree)

    def _call(self, arrays: Arrays, batch: Arrays) -> tuple[jax.Array, Arrays]:
        params = self._params(arrays)
        result = self._loss(params, *self.arguments.for_loss(batch))
        loss, state = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
        moved = trees.arrays_in(state)
        if strangers := [name or "an array" for name in moved if name not in arrays]:
            raise CaseError(
                f"beside the scalar, the loss returns {listed(strangers)}, which params does not "
                "have: return only the scalar, or with it the new state under the paths that it "
                "has in params"
            )
        if unlike := [name for name, each in moved.items() if each.shape != arrays[name].shape]:
            raise CaseError(
                f"beside the scalar, the loss returns {listed(unlike)} in another shape than "
                "params has: only new state may stand there"
            )
        if self._graph is not None:  # NNX modules change in place
            after = trees.pure(params)
            buffers = _declared_state(after, arrays)
            moved = {n: a for n, a in trees.arrays_in(after).items() if n in buffers} | moved
        return scalar(loss, "the loss must be"), moved


def scalar(loss: Tree, opening: str) -> jax.Array:
    if not isinstance(loss, float) and not trees.is_array(loss):
        raise CaseError(f"{opening} a float scalar, not {type(loss).__name__}")
    loss = loss if isinstance(loss, jax.Array) else jnp.asarray(loss)
    if loss.ndim or not jnp.issubdtype(loss.dtype, jnp.floating):
        raise CaseError(f"{opening} a float scalar, not {loss.dtype}{list(loss.shape)}")
    return loss if loss.dtype.itemsize > 2 else loss.astype(jnp.float32)


def _key(path: str, role: Role) -> Key:
    return Key.of_variable(path or "params", path.rpartition("/")[0], role)


def _with_numbers_as_arrays(tree: Tree) -> Tree:
    """`jax.grad` trains a Python float. In an Equinox module it is a setting."""
    return jax.tree.map(
        lambda each: np.asarray(each) if isinstance(each, float) else each,
        tree,
        is_leaf=trees.instance_of("equinox", "Module"),
    )


def _declared_state(tree: Tree, names: Collection[str]) -> set[str]:
    """What is in an NNX variable other than a `Param`, or in an Equinox `State`."""
    is_variable = trees.instance_of("flax.nnx", "Variable")
    is_param = trees.instance_of("flax.nnx", "Param")
    is_state = trees.instance_of("equinox.nn", "State")
    found = trees.nodes(tree, lambda each: is_variable(each) or is_state(each))
    in_nnx = trees.instance_of("flax.nnx", "State")(tree) and any(
        is_param(each) for _, each in found
    )
    roots = [
        path
        for path, each in found
        if is_state(each) or ((in_nnx or is_variable(each)) and not is_param(each))
    ]
    return {name for name in names if any(trees.lies_under(name, root) for root in roots)}


def _refuse_if_empty(weights: Collection[str], problem: str) -> None:
    if not weights:
        raise CaseError(f"{problem}: use parity.Pair for a function")
