"""Stands where jax runs a compiled program, and runs one that has marks with those tapped.

`jit`, `pmap`, `shard_map` and the transforms of Flax and Equinox all end there.
"""

import contextlib
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax._src import pjit, stages
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var, jaxprs_in_params

from parity.core.arrays import eps_of
from parity.core.errors import CaseError
from parity.frameworks.jax import jaxprs, layers, taps_private, widening_private
from parity.frameworks.jax.exact import WIDER
from parity.frameworks.jax.marks import MARK, Mark
from parity.frameworks.jax.taps_private import Tapped
from parity.subjects.script.probe.jax import kinds
from parity.subjects.script.probe.jax.seen import Seen
from parity.subjects.script.probe.jax.watcher import Watcher

_OPTIONAL = (layers.INPUTS, layers.BUFFERS, layers.OUTPUT)
_IN_PARTS = "its step is not one compiled function"


def watch(watcher: Watcher) -> None:
    programs = _Programs(watcher, pjit._pjit_call_impl_python)
    pjit._pjit_call_impl_python = programs.run
    MARK.def_impl(programs.run_mark)
    _refuse_ahead_of_time(watcher)


def _refuse_ahead_of_time(watcher: Watcher) -> None:
    """What `lower().compile()` returns runs in another way. A script may just ask for its cost."""
    lower, compile, call = stages.Traced.lower, stages.Lowered.compile, stages.Compiled.__call__
    steps: weakref.WeakSet[Any] = weakref.WeakSet()

    def lowered(traced: Any, *args: Any, **kwargs: Any) -> Any:
        found = lower(traced, *args, **kwargs)
        if _has_marks(traced.jaxpr.jaxpr):
            steps.add(found._lowering)
        return found

    def compiled(program: Any, *args: Any, **kwargs: Any) -> Any:
        found = compile(program, *args, **kwargs)
        if program._lowering in steps:
            steps.add(found._executable)
        return found

    def called(program: Any, /, *args: Any, **kwargs: Any) -> Any:
        if program._executable in steps:
            with watcher.guarded():
                raise CaseError("its step is compiled ahead of time: call the jitted function")
        return call(program, *args, **kwargs)

    stages.Traced.lower, stages.Lowered.compile = lowered, compiled
    stages.Compiled.__call__ = called


class _Programs:
    def __init__(self, watcher: Watcher, plain: Callable[..., Any]) -> None:
        self._watcher, self._plain = watcher, plain
        self._prepared: dict[ClosedJaxpr, ClosedJaxpr] = {}
        self._tapped: dict[tuple[ClosedJaxpr, int], ClosedJaxpr] = {}
        """By the number of given values too. jax compiles a jaxpr once if it is the same object."""
        self._wide: dict[int, tuple[Any, Any]] = {}
        """The last step's results by their `id`: as the script has them, and in float64."""

    def run_mark(self, *arrays: Any, mark: Mark) -> Sequence[Any]:
        """In code that is not compiled."""
        with self._watcher.guarded():
            if self._watcher.process.orders.float64:
                raise CaseError(_IN_PARTS)
            own = [jax.numpy.asarray(each) for each in arrays]
            given = self._watcher.given.at(mark, own)
            self._watcher.saw(mark, [Seen.of(each) for each in own])
            return [
                jax.numpy.asarray(given[at]) if at in given else a for at, a in enumerate(arrays)
            ]

    def run(self, *args: Any, jaxpr: ClosedJaxpr, **params: Any) -> Any:
        if not any(taps_private.marks_in(jaxpr.jaxpr)):
            return self._plain(*args, jaxpr=jaxpr, **params)
        watcher, own = self._watcher, len(jaxpr.out_avals)
        in_float64 = watcher.process.orders.float64
        with watcher.guarded():
            closed, found = self._with_taps(jaxpr, in_float64)
        params = taps_private.jit_parameters(params, len(found.given), found.added)
        with jax.enable_x64(True) if in_float64 else contextlib.nullcontext():
            if in_float64:
                args = tuple(map(self._widened, args, jaxpr.in_avals))
                params["donated_invars"] = (False,) * len(closed.in_avals)
            results = self._plain(*args, *found.given, jaxpr=closed, **params)[0]
            results, tapped = jax.block_until_ready(results[:own]), results[own:]
            if in_float64:
                results = self._narrowed(results, jaxpr.out_avals)
        with watcher.guarded():
            watcher.saw_program(_narrowest(jaxpr.jaxpr), _draws(jaxpr.jaxpr))
            for tap in found.taps:
                watcher.saw(tap.mark, [Seen.of(tapped[at], tap.position) for at in tap.outputs])
        return results, None, None, []  # with no executable, the next call comes here too

    def _with_taps(self, jaxpr: ClosedJaxpr, in_float64: bool) -> tuple[ClosedJaxpr, Tapped]:
        if jaxpr not in self._prepared:
            prepared = jaxpr.replace(jaxpr=_with_reads(jaxpr.jaxpr))
            self._prepared[jaxpr] = widening_private.widened(prepared) if in_float64 else prepared
        prepared = self._prepared[jaxpr]
        found = taps_private.tapped(prepared.jaxpr, self._watcher.given.at)
        _refuse_if_unfit(found, in_float64)
        key = jaxpr, len(found.given)
        return self._tapped.setdefault(key, prepared.replace(jaxpr=found.jaxpr)), found

    def _widened(self, value: Any, aval: Any) -> Any:
        if id(value) in self._wide:
            return self._wide[id(value)][1]
        dtype = widening_private.wide_type(aval.dtype)
        if not isinstance(value, jax.Array):
            return np.asarray(value, aval.dtype).astype(dtype)
        return value if dtype == aval.dtype else value.astype(dtype)

    def _narrowed(self, results: Sequence[Any], types: Sequence[Any]) -> list[Any]:
        """The script gets the types that it expects, and the next step the values in float64."""
        pairs = zip(results, types, strict=True)
        narrow = [each if each.dtype == t.dtype else each.astype(t.dtype) for each, t in pairs]
        self._wide = {id(each): (each, wide) for each, wide in zip(narrow, results, strict=True)}
        return narrow


def _refuse_if_unfit(found: Tapped, in_float64: bool) -> None:
    if any(each.kind not in _OPTIONAL for each in found.lost):
        raise CaseError(
            "it takes gradients or updates its weights in a while loop or a branch, which can't be "
            "watched. Use a Python loop, or lax.scan for micro-batches"
        )
    met = [each.mark.kind for each in found.taps]
    if met.count(kinds.AFTER) > 1:
        raise CaseError(
            "one compiled function updates weights more than once, as with lax.scan over steps or "
            "with two optimizers. Only one update in each call can be watched"
        )
    if in_float64 and not {kinds.PASS, kinds.AFTER} <= set(met):
        raise CaseError(_IN_PARTS)


def _with_reads(jaxpr: Jaxpr) -> Jaxpr:
    """Marks what each pass reads besides its weights. Its batch is often only in a closure."""
    equations: list[JaxprEqn] = []
    start = None
    for each in jaxpr.eqns:
        kind = each.params["mark"].kind if each.primitive is MARK else None
        if kind == kinds.PASS:
            start = len(equations)
        elif kind == kinds.PASSED and start is not None:
            made = {result for inside in equations[start:] for result in inside.outvars}
            used = (v for inside in equations[start + 1 :] for v in inside.invars)
            read = [*dict.fromkeys(v for v in used if _is_plain(v) and v not in made)]
            mark = Mark(kinds.READS, tuple(map(str, range(len(read)))))
            equations.append(each.replace(read, [Var(v.aval) for v in read], params={"mark": mark}))
        elif "jaxpr" in each.params and any(map(_has_marks, jaxprs_in_params(each.params))):
            body = each.params["jaxpr"]
            if isinstance(body, ClosedJaxpr):
                body = body.replace(jaxpr=_with_reads(body.jaxpr))
            else:
                body = _with_reads(body)
            each = each.replace(params=each.params | {"jaxpr": body})
        equations.append(each)
    return jaxpr.replace(eqns=equations)


def _has_marks(jaxpr: Jaxpr) -> bool:
    return any(taps_private.marks_in(jaxpr))


def _is_plain(atom: Any) -> bool:
    """An array with rows, and no random key: those of the older kind are uint32."""
    if not isinstance(atom, Var) or not isinstance(atom.aval, jax.core.ShapedArray):
        return False
    return (
        bool(atom.aval.shape) and isinstance(atom.aval.dtype, np.dtype) and atom.aval.dtype != "u4"
    )


def _narrowest(jaxpr: Jaxpr) -> str:
    """Of the floats that it computes."""
    results = (each.aval for equation in jaxprs.equations(jaxpr) for each in equation.outvars)
    names = {str(getattr(each, "dtype", "")) for each in results}
    return max((each for each in names & WIDER.keys() if "float" in each), key=eps_of, default="")


def _draws(jaxpr: Jaxpr) -> bool:
    return any(each.primitive.name in jaxprs.DRAWS for each in jaxprs.equations(jaxpr))
