"""Gives every float of a finished jaxpr 64 bits. Its constants stay as they were rounded."""

from typing import Any

import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from parity.core.errors import CaseError
from parity.frameworks.jax.exact import WIDER

_RUNS_OTHER_CODE = (
    "pure_callback",
    "io_callback",
    "ffi_call",
    "pallas_call",
    "custom_partitioning",
)


def wide_type(dtype: Any) -> Any:
    return WIDER.get(str(dtype), dtype)


def widened(closed: ClosedJaxpr) -> ClosedJaxpr:
    """It has to run under `jax.enable_x64`."""
    pairs = zip(closed.consts, closed.jaxpr.constvars, strict=True)
    constants = [_constant(each, variable.aval) for each, variable in pairs]
    return ClosedJaxpr(_Widening().jaxpr(closed.jaxpr), constants)


def _constant(value: Any, aval: Any) -> Any:
    dtype = getattr(aval, "dtype", None)
    return np.asarray(value, wide_type(dtype)) if str(dtype) in WIDER else value


class _Widening:
    def __init__(self) -> None:
        self._variables: dict[Var, Var] = {}

    def jaxpr(self, plain: Jaxpr) -> Jaxpr:
        return plain.replace(
            constvars=[*map(self._atom, plain.constvars)],
            invars=[*map(self._atom, plain.invars)],
            outvars=[*map(self._atom, plain.outvars)],
            eqns=[wide for each in plain.eqns for wide in self._equations(each)],
        )

    def _equations(self, plain: JaxprEqn) -> list[JaxprEqn]:
        name = plain.primitive.name
        invars, outvars = [*map(self._atom, plain.invars)], [*map(self._atom, plain.outvars)]
        if name in _RUNS_OTHER_CODE and outvars != list(plain.outvars):
            raise CaseError(f"its {name} has fixed types")
        if name == "reduce_precision":
            return [_cast(plain, invars[0], outvars[0])]
        if name == "bitcast_convert_type":  # as where random bits become floats
            operand, result = Var(plain.invars[0].aval), Var(plain.outvars[0].aval)
            bits = plain.replace(invars=[operand], outvars=[result])
            return [_cast(plain, invars[0], operand), bits, _cast(plain, result, outvars[0])]
        params = {key: _parameter(each) for key, each in plain.params.items()}
        return [plain.replace(invars=invars, outvars=outvars, params=params)]

    def _atom(self, atom: Any) -> Any:
        if str(dtype := getattr(atom.aval, "dtype", None)) not in WIDER:
            return atom
        aval = atom.aval.update(dtype=wide_type(dtype))
        if isinstance(atom, Literal):
            return Literal(_constant(atom.val, atom.aval), aval)
        return self._variables.setdefault(atom, type(atom)(aval))


def _parameter(value: Any) -> Any:
    if isinstance(value, ClosedJaxpr):
        return widened(value)
    if isinstance(value, Jaxpr):
        return _Widening().jaxpr(value)
    if type(value) is tuple:
        return tuple(map(_parameter, value))
    return wide_type(value) if isinstance(value, np.dtype) else value


def _cast(like: JaxprEqn, operand: Any, result: Var) -> JaxprEqn:
    params = {"new_dtype": result.aval.dtype, "weak_type": False, "sharding": None}
    return like.replace([operand], [result], lax.convert_element_type_p, params)
