"""Exact float64 on jax: the code's own casts and factories give float64, whatever they name.

They are widened as it is traced. In a finished jaxpr, its constants would be rounded already.
"""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

from parity.core.arrays import is_whole
from parity.core.errors import CaseError
from parity.frameworks import Function
from parity.frameworks.jax import exact_private, jaxprs

Result = TypeVar("Result")

WIDER = {
    **dict.fromkeys(("float32", "bfloat16", "float16"), np.dtype("float64")),
    "complex64": np.dtype("complex128"),
}
"""A cast to 8 bits or to integers is quantisation, and so part of the function."""
_widening = jax.make_user_context(False)
"""It keeps what is traced here apart from the other traces in jax's caches."""


def function(plain: Function) -> Function:
    """It has to be traceable."""
    run = jax.jit(of_pytrees(lambda tensors: OrderedDict(plain(dict(tensors)))))
    return lambda tensors: run(OrderedDict(tensors))


def of_pytrees(plain: Callable[..., Result]) -> Callable[..., Result]:
    """It raises if anything inside is rounded to a narrower float all the same."""

    def run(*arguments: object) -> Result:
        with _widening(True), exact_private.converting(_widened):
            closed, shapes = jax.make_jaxpr(plain, return_shape=True)(*arguments)
        for equation in jaxprs.equations(closed.jaxpr):
            for each in equation.outvars:
                if (dtype := str(getattr(each.aval, "dtype", ""))) in WIDER:
                    raise CaseError(f"{equation.primitive.name} writes {dtype}")
        results = jax.core.eval_jaxpr(closed.jaxpr, closed.consts, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return run


def _widened(operand: Any, dtype: Any) -> Any:
    # The other side may compute the same constant, and now without its rounding.
    narrow = str(getattr(operand, "dtype", "")) in WIDER
    if narrow and (isinstance(operand, jax.core.Tracer) or not is_whole(np.asarray(operand))):
        raise CaseError(f"it uses an array that is already rounded to {operand.dtype}")
    return WIDER.get(getattr(dtype, "__name__", str(dtype)), dtype)
