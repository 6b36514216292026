"""Pytrees as arrays by name. Flax and Equinox are looked at only if the case has imported them."""

import sys
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from parity.core.errors import CaseError
from parity.core.keys import Key

Tree = Any
Values = dict[Key, jax.Array]
"""Variables or their gradients. A random key stands as its data."""
Arrays = Mapping[str, jax.Array]


def instance_of(module: str, name: str) -> Callable[[object], bool]:
    kind = getattr(sys.modules.get(module), name, ())
    return lambda value: isinstance(value, kind)


def is_array(leaf: object) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind not in "OSUMm"
    return isinstance(leaf, jax.Array)


def is_key(leaf: Any) -> bool:
    return is_array(leaf) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def is_inexact(array: jax.Array) -> bool:
    return bool(jax.dtypes.issubdtype(array.dtype, np.inexact))


def nodes(tree: Tree, stop_at: Callable[[object], bool]) -> list[tuple[str, Any]]:
    """Each leaf, and each node at which to stop, with its path such as `layers/0/kernel`."""
    found = jax.tree.leaves_with_path(tree, is_leaf=stop_at)
    return [(jax.tree_util.keystr(path, simple=True, separator="/"), each) for path, each in found]


def named_leaves(tree: Tree) -> list[tuple[str, Any]]:
    """In jax's order. An NNX variable adds no level to a name."""
    return [
        ("/".join(filter(None, (name, inner.partition("/")[2]))), leaf)
        for name, node in nodes(tree, instance_of("flax.nnx", "Variable"))
        for inner, leaf in nodes(node, lambda _: False)
    ]


def lies_under(name: str, prefix: str) -> bool:
    return not prefix or f"{name}/".startswith(f"{prefix}/")


def has_nnx_module(tree: Tree) -> bool:
    is_module = instance_of("flax.nnx", "Module")
    return any(map(is_module, jax.tree.leaves(tree, is_leaf=is_module)))


def pure(tree: Tree) -> Tree:
    """NNX modules as their state, in which a variable that is shared comes once."""
    return sys.modules["flax.nnx"].state(tree) if has_nnx_module(tree) else tree


def arrays_in(tree: Tree) -> dict[str, jax.Array]:
    return {
        name: jax.random.key_data(leaf) if is_key(leaf) else leaf
        for name, leaf in named_leaves(pure(tree))
        if is_array(leaf)
    }


def to_numpy(array: jax.Array) -> np.ndarray:
    """In the dtype that jax would give it."""
    return np.asarray(array, jax.dtypes.canonicalize_dtype(array.dtype))


class Template:
    """Puts other arrays in the places of a tree's own."""

    def __init__(self, tree: Tree, what: str) -> None:
        self._structure, self._leaves = jax.tree.structure(tree), named_leaves(tree)
        counts = Counter(name for name, _ in self._leaves)
        if twice := [name for name, count in counts.items() if count > 1]:
            raise CaseError(f"two leaves of {what} have the path {twice[0]}: rename one")

    def filled(self, arrays: Arrays) -> Tree:
        """The other leaves stay as they are."""
        leaves = [
            _like(leaf, arrays[name]) if name in arrays else leaf for name, leaf in self._leaves
        ]
        return jax.tree.unflatten(self._structure, leaves)

    def only(self, arrays: Arrays) -> Tree:
        """The other leaves are None."""
        return jax.tree.unflatten(self._structure, [arrays.get(name) for name, _ in self._leaves])


def _like(leaf: jax.Array, array: jax.Array) -> jax.Array:
    return (
        jax.random.wrap_key_data(array, impl=jax.random.key_impl(leaf)) if is_key(leaf) else array
    )
