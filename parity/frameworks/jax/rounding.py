"""Random rounding on jax: a pass over the jaxpr, which has the backward pass in it too."""

from collections import OrderedDict
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from parity.frameworks import Function, Tensors
from parity.frameworks.jax import jaxprs
from parity.frameworks.rounding import last_bit_moves

Result = TypeVar("Result")

_BITS = {"float32": jnp.int32, "bfloat16": jnp.int16, "float16": jnp.int16}
_ONLY_MOVE_VALUES = """
    abs broadcast_in_dim clamp concatenate copy dynamic_slice dynamic_update_slice gather max min
    neg pad reduce_max reduce_min reshape rev scatter select_n sharding_constraint slice sort split
    squeeze stop_gradient top_k transpose
"""
_EXACT = frozenset(_ONLY_MOVE_VALUES.split())


def rounded(value: jax.Array, seed: jax.Array) -> jax.Array:
    """A seed of 0 changes nothing."""
    if not (ints := _BITS.get(str(value.dtype))):
        return value
    sizes = jax.lax.bitcast_convert_type(jnp.abs(value), ints).astype(jnp.int32)
    moves = last_bit_moves(sizes, seed) * (value != jnp.round(value)) * (seed != 0)
    bits = jax.lax.bitcast_convert_type(value, ints) + moves.astype(ints)
    return jax.lax.bitcast_convert_type(bits, value.dtype)


def in_a_graph(value: jax.Array, seed: jax.Array) -> jax.Array:
    """Rounded, with the gradient of the value itself."""
    if str(value.dtype) not in _BITS:
        return value
    fixed = jax.lax.stop_gradient(value)
    return value + jnp.where(jnp.isfinite(fixed), rounded(fixed, seed) - fixed, 0)


def function(plain: Function) -> Callable[[Tensors, int], Tensors]:
    """It has to be traceable. A loop or a branch counts as one operation."""
    run = of_pytrees(lambda tensors: OrderedDict(plain(dict(tensors))))
    return lambda tensors, seed: run(seed, OrderedDict(tensors))


def of_pytrees(plain: Callable[..., Result]) -> Callable[..., Result]:
    """As `function`, for any arguments and results. The seed comes first."""

    @jax.jit
    def run(seed: jax.Array, *arguments: object) -> Result:
        def visit(equation: JaxprEqn, _: object, results: list[jax.Array]) -> list[jax.Array]:
            exact = equation.primitive.name in _EXACT or _widens(equation)
            return results if exact else [rounded(each, seed) for each in results]

        return jaxprs.visited(plain, visit, *arguments)

    return lambda seed, *arguments: run(jnp.int32(seed), *arguments)


def _widens(equation: JaxprEqn) -> bool:
    if equation.primitive.name != "convert_element_type":
        return False
    return bool(equation.invars[0].aval.dtype.itemsize <= equation.outvars[0].aval.dtype.itemsize)
