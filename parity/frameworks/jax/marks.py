"""An identity that stays in a traced program, and names the arrays that go through it.

`taps_private.py` reads them there, or puts others in their place.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from parity.frameworks.jax import trees
from parity.frameworks.jax.trees import Tree

MARK = Primitive("parity_mark")
MARK.multiple_results = True


@dataclass(frozen=True)
class Mark:
    kind: str
    names: tuple[str, ...]
    """One for each array."""
    layer: str = ""


def note(kind: str, arrays: Mapping[str, Any], layer: str = "") -> list[Any]:
    """Returns the arrays as they come out of the mark."""
    return list(MARK.bind(*arrays.values(), mark=Mark(kind, tuple(arrays), layer)))


def through(kind: str, tree: Tree, chosen: Callable[[str, Any], bool], layer: str = "") -> Tree:
    """The tree, whose chosen arrays have gone through one mark."""
    leaves = trees.named_leaves(tree)
    places = [at for at, (name, leaf) in enumerate(leaves) if chosen(name, leaf)]
    mark = Mark(kind, tuple(leaves[at][0] for at in places), layer)
    marked = dict(zip(places, MARK.bind(*(leaves[at][1] for at in places), mark=mark), strict=True))
    filled = [marked.get(at, leaf) for at, (_, leaf) in enumerate(leaves)]
    return jax.tree.unflatten(jax.tree.structure(tree), filled)


def _only_primals(primals: Sequence[Any], tangents: Sequence[Any], mark: Mark) -> Any:
    return MARK.bind(*primals, mark=mark), list(tangents)


def _mapped_axis_first(arrays: Sequence[Any], axes: Sequence[int | None], mark: Mark) -> Any:
    pairs = zip(arrays, axes, strict=True)
    moved = [each if axis is None else jax.numpy.moveaxis(each, axis, 0) for each, axis in pairs]
    return MARK.bind(*moved, mark=mark), [None if axis is None else 0 for axis in axes]


MARK.def_impl(lambda *arrays, mark: arrays)
MARK.def_abstract_eval(lambda *types, mark: types)
ad.primitive_jvps[MARK] = _only_primals
batching.primitive_batchers[MARK] = _mapped_axis_first
mlir.register_lowering(MARK, lambda context, *values, mark: values)
