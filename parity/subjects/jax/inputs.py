"""The subject's inputs, as a flat batch."""

import inspect
from collections import Counter

import numpy as np

from parity.core.arrays import is_float, is_whole
from parity.core.errors import CaseError
from parity.core.sides import GivenInputs
from parity.frameworks.jax.trees import (
    Arrays,
    Template,
    Tree,
    is_array,
    is_key,
    named_leaves,
    to_numpy,
)
from parity.subjects.jax import JaxModel


class Arguments:
    """The loss's arguments after `params`. Random keys, and what is no array, stay as given."""

    def __init__(self, subject: JaxModel) -> None:
        several = type(subject.inputs) in (tuple, list)
        given = tuple(subject.inputs) if several else (subject.inputs,)
        self._several, self._names = several, _names(subject, len(given))
        tree = dict(zip(self._names, given, strict=True))
        self._template = Template(tree, "inputs=")
        batch = {
            name: to_numpy(leaf)
            for name, leaf in named_leaves(tree)
            if is_array(leaf) and not _is_any_key(leaf)
        }
        for name, array in batch.items():
            if is_float(array) and np.isnan(array).any():
                raise CaseError(f"the input {name} has NaN in it")
        # The first input gives the number of samples, so one of the usual length comes first.
        lengths = Counter(each.shape[:1] for each in batch.values() if each.ndim)

        def order(name: str) -> tuple[int, int]:
            return -lengths[batch[name].shape[:1]], self._names.index(name.partition("/")[0])

        batch = {name: batch[name] for name in sorted(batch, key=order)}
        self.inputs = GivenInputs(batch, frozenset(n for n, a in batch.items() if not is_whole(a)))
        self.samples = next((len(each) for each in batch.values() if each.ndim), 0)

    def for_loss(self, batch: Arrays) -> tuple[Tree, ...]:
        tree = self._template.filled(batch)
        return tuple(tree[name] for name in self._names)

    def as_given(self, batch: Arrays) -> Tree:
        return self.for_loss(batch) if self._several else self.for_loss(batch)[0]


def _is_any_key(leaf: np.ndarray) -> bool:
    """`jax.random.PRNGKey` gives two plain numbers."""
    return is_key(leaf) or (leaf.dtype, leaf.shape) == (np.uint32, (2,))


def _names(subject: JaxModel, count: int) -> list[str]:
    signature = inspect.signature(subject.loss)
    try:
        signature.bind(*[None] * (1 + count))
    except TypeError as error:
        raise CaseError(
            f"loss{signature} can't be called as loss(params, *inputs) with {count} "
            f"input{'s' * (count != 1)}: {error}"
        ) from None
    declared = [p.name for p in signature.parameters.values() if p.kind < p.VAR_POSITIONAL][1:]
    return [declared[at] if at < len(declared) else str(at) for at in range(count)]
