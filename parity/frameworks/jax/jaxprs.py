"""Looks into a traced program, and runs it an operation at a time."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

Visit = Callable[[JaxprEqn, list[jax.Array], list[jax.Array]], list[jax.Array]]
"""Given an operation with its operands and results, it returns the results to go on with."""

DRAWS = ("random_bits", "random_gamma")
"""The operations that give random numbers."""
_CALLS = {
    **dict.fromkeys(("jit", "checkpoint", "remat2"), "jaxpr"),
    **dict.fromkeys(("closed_call", "custom_jvp_call", "custom_vjp_call"), "call_jaxpr"),
}


def equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """With those inside calls, loops and branches."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


def visited(function: Callable[..., Any], visit: Visit, *arguments: object) -> Any:
    """The function's result. Calls are opened, but a loop or a branch counts as one operation."""
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    results = _evaluate(closed, jax.tree.leaves(arguments), visit)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _evaluate(
    closed: ClosedJaxpr | Jaxpr, arguments: Sequence[jax.Array], visit: Visit
) -> list[jax.Array]:
    jaxpr, constants = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

    def read(variables: Sequence[Var | Literal]) -> list[jax.Array]:
        return [each.val if isinstance(each, Literal) else values[each] for each in variables]

    for equation in jaxpr.eqns:
        name, inputs = equation.primitive.name, read(equation.invars)
        if name in _CALLS:
            results = _evaluate(equation.params[_CALLS[name]], inputs, visit)
        else:
            one = jaxpr.replace(
                constvars=[],
                invars=_variables(equation),
                outvars=equation.outvars,
                eqns=[equation],
                debug_info=jaxpr.debug_info.with_unknown_names(),
            )
            results = visit(equation, inputs, jax.core.eval_jaxpr(one, [], *read(one.invars)))
        values.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)


def _variables(equation: JaxprEqn) -> list[Var]:
    return list(dict.fromkeys(each for each in equation.invars if not isinstance(each, Literal)))
