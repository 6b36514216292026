"""Random rounding on jax: a pass over the jaxpr, which has the backward pass in it too."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Literal

from parity.frameworks import Function, Tensors
from parity.frameworks.rounding import last_bit_moves

_BITS = {"float32": jnp.int32, "bfloat16": jnp.int16, "float16": jnp.int16}
_ONLY_MOVE_VALUES = """
    abs broadcast_in_dim clamp concatenate copy dynamic_slice dynamic_update_slice gather max min
    neg pad reduce_max reduce_min reshape rev scatter select_n slice sort split squeeze
    stop_gradient top_k transpose
"""
_EXACT = frozenset(_ONLY_MOVE_VALUES.split())
_CALLS = {
    **dict.fromkeys(("jit", "checkpoint", "remat2"), "jaxpr"),
    **dict.fromkeys(("closed_call", "custom_jvp_call", "custom_vjp_call"), "call_jaxpr"),
}


def rounded(value: jax.Array, seed: jax.Array) -> jax.Array:
    """A seed of 0 changes nothing."""
    if not (ints := _BITS.get(str(value.dtype))):
        return value
    sizes = jax.lax.bitcast_convert_type(jnp.abs(value), ints).astype(jnp.int32)
    moves = last_bit_moves(sizes, seed, jnp.int32) * (value != jnp.round(value)) * (seed != 0)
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

    @jax.jit
    def run(tensors: Tensors, seed: jax.Array) -> Tensors:
        trace = jax.make_jaxpr(lambda t: OrderedDict(plain(dict(t))), return_shape=True)
        closed, shapes = trace(tensors)
        results = _evaluate(closed, jax.tree.leaves(tensors), seed)
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return lambda tensors, seed: run(OrderedDict(tensors), jnp.int32(seed))


def _evaluate(closed: Any, arguments: Sequence[jax.Array], seed: jax.Array) -> list[jax.Array]:
    jaxpr, constants = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

    def read(variables: Sequence[Any]) -> list[Any]:
        return [each.val if isinstance(each, Literal) else values[each] for each in variables]

    for equation in jaxpr.eqns:
        primitive, inputs = equation.primitive, read(equation.invars)
        if primitive.name in _CALLS:
            results = _evaluate(equation.params[_CALLS[primitive.name]], inputs, seed)
        else:
            one = jaxpr.replace(
                constvars=[],
                invars=_variables(equation),
                outvars=equation.outvars,
                eqns=[equation],
                debug_info=jaxpr.debug_info.with_unknown_names(),
            )
            results = jax.core.eval_jaxpr(one, [], *read(one.invars))
            if primitive.name not in _EXACT and not _widens(equation):
                results = [rounded(each, seed) for each in results]
        values.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)


def _variables(equation: Any) -> list[Any]:
    return list(dict.fromkeys(each for each in equation.invars if not isinstance(each, Literal)))


def _widens(equation: Any) -> bool:
    if equation.primitive.name != "convert_element_type":
        return False
    return bool(equation.invars[0].aval.dtype.itemsize <= equation.outvars[0].aval.dtype.itemsize)
