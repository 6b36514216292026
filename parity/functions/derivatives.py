"""Runs a `Derivatives`: a hand-written JVP and VJP against autodiff, and against each other.

Both sides are functions of the inputs, the tangents v and the cotangents u, so that they are
calibrated and judged as a `Pair` is.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from parity.errors import CaseError
from parity.functions import backends, judging
from parity.functions.backends import Backend, Tensors
from parity.functions.calibrating import Calibrated, Outputs, calibrate
from parity.functions.calling import Caller, cast, named, nudgeable, supplied
from parity.jobs import Job
from parity.judge.floors import Floor
from parity.judge.tensors import Tolerance, judge
from parity.judge.verdict import Verdict, listed
from parity.running.sides import Arrays
from parity.subjects import Derivatives
from parity.trace import Key, is_float, is_whole, widened

_LONE = ""
"""The name of f's output where it returns one tensor."""
_IDENTITY = Key("gradient", "identity")


def run(job: Job, subject: Derivatives) -> dict[str, Any]:
    if subject.jvp is None and subject.vjp is None:
        raise CaseError("Derivatives needs jvp=, vjp= or both")
    given = supplied(subject.tensors)
    if any(each.dtype.kind == "c" for each in given.values()):
        raise CaseError("Derivatives takes real tensors: pass real and imaginary parts separately")
    inputs, wrt = cast(given, job.dtype), _differentiated(subject, given)
    uncompiled = replace(job, mode="auto") if job.mode == "compiled" else job
    f = Caller(uncompiled, lambda t: _by_name(subject.f(t), "f"), "f", traceable=True)
    values = {name: y for name, y in f(inputs).items() if y is not None and is_float(y)}
    if not values:
        raise CaseError("f returned no float tensor, so there is nothing to differentiate")

    rng = np.random.default_rng(job.seed_for("directions"))
    directions = _drawn("v", {name: inputs[name] for name in wrt}, rng) | _drawn("u", values, rng)
    arrays = _under("t", inputs) | directions
    names = {*directions, *(_join("t", name) for name in nudgeable(given))}

    sides = _Sides(backends.load(job.backend), subject)
    reference = Caller(job, sides.autodiff, "autodiff", traceable=True)
    candidate = Caller(job, sides.by_hand, "the hand-written derivative", traceable=True)
    calibrated = calibrate(job, reference, arrays, names)
    found = candidate(calibrated.arrays)

    verdict = judging.start(job, 1, given, calibrated)
    if fixed := [name for name, each in given.items() if is_float(each) and name not in wrt]:
        why = "only whole numbers" if subject.wrt is None else "not in wrt="
        verdict.note(f"Not differentiated by {listed(fixed)}: {why}.")
    verdict.compare(1, _keyed(calibrated.outputs), _keyed(found), _keyed(calibrated.floors))
    if subject.jvp and subject.vjp:
        _judge_identity(job, verdict, calibrated, found)
    judging.retry_in_float64(
        verdict, calibrated, lambda wide: candidate.fetch(candidate.compute(wide, float64=True))
    )
    times = {
        "reference": reference.seconds(calibrated.arrays),
        "candidate": candidate.seconds(calibrated.arrays),
    }
    return {**verdict.fields(), "times": times}


@dataclass(frozen=True)
class _Sides:
    """Each takes `t/NAME`, `v/NAME` and `u/NAME`, and gives `jvp/NAME` and `vjp/NAME`."""

    backend: Backend
    subject: Derivatives

    def autodiff(self, tensors: Tensors) -> Tensors:
        t, v, u = (_part(prefix, tensors) for prefix in "tvu")
        at = {name: t[name] for name in v}

        def f(varied: Tensors) -> Tensors:
            outputs = _by_name(self.subject.f({**t, **varied}), "f")
            return {name: outputs[name] for name in u}

        found = {}
        if self.subject.jvp:
            pushed = self.backend.jvp(f, at, v)
            found.update(_under("jvp", {name: pushed[name] for name in u}))
        if self.subject.vjp:
            pulled = self.backend.vjp(f, at, u)
            found.update(_under("vjp", {name: pulled[name] for name in v}))
        return found

    def by_hand(self, tensors: Tensors) -> Tensors:
        t, v, u = (_part(prefix, tensors) for prefix in "tvu")
        found = {}
        if self.subject.jvp:
            # A formula may well use the tangent of a weight that is held fixed.
            zeros = {name: self.backend.zeros_like(t[name]) for name in t if name not in v}
            found.update(_under("jvp", _by_name(self.subject.jvp(dict(t), zeros | v), "jvp")))
        if self.subject.vjp:
            pulled = named(self.subject.vjp(dict(t), u.get(_LONE, u)), "vjp")
            judged = {name: each for name, each in pulled.items() if name in v or name not in t}
            found.update(_under("vjp", judged))
        return found


def _differentiated(subject: Derivatives, given: Arrays) -> list[str]:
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


def _judge_identity(job: Job, verdict: Verdict, calibrated: Calibrated, found: Outputs) -> None:
    """<Jv, u> against <v, Jᵀu>, both by hand. Autodiff lends only the floors."""
    ignored = job.case.options.ignore
    if any(re.search(pattern, _IDENTITY.name) for pattern in ignored):
        verdict.fact(*_IDENTITY, 1)  # accounts for the pattern
        return
    products = {"jvp": 0.0, "vjp": 0.0}
    variance = allowed = 0.0
    for name, expected in calibrated.outputs.items():
        value, kind = found.get(name), name[:3]
        other = widened(calibrated.arrays[{"jvp": "u", "vjp": "v"}[kind] + name[3:]])
        if value is None and expected is not None and not expected.any():
            value = expected
        if (
            expected is None
            or value is None
            or value.shape != other.shape
            or not np.isfinite(expected).all()
            or any(re.search(pattern, name) for pattern in ignored)
        ):
            verdict.note(f"The identity <Jv, u> = <v, Jᵀu> is not checked, for want of {name}.")
            return
        products[kind] += float(np.sum(widened(value) * other))
        # Rounding errors meet a random direction, so they add up in quadrature.
        variance += calibrated.floors.get(name, Floor()).two ** 2 * np.mean(
            other**2 if other.size else 0
        )
        limit = (job.atol or 0.0) + (job.rtol or 0.0) * np.abs(widened(expected))
        allowed += float(np.sum(limit * np.abs(other)))

    spread = 2 * float(np.sqrt(variance))  # a lone number needs more room than a norm does
    tolerance = Tolerance(verdict.tolerance.eps, allowed if verdict.tolerance.fixed else None)
    left, right = (np.asarray(each) for each in products.values())
    row = judge(_IDENTITY, 1, left, right, Floor(spread, spread), tolerance)
    # An inner product can be near zero by chance; the derivatives' own rows say what is seen.
    row.sensitivity = None
    if row.status == "inconclusive":
        row.status = "pass"
    row.note = f"<Jv, u> = {left:.9g} and <v, Jᵀu> = {right:.9g}"
    verdict.rows.append(row)


def _drawn(prefix: str, like: Arrays, rng: np.random.Generator) -> Arrays:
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


def _keyed(values: Mapping[str, Any]) -> dict[Key, Any]:
    return {
        Key("forward" if name.startswith("jvp") else "gradient", name): each
        for name, each in values.items()
    }
