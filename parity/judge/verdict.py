"""The verdict on one job, built up a trace at a time."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from parity.errors import CaseError
from parity.judge import diagnosis
from parity.judge.floors import Floor, distance
from parity.judge.placement import Held
from parity.judge.tensors import Tolerance, judge
from parity.results import CHECKS, Check, CheckStatus, Divergence, Status, TensorResult
from parity.trace import Key, Trace, Value, first_copy, is_float

_DIRECTIONS: dict[Check, Any] = {
    "forward": "forward",
    "outputs": "forward",
    "loss": "forward",
    "gradient": "backward",
    "update": "optimizer",
    "state": "optimizer",
}
_HEAT_MAPS = 3


class Verdict:
    def __init__(
        self, tolerance: Tolerance, world_size: int = 1, ignore: Mapping[str, str] | None = None
    ) -> None:
        self.tolerance = tolerance
        self.world_size = world_size
        self.holdings: Sequence[Held] = ()
        """For the diagnosis, as are `weights`."""
        self.weights: Mapping[str, np.ndarray] = {}
        self.rows: list[TensorResult] = []
        self.notes: list[str] = []
        self.diagnosis: list[str] = []
        self._ignore = ignore or {}
        self._ignored: dict[str, set[str]] = {pattern: set() for pattern in self._ignore}
        self._expected: set[Check] = set()
        self._forms: dict[int, list[str]] = {}

    def expect(self, *checks: Check) -> None:
        """These checks apply: they are `not-run` if nothing is compared under them."""
        self._expected.update(checks)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def fact(self, check: Check, name: str, step: int, problem: str = "") -> None:
        """Record a finding that is not a comparison. It fails if there is a problem."""
        if not self._ignores(name):
            status: CheckStatus = "fail" if problem else "pass"
            layer = Key(check, name).layer
            self.rows.append(
                TensorResult(
                    check=check, name=name, step=step, status=status, layer=layer, note=problem
                )
            )

    def compare(
        self, step: int, reference: Trace, candidate: Trace, floors: Mapping[Key, Floor]
    ) -> None:
        """Judge every tensor. Ranks' copies that differ are each judged, and under `replicas`."""
        for key, value in reference.items():
            expected, found = first_copy(value), candidate.get(key)
            if self._ignores(key.name):
                continue
            if expected is None:
                if (extra := first_copy(found)) is not None and extra.any():
                    self.fact(*key, step, "the candidate has a value, and the reference's is None")
            elif is_float(expected) and np.isnan(expected).any():
                raise CaseError(f"the reference's {key.check} has NaN in {key.name} at step {step}")
            elif key not in candidate:
                self.fact(*key, step, "the candidate has no such tensor")
            else:
                self._judge(key, step, expected, found, floors.get(key, Floor()))
                if isinstance(found, list):
                    name = key.name if key.check == "outputs" else f"{key.name} ({key.check})"
                    self.compare_copies(step, name, found, floors.get(key, Floor()))
        for key, value in candidate.items():
            if key not in reference and value is not None:
                self.fact(*key, step, "the reference has no such tensor")

    def compare_copies(
        self, step: int, name: str, copies: Sequence[np.ndarray], floor: Floor
    ) -> None:
        """Every rank's copy of a replicated value must be rank 0's, up to rounding."""
        if len(copies) < 2 or self._ignores(name):
            return
        key = Key("replicas", name)
        rows = [judge(key, step, copies[0], each, floor, self.tolerance) for each in copies[1:]]
        row = max(rows, key=_badness)
        if row.status == "fail":
            apart = ", ".join(str(i) for i, each in enumerate(rows, 1) if each.status == "fail")
            row.note = f"rank {apart} differs from rank 0. {row.note}".strip(". ")
        else:
            row.status, row.sensitivity = "pass", None  # the tensor's own check says what is seen
        self.rows.append(row)

    def passes(self, key: Key, expected: Value, found: Value, floor: Floor | None) -> bool:
        """Whether every rank's copy would pass. Nothing is recorded."""
        return isinstance(expected, np.ndarray) and all(
            judge(key, 0, expected, each, floor or Floor(), self.tolerance).status != "fail"
            for each in (found if isinstance(found, list) else [found])
        )

    def failed(self, *, besides: Iterable[Check] = ()) -> bool:
        return any(row.status == "fail" and row.check not in besides for row in self.rows)

    def first_failure(self) -> TensorResult | None:
        failures = [row for row in self.rows if row.status == "fail"]
        return min(failures, key=_order, default=None)

    def fields(self) -> dict[str, Any]:
        """The judge's part of a `Result`, `status` included."""
        self._account_for_ignored()
        if not any(row.ratio is not None or row.status == "fail" for row in self._compared()):
            raise CaseError("nothing was compared")
        checks: dict[Check, CheckStatus] = {}
        ratios: dict[Check, float] = {}
        sensitivity: dict[Check, float] = {}
        for check in CHECKS:
            rows = [row for row in self.rows if row.check == check]
            if rows:
                checks[check] = max(rows, key=_badness).status
            elif check in self._expected:
                checks[check] = "not-run"
            if seen := [row.ratio for row in rows if row.ratio is not None]:
                ratios[check] = max(seen)
            if seen := [row.sensitivity for row in rows if row.sensitivity is not None]:
                sensitivity[check] = max(seen)

        status: Status = "pass"
        message, divergence, forms = "", None, []
        if first := self.first_failure():
            status, message = "fail", self._failure_message(first)
            forms = self._forms.get(id(first), [])
            self._mark_downstream(first)
            divergence = Divergence(
                check=first.check,
                tensor=first.name,
                step=first.step,
                layer=first.layer,
                direction=_DIRECTIONS.get(first.check, ""),
            )
        elif blind := [row for row in self.rows if row.status == "inconclusive"]:
            status, message = "inconclusive", _blind_message(blind)
        elif sensitivity:
            message = f"A relative error of {max(sensitivity.values()):.1e} would have failed."
        return {
            "status": status,
            "checks": checks,
            "first_divergence": divergence,
            "message": message,
            "k": self.tolerance.k,
            "ratios": ratios,
            "sensitivity": sensitivity,
            "diagnosis": forms + self.diagnosis,
            "notes": self.notes,
            "tensors": self._kept_rows(),
        }

    def _compared(self) -> list[TensorResult]:
        return [row for row in self.rows if row.status == "fail" or 0 not in row.shape]

    def _judge(self, key: Key, step: int, expected: np.ndarray, found: Value, floor: Floor) -> None:
        copies: Sequence[Any] = found if isinstance(found, list) else [found]
        rows = [judge(key, step, expected, each, floor, self.tolerance) for each in copies]
        row = max(rows, key=_badness)
        self.rows.append(row)
        if key.check == "checkpoint" and row.status != "fail":
            # What a reload keeps is compared exactly, however little the step after it can see.
            row.status, row.sensitivity = "pass", None
        if row.status != "fail" or any(np.shape(each) != expected.shape for each in copies):
            return
        if len(self._forms) < _HEAT_MAPS or row is self.first_failure():
            held = next((each for each in self.holdings if each.name == key.name), None)
            if floor == Floor():
                floor = distance(expected) * self.tolerance.eps
            forms = diagnosis.forms(expected, copies, floor, self.world_size, held, self.weights)
            self._forms[id(row)] = list(forms) if row.ratio is not None else []
            row.heat_map = diagnosis.heat_map(expected, copies[rows.index(row)], held)

    def _ignores(self, name: str) -> bool:
        matches = [pattern for pattern in self._ignore if re.search(pattern, name)]
        for pattern in matches:
            self._ignored[pattern].add(name)
        return bool(matches)

    def _account_for_ignored(self) -> None:
        for pattern, names in self._ignored.items():
            if not names:
                raise CaseError(f"ignore={pattern!r} matches no tensor")
            self.note(f"Ignored {listed(sorted(names))}: {self._ignore[pattern]}")

    def _failure_message(self, row: TensorResult) -> str:
        where = f"{row.check} fails at {row.name}, " + (
            f"step {row.step}" if row.step else "before the first step"
        )
        if row.ratio is None:
            return f"{where}: {row.note}."
        if row.norm == "fixed":
            figures = f"gap {row.gap:.3g} is over the fixed tolerance (floor) {row.floor:.3g}"
        elif not row.floor:
            figures = f"gap {row.gap:.3g}, floor 0: it must be exactly the same"
        else:
            figures = (
                f"gap {row.gap:.3g}, floor {row.floor:.3g} in the {row.norm} "
                f"({row.ratio:.3g} times the floor; the limit is {self.tolerance.k:g})"
            )
        return f"{where}: {figures}{f'; {row.note}' if row.note else ''}."

    def _mark_downstream(self, first: TensorResult) -> None:
        # A placement spoils no number, and the other weights of the same layer part with it.
        for row in self.rows:
            beside = (row.check, row.step, row.layer) == (first.check, first.step, first.layer)
            if row.status == "fail" and not beside:
                row.downstream = "placement" not in (first.check, row.check)

    def _kept_rows(self) -> list[TensorResult]:
        steps = {0, 1, 2, max(self.rows, key=_badness).step}
        return [row for row in self.rows if row.step in steps or row.status == "fail"]


def listed(names: Sequence[str], most: int = 4) -> str:
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def _order(row: TensorResult) -> tuple[int, int]:
    return row.step, CHECKS.index(row.check)


def _badness(row: TensorResult) -> tuple[bool, bool, float]:
    ratio = row.ratio if row.ratio is not None else np.inf if row.status == "fail" else 0.0
    return row.status == "fail", row.status == "inconclusive", ratio


def _blind_message(rows: Sequence[TensorResult]) -> str:
    row = max(rows, key=lambda each: each.sensitivity or 0.0)
    return (
        f"{row.check} is inconclusive at {row.name}, step {row.step}: rounding alone is so large "
        f"that only a relative error of {row.sensitivity:.2g} would have failed."
    )
