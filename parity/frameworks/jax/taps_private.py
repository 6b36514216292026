"""Rewrites a jaxpr so that it returns its marked arrays too, and takes others in their place.

It follows the parameters that jax's own calls, loops and `shard_map` have in a jaxpr.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from jax import lax
from jax._src import core, shard_map
from jax._src.sharding_impls import UNSPECIFIED
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var, jaxprs_in_params
from jax.sharding import PartitionSpec

from parity.frameworks.jax import jaxprs
from parity.frameworks.jax.marks import MARK, Mark

Give = Callable[[Mark, Sequence[Any]], Mapping[int, Any]]
"""Given a mark and the types of its arrays: by position, the values that take their place."""
Position = tuple[int | None, ...]
"""For each leading axis that a tapped array has gained: a loop's turn, or None for the devices."""

_BODIES = {
    **dict.fromkeys(("jit", "scan", "shard_map", "remat2"), "jaxpr"),
    **dict.fromkeys(("closed_call", "custom_jvp_call", "custom_vjp_call"), "call_jaxpr"),
}


@dataclass(frozen=True)
class Tap:
    """One time that the program comes by a mark."""

    mark: Mark
    outputs: tuple[int, ...]
    """Which of the added outputs hold its arrays."""
    position: Position = ()


@dataclass
class Tapped:
    jaxpr: Jaxpr
    """The added inputs and outputs come after its own."""
    taps: list[Tap] = field(default_factory=list)
    """In the order of the run."""
    given: list[Any] = field(default_factory=list)
    """The values of the added inputs."""
    lost: list[Mark] = field(default_factory=list)
    """Those that can't be read, as in a branch or a `while` loop."""
    added: int = 0
    """How many outputs."""


def marks_in(jaxpr: Jaxpr) -> Iterator[Mark]:
    return (each.params["mark"] for each in jaxprs.equations(jaxpr) if each.primitive is MARK)


def tapped(jaxpr: Jaxpr, give: Give = lambda mark, types: {}) -> Tapped:
    found, inputs, outputs, equations = Tapped(jaxpr), list[Var](), list[Any](), []
    for equation in jaxpr.eqns:
        if equation.primitive is MARK:
            mark, operands = equation.params["mark"], list(equation.invars)
            numbers = range(len(outputs), len(outputs) + len(operands))
            found.taps.append(Tap(mark, tuple(numbers)))
            outputs += operands
            for at, value in give(mark, [each.aval for each in operands]).items():
                operands[at] = Var(operands[at].aval)
                inputs.append(operands[at])
                found.given.append(value)
            equations.append(equation.replace(invars=operands))
            continue
        inside = [m for each in jaxprs_in_params(equation.params) for m in marks_in(each)]
        is_recomputed = equation.primitive.name == "remat2" and equation.params["differentiated"]
        if not inside or is_recomputed:
            equations.append(equation)
        elif equation.primitive.name not in _BODIES:
            found.lost += inside
            equations.append(equation)
        else:
            changed, inner, taken = _opened(equation, give)
            shifted = (tuple(at + len(outputs) for at in each.outputs) for each in inner.taps)
            found.taps += [replace(t, outputs=o) for t, o in zip(inner.taps, shifted, strict=True)]
            found.given += inner.given
            found.lost += inner.lost
            inputs += taken
            outputs += changed.outvars[len(equation.outvars) :]
            equations.append(changed)
    found.added = len(outputs)
    found.jaxpr = jaxpr.replace(
        invars=[*jaxpr.invars, *inputs], outvars=[*jaxpr.outvars, *outputs], eqns=equations
    )
    return found


def jit_parameters(plain: Mapping[str, Any], inputs: int, outputs: int) -> dict[str, Any]:
    """Those of a `jit` that has so many more of each, placed as the compiler likes."""
    more = {
        "in_shardings": (UNSPECIFIED,) * inputs,
        "in_layouts": (None,) * inputs,
        "donated_invars": (False,) * inputs,
        "out_shardings": (UNSPECIFIED,) * outputs,
        "out_layouts": (None,) * outputs,
    }
    return {**plain, **{name: (*plain[name], *each) for name, each in more.items()}}


def _opened(equation: JaxprEqn, give: Give) -> tuple[JaxprEqn, Tapped, list[Var]]:
    """The equation with its body tapped, that body, and the equation's added operands."""
    name, params = equation.primitive.name, dict(equation.params)
    plain = params[_BODIES[name]]
    inner = tapped(plain.jaxpr if isinstance(plain, ClosedJaxpr) else plain, give)
    body, own = inner.jaxpr, len(equation.outvars)
    taken = body.invars[len(body.invars) - len(inner.given) :]
    operands, types = [Var(each.aval) for each in taken], [v.aval for v in body.outvars[own:]]
    invars = [*equation.invars, *operands]
    if name == "jit":
        params = jit_parameters(params, len(taken), inner.added)
    elif name == "scan":
        body = body.replace(invars=[*taken, *body.invars[: len(equation.invars)]])
        invars, params["num_consts"] = (
            [*operands, *equation.invars],
            params["num_consts"] + len(taken),
        )
        types = [_stacked(each, params["length"]) for each in types]
        turns = range(params["length"])[:: -1 if params["reverse"] else 1]
        inner.taps = [replace(t, position=(n, *t.position)) for n in turns for t in inner.taps]
    elif name == "shard_map":
        mesh = params["mesh"]
        spec = PartitionSpec(tuple(n for n in mesh.axis_names if n in params["newly_manual_axes"]))
        operands = [Var(core.ShapedArray(each.aval.shape, each.aval.dtype)) for each in taken]
        invars, body = [*equation.invars, *operands], _with_a_device_axis(body, own)
        params["in_specs"] = (*params["in_specs"], *[PartitionSpec()] * len(taken))
        params["out_specs"] = (*params["out_specs"], *[spec] * inner.added)
        with equation.ctx.manager:
            types = [shard_map.unshard_aval(mesh, False, spec, v.aval) for v in body.outvars[own:]]
        inner.taps = [replace(each, position=(None, *each.position)) for each in inner.taps]
    params[_BODIES[name]] = plain.replace(jaxpr=body) if isinstance(plain, ClosedJaxpr) else body
    outvars = [*equation.outvars, *map(Var, types)]
    return equation.replace(invars=invars, outvars=outvars, params=params), inner, operands


def _with_a_device_axis(body: Jaxpr, own: int) -> Jaxpr:
    """Each output after its `own` gets a first axis, along which the devices' values will lie."""
    like = next(each for each in body.eqns if each.outvars or each.primitive is MARK)
    reshapes = []
    for each in body.outvars[own:]:
        result = Var(_stacked(each.aval, 1))
        params = {"new_sizes": result.aval.shape, "dimensions": None, "sharding": None}
        reshapes.append(like.replace([each], [result], lax.reshape_p, params, core.no_effects))
    outvars = [*body.outvars[:own], *(each.outvars[0] for each in reshapes)]
    return body.replace(outvars=outvars, eqns=[*body.eqns, *reshapes])


def _stacked(aval: Any, length: int) -> Any:
    return core.unmapped_leading_aval(length, aval)
