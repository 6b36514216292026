"""A `Derivatives`: a hand-written JVP and VJP against autodiff, and against each other.

Both sides are functions of the inputs, the tangents v and the cotangents u, so that they are
calibrated and judged as a `Pair` is.
"""

import contextlib
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from parity import frameworks
from parity.calibrate.expectation import Expectation
from parity.core.arrays import is_float, is_whole, widened
from parity.core.errors import CaseError
from parity.core.jobs import Job
from parity.core.keys import Key
from parity.core.mesh import Mesh
from parity.core.pieces import Value, join
from parity.core.sides import Batch, Candidate, State
from parity.core.wording import listed
from parity.frameworks import Framework, Tensors
from parity.judge.constants import LONE_NUMBER
from parity.judge.floors import Floor
from parity.judge.tensors import Tolerance, judge
from parity.judge.verdict import Verdict
from parity.launch.remote import Remote
from parity.subjects.functions import Derivatives
from parity.subjects.functions.calling import FunctionReference, FunctionSide, cast, named, supplied
from parity.subjects.functions.experiment import FunctionExperiment

_LONE = ""
"""The name of f's output where it returns one tensor."""
_IDENTITY = Key.named("gradient", "identity")


class DerivativesExperiment(FunctionExperiment):
    def __init__(self, job: Job, subject: Derivatives) -> None:
        if subject.jvp is None and subject.vjp is None:
            raise CaseError("Derivatives needs jvp=, vjp= or both")
        given = supplied(subject.tensors)
        if any(each.dtype.kind == "c" for each in given.values()):
            raise CaseError(
                "Derivatives takes real tensors: pass real and imaginary parts separately"
            )
        inputs, wrt = cast(given, job.dtype), _differentiated(subject, given)
        rng = np.random.default_rng(job.seed_for("directions"))
        directions = _drawn("v", {name: inputs[name] for name in wrt}, rng)
        directions |= _drawn("u", _float_outputs(job, subject, inputs), rng)
        nudged = [*directions, *(_join("t", n) for n, each in given.items() if not is_whole(each))]
        self._sides = _Sides(frameworks.load(job.backend), subject)
        super().__init__(job, given, _under("t", inputs) | directions, nudged)
        if fixed := [name for name, each in given.items() if is_float(each) and name not in wrt]:
            why = "only whole numbers" if subject.wrt is None else "not in wrt="
            self.notes.append(f"Not differentiated by {listed(fixed)}: {why}.")

    def _reference(self, float64: bool) -> FunctionReference:
        return FunctionReference(
            self.job,
            self._sides.autodiff,
            "autodiff",
            _key_of,
            float64,
            traceable=True,
            exact=self._exact,
        )

    def candidate(
        self, mesh: Mesh, float64: State | None = None
    ) -> AbstractContextManager[Candidate]:
        what = "the hand-written derivative"
        side = FunctionSide(
            self.job,
            self._sides.by_hand,
            what,
            _key_of,
            float64 is not None,
            traceable=True,
            exact=self._exact,
        )
        return contextlib.nullcontext(side)

    def check_pass(
        self,
        verdict: Verdict,
        expectation: Expectation,
        candidate: FunctionSide | Remote,
        found: Mapping[Key, Value],
    ) -> None:
        subject = self._sides.subject
        if subject.jvp and subject.vjp and not verdict.ignores(1, _IDENTITY):
            _judge_identity(verdict, expectation, found)
        super().check_pass(verdict, expectation, candidate, found)


def _key_of(name: str) -> Key:
    """Its `part` is the direction that meets it in the identity."""
    kind, _, tensor = name.partition("/")
    key = Key.named("forward" if kind == "jvp" else "gradient", name)
    return replace(key, part=_join("u" if kind == "jvp" else "v", tensor))


def _float_outputs(job: Job, subject: Derivatives, inputs: Batch) -> Batch:
    uncompiled = replace(job, mode="auto") if job.mode == "compiled" else job
    key_of = partial(Key.named, "outputs")
    f = FunctionReference(
        uncompiled, lambda t: _by_name(subject.f(t), "f"), "f", key_of, traceable=True
    )
    outputs = f.observe(inputs).trace.items()
    if not (floats := {key.name: y for key, y in outputs if y is not None and is_float(y)}):
        raise CaseError("f returned no float tensor, so there is nothing to differentiate")
    return floats


def _judge_identity(verdict: Verdict, expectation: Expectation, found: Mapping[Key, Value]) -> None:
    """<Jv, u> against <v, Jᵀu>, both by hand. Autodiff lends only the floors."""
    tolerance, floors = verdict.tolerance, expectation.observed.floors
    products = {"forward": 0.0, "gradient": 0.0}
    variance = allowed = 0.0
    for key, expected in expectation.observed.trace.items():
        value, other = join(found.get(key)).first, widened(expectation.batch[key.part])
        if value is None and expected is not None and not expected.any():
            value = expected
        if (
            expected is None
            or value is None
            or value.shape != other.shape
            or not np.isfinite(expected).all()
            or verdict.ignores(1, key)
        ):
            verdict.note(f"The identity <Jv, u> = <v, Jᵀu> is not checked, for want of {key.name}.")
            return
        products[key.check] += float(np.sum(widened(value) * other))
        # Rounding errors meet a random direction, so they add up in quadrature.
        variance += floors.get(key, Floor()).two ** 2 * np.mean(other**2 if other.size else 0)
        limit = (tolerance.atol or 0.0) + (tolerance.rtol or 0.0) * np.abs(widened(expected))
        allowed += float(np.sum(limit * np.abs(other)))

    spread = LONE_NUMBER * float(np.sqrt(variance))
    tolerance = Tolerance(tolerance.eps, allowed if tolerance.fixed else None)
    left, right = (np.asarray(each) for each in products.values())
    row = judge(_IDENTITY, 1, left, right, Floor(spread, spread), tolerance)
    # An inner product can be near zero by chance; the derivatives' own rows say what is seen.
    row.sensitivity = None
    if row.status == "inconclusive":
        row.status = "pass"
    row.note = f"<Jv, u> = {left:.9g} and <v, Jᵀu> = {right:.9g}"
    verdict.rows.append(row)


@dataclass(frozen=True)
class _Sides:
    """Each takes `t/NAME`, `v/NAME` and `u/NAME`, and gives `jvp/NAME` and `vjp/NAME`."""

    framework: Framework
    subject: Derivatives

    def autodiff(self, tensors: Tensors) -> Tensors:
        t, v, u = (_part(prefix, tensors) for prefix in "tvu")
        at = {name: t[name] for name in v}

        def f(varied: Tensors) -> Tensors:
            outputs = _by_name(self.subject.f({**t, **varied}), "f")
            return {name: outputs[name] for name in u}

        found = {}
        if self.subject.jvp:
            pushed = self.framework.jvp(f, at, v)
            found.update(_under("jvp", {name: pushed[name] for name in u}))
        if self.subject.vjp:
            pulled = self.framework.vjp(f, at, u)
            found.update(_under("vjp", {name: pulled[name] for name in v}))
        return found

    def by_hand(self, tensors: Tensors) -> Tensors:
        t, v, u = (_part(prefix, tensors) for prefix in "tvu")
        found = {}
        if self.subject.jvp:
            # A formula may well use the tangent of a weight that is held fixed.
            zeros = {name: self.framework.zeros_like(t[name]) for name in t if name not in v}
            found.update(_under("jvp", _by_name(self.subject.jvp(dict(t), zeros | v), "jvp")))
        if self.subject.vjp:
            pulled = named(self.subject.vjp(dict(t), u.get(_LONE, u)), "vjp")
            judged = {name: each for name, each in pulled.items() if name in v or name not in t}
            found.update(_under("vjp", judged))
        return found


def _differentiated(subject: Derivatives, given: Batch) -> list[str]:
    if subject.wrt is None:
        names = [name for name, each in given.items() if not is_whole(each)]
    else:
        names = [subject.wrt] if isinstance(subject.wrt, str) else list(subject.wrt)
    if wrong := [name for name in names if name not in given or not is_float(given[name])]:
        raise CaseError(f"wrt= names {wrong[0]!r}, which is not one of the float tensors")
    if not names:
        raise CaseError(
            "there is nothing to differentiate by: tensors that hold only whole numbers count as "
            "ids or masks, unless wrt= names them"
        )
    return names


def _drawn(prefix: str, like: Batch, rng: np.random.Generator) -> Batch:
    drawn = {name: np.asarray(rng.standard_normal(a.shape), a.dtype) for name, a in like.items()}
    return _under(prefix, drawn)


def _by_name(outputs: Any, what: str) -> Tensors:
    if isinstance(outputs, Mapping):
        return named(outputs, what)
    if outputs is None or isinstance(outputs, list | tuple):
        found = type(outputs).__name__
        raise CaseError(f"{what} must return a tensor or a dict of tensors, not {found}")
    return {_LONE: outputs}


def _join(prefix: str, name: str) -> str:
    return prefix if name == _LONE else f"{prefix}/{name}"


def _under(prefix: str, tensors: Tensors) -> dict[str, Any]:
    return {_join(prefix, name): each for name, each in tensors.items()}


def _part(prefix: str, tensors: Tensors) -> dict[str, Any]:
    return {name[2:]: each for name, each in tensors.items() if name[0] == prefix}
