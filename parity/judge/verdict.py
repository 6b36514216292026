"""The verdict on one job, built up a trace at a time."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from parity.core.arrays import is_float, widened
from parity.core.errors import CaseError
from parity.core.keys import Key
from parity.core.mesh import Mesh
from parity.core.pieces import Joined, Place, Value, join, selection
from parity.core.records import Blame, Check, CheckStatus, TensorResult
from parity.core.sides import Trace
from parity.core.wording import listed
from parity.judge import ranks, waivers
from parity.judge.causes import with_a_cause
from parity.judge.causes.evidence import Evidence, Seen, Setting
from parity.judge.constants import HEAT_MAPS, NARROW_EPS, NEAR_SIZE, WORSE_FORMULA, K
from parity.judge.diagnosis import Cause, Difference, pure_factor
from parity.judge.floors import Floor, distance
from parity.judge.heat_maps import heat_map
from parity.judge.summary import Waived, badness, first_failure, summary
from parity.judge.tensors import Tolerance, judge
from parity.judge.waivers import Waiver

Lookalikes = Callable[[Key], Iterable[tuple[str, np.ndarray]]]
"""What a tensor would be after some well-known mistakes, each with its sentence."""


@dataclass
class Compared:
    """A row of the verdict that came from comparing two tensors."""

    key: Key
    row: TensorResult
    floor: Floor
    as_a_whole: TensorResult | None = None
    """If it fails only entry by entry: the row that stands should float64 show that as rounding."""
    close_call: bool = False
    """It fails by no more than a worse formula for the same maths might."""
    unproven: tuple[np.ndarray, float] | None = None
    """If it is inconclusive: the reference's value, and the gap in the 2-norm."""
    forms: list[str] = field(default_factory=list)
    scale: float | None = None
    """If it is the reference times a factor."""
    blame: Blame | None = None

    @property
    def factor(self) -> float | None:
        """The scale of a weight's gradient."""
        return self.scale if (self.key.role, self.key.check) == ("weight", "gradient") else None

    @property
    def is_doubtful(self) -> bool:
        """It fails, but a run in float64 may clear it."""
        return self.close_call or self.as_a_whole is not None


class Verdict:
    def __init__(
        self, tolerance: Tolerance, mesh: Mesh, ignore: Mapping[str, str] | None = None
    ) -> None:
        self.tolerance = tolerance
        self.mesh = mesh
        self.biases: Mapping[str, np.ndarray] = {}
        """For the diagnosis: the vectors that a wrong offset might be a multiple of."""
        self.micro_batches = 1
        """For the diagnosis: how many each rank takes in a step."""
        self.setting = Setting()
        self.rows: list[TensorResult] = []
        self.notes: list[str] = []
        self.diagnosis: list[str] = []
        self._ignore = ignore or {}
        self._ignored: dict[str, set[str]] = {pattern: set() for pattern in self._ignore}
        self._expected: dict[Check, bool] = {}
        self.waived: list[Waived] = []
        self.has_no_backward = False
        """The model's outputs then cover what the loss and the gradients would."""
        self.can_rerun = False
        """Whether a run in float64 is to come, which may clear a close call."""
        self.compared: list[Compared] = []
        self.lookalikes: Lookalikes = lambda key: ()
        self._apart: dict[int, tuple[int, Key, Blame]] = {}
        """For each failing row of `replicas`, by its `id`: its step, its tensor and its ranks."""
        self._heat_maps = 0
        self.layouts: dict[Key, tuple[Place, ...]] = {}
        self._deals_out = False
        """Whether the candidate gives whole weights to some ranks only."""

    def expect(self, *checks: Check, asked: bool = True) -> None:
        """These checks apply. One with nothing under it is inconclusive, if it was asked for."""
        self._expected |= dict.fromkeys(checks, asked)

    def expects(self, check: Check) -> bool:
        return check in self._expected

    def waive(self, waiver: Waiver, step: int, key: Key, reason: str = "") -> None:
        """`reason` is for a cause that is more exact than the waiver's own."""
        if waiver.covered_by in ("loss", "gradient") and self.has_no_backward:
            waiver = replace(waiver, covered_by="outputs")
        if not self.ignores(step, key):
            self.waived.append(Waived(waiver, step, key, reason or waiver.reason))

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def fact(self, key: Key, step: int, problem: str = "", if_so: CheckStatus = "fail") -> None:
        """Record a finding that is not a comparison. It passes unless there is a problem."""
        if not self.ignores(step, key):
            status: CheckStatus = if_so if problem else "pass"
            where: dict[str, Any] = {"check": key.check, "name": key.name, "layer": key.layer}
            self.rows.append(TensorResult(**where, step=step, status=status, note=problem))

    def compare(
        self,
        step: int,
        reference: Trace,
        candidate: Mapping[Key, Value],
        floors: Mapping[Key, Floor],
    ) -> None:
        """Judge every rank's copy of every tensor, and under `replicas` the copies themselves."""
        weights = (value for key, value in candidate.items() if key.role == "weight")
        self._deals_out = self._deals_out or any(map(ranks.lies_off_rank_0, weights))
        for key, expected in reference.items():
            if self.ignores(step, key):
                continue
            found, floor = join(candidate.get(key)), floors.get(key, Floor())
            if expected is None:
                if any(each.any() for each in found.copies):
                    self.fact(key, step, "the candidate has a value, and the reference's is None")
                continue
            if is_float(expected) and np.isnan(expected).any():
                raise CaseError(f"the reference's {key.check} has NaN in {key.name} at step {step}")
            if key == key.gradient and not (found.copies or expected.any()):
                found = join(np.zeros_like(expected))  # if None matters, the update will show it
            if key not in candidate:
                self.fact(key, step, "the candidate has no such tensor")
            elif found.problem:
                self.fact(key, step, f"it {found.problem}")
            else:
                self._judge(key, step, expected, found, floor)
            # A model's activations and gradients are too many to list for agreeing.
            listed_anyway = key.is_variable or key.role == "named"
            if key.check != "checkpoint" and (listed_anyway or len(found.copies) > 1):
                self.compare_copies(key, step, found, floor)
        for key in candidate:
            if key not in reference and join(candidate[key]).copies:
                self.fact(key, step, "the reference has no such tensor")

    def same_bits(self, key: Key, step: int, shape: tuple[int, ...], replicated: bool) -> None:
        """Record a tensor that is known to be the reference's, on every rank, to the bit."""
        where: dict[str, Any] = {"check": key.check, "name": key.name, "layer": key.layer}
        row = TensorResult(**where, step=step, status="pass", shape=shape, ratio=0.0, max_abs=0.0)
        row.note = "the same to the bit"
        self.rows.append(row)
        self.compared.append(Compared(key, row, Floor()))
        if replicated:
            self.fact(key.under("replicas"), step)

    def compare_copies(self, key: Key, step: int, found: Joined, floor: Floor) -> None:
        """Every replica of a piece must be the first, up to rounding."""
        if key.is_variable:
            self.layouts[key] = found.places
        plain = key.is_variable or key.check == "outputs"
        shown = key.under("replicas", "" if plain else key.check)
        if not found.replicated or self.ignores(step, shown):
            return
        (first, *others), whole = found.copies, Floor(floor.two, floor.largest, floor.zero)
        if found.problem or not others:
            self.fact(shown, step, found.problem and f"it {found.problem}")
            return
        rows = [judge(shown, step, first, each, whole, self.tolerance) for each in others]
        self.rows.append(row := max(rows, key=badness))
        if row.status != "fail":
            row.status, row.sensitivity = "pass", None  # the tensor's own check says what is seen
            return
        failing = [p for p in found.places if p.copy and rows[p.copy - 1].status == "fail"]
        apart = [place for place in failing if _stands_apart(place, found, floor)] or failing
        row.note = f"{ranks.disagreement(apart, self.mesh)}. {row.note}".strip(". ")
        odd = sorted({place.rank for place in apart if place.differs_from is not None})
        blame = Blame(mesh=self.mesh.sizes, holders=ranks.holders(found.places), apart=odd)
        self._apart[id(row)] = step, key, blame

    def passes(self, key: Key, expected: np.ndarray | None, found: Joined, floor: Floor) -> bool:
        """Whether every rank's copy would pass. Nothing is recorded."""
        if expected is None or found.first is None:
            return False
        rows = (judge(key, 0, expected, each, floor, self.tolerance) for each in found.copies)
        return all(row.status != "fail" for row in rows)

    def ignores(self, step: int, key: Key) -> bool:
        matches = [pattern for pattern in self._ignore if re.search(pattern, key.name)]
        for pattern in matches:
            self._ignored[pattern].add(key.name)
            self.waived.append(Waived(waivers.IGNORED, step, key, ""))
        return bool(matches)

    def failed(self, *, besides: Iterable[Check] = ()) -> bool:
        """Beyond doubt, so that there is no point in going on."""
        doubtful = {id(each.row) for each in self.compared if each.is_doubtful}
        failing = (row for row in self.rows if row.status == "fail" and id(row) not in doubtful)
        return any(row.check not in besides for row in failing)

    def first_failure(self) -> Compared | None:
        """If it is one of comparing a tensor."""
        row = first_failure(self.rows)
        return next((each for each in self.compared if each.row is row), None)

    def fields(self) -> dict[str, Any]:
        """The judge's part of a `Result`, `status` included."""
        for pattern, names in self._ignored.items():
            if not names:
                raise CaseError(f"ignore={pattern!r} matches no tensor")
            self.note(f"Ignored {listed(sorted(names))}: {self._ignore[pattern]}")
        first, row = self.first_failure(), first_failure(self.rows)
        blame = None
        if id(row) in self._apart:
            step, key, blame = self._apart[id(row)]
            first = next((c for c in self.compared if (c.row.step, c.key) == (step, key)), None)
        blame = (first.blame if first else None) or blame
        forms = [*first.forms, *self._factors_by_layer(first)] if first else []
        fields = summary(self.rows, self.waived, self._expected, self.tolerance.k)
        notes = [*self.notes, *fields["notes"]]
        evidence = self._evidence(row, blame) if row else None
        diagnosis = with_a_cause(evidence, forms, self.diagnosis)
        return fields | {"diagnosis": diagnosis, "notes": notes, "blame": blame}

    def _evidence(self, first: TensorResult, blame: Blame | None) -> Evidence:
        rows = [row for row in self.rows if row.step == first.step]
        seen = [Seen(c.key, c.row, c.scale) for c in self.compared if c.row.step == first.step]
        split = {key for key, places in self.layouts.items() if ranks.split_axes(places)}
        counts = self.mesh.size, self.micro_batches
        return Evidence(first, rows, seen, split, blame, *counts, self.setting)

    def diagnose(
        self,
        compared: Compared,
        expected: np.ndarray,
        found: Joined,
        floor: Floor,
        with_forms: bool = True,
    ) -> None:
        """Give a failure its heat map, blame and forms. All copies have the reference's shape."""
        found = self._placed(compared.key, found)
        floor = distance(expected) * self.tolerance.eps if floor == Floor() else floor
        passes = self.micro_batches if compared.key.check in ("loss", "gradient") else 1
        is_reduced = compared.key.check in ("forward", "outputs", "loss", "gradient")
        difference = Difference(expected, found, floor, self.mesh, passes, is_reduced)
        if with_forms and compared.row.ratio is not None:
            lookalikes = self.lookalikes(compared.key)
            compared.forms = list(difference.forms(self.biases, lookalikes, compared.floor))
        compared.blame = difference.blame()
        compared.row.heat_map = heat_map(expected, found, difference.worst_copy, self.mesh)

    def _judge(
        self, key: Key, step: int, expected: np.ndarray, found: Joined, floor: Floor
    ) -> None:
        def rows_under(floor: Floor) -> list[TensorResult]:
            copies = found.copies or (None,)
            return [judge(key, step, expected, each, floor, self.tolerance) for each in copies]

        self.rows.append(row := max(rows := rows_under(floor), key=badness))
        self.compared.append(compared := Compared(key, row, floor))
        if row.status == "inconclusive":
            compared.unproven = expected, max(distance(c, expected).two for c in found.copies)
        if row.status != "fail":
            if key.check == "checkpoint":
                # What a reload keeps is compared exactly, however little the next step can see.
                row.status, row.sensitivity = "pass", None
            return
        if row.norm == "entrywise":
            whole = max(rows_under(Floor(floor.two, floor.largest)), key=badness)
            compared.as_a_whole = whole if whole.status != "fail" else None
        elif self.can_rerun and self.tolerance.eps < NARROW_EPS and row.norm != "fixed":
            compared.close_call = row.ratio is not None and row.ratio <= WORSE_FORMULA
        # Where only another copy of a weight has moved wrongly, `replicas` is the cause.
        row.downstream = key.check == "update" and key.is_variable and rows[0].status != "fail"
        if not found.copies or any(each.shape != expected.shape for each in found.copies):
            return
        if key.role in ("weight", "layer", "output") and is_float(expected):
            compared.scale = pure_factor(expected, found.copies[rows.index(row)], floor)
        earliest = first_failure([each for each in self.rows if each.check != "replicas"])
        if self._heat_maps < HEAT_MAPS or row is earliest:
            self._heat_maps += 1
            self.diagnose(compared, expected, found, floor, with_forms=row is earliest)

    def _factors_by_layer(self, first: Compared) -> list[str]:
        step = first.row.step
        factors = {c.key.layer: c.factor for c in self.compared if c.factor and c.row.step == step}
        if first.factor is None or max(factors.values()) / min(factors.values()) < 1 + NEAR_SIZE:
            return []
        each = listed([f"{factor:.3g} at {layer}" for layer, factor in factors.items()])
        if self.setting.shrinks_gradients:  # each rank may have clipped by its own factor
            return []
        cause = (
            f"Each layer's gradient has a factor of its own ({each}): the same mistake is made in "
            "every layer's backward pass. Look for a collective whose backward sums again."
        )
        return [Cause(cause)]

    def _placed(self, key: Key, found: Joined) -> Joined:
        """A gradient that the engine has gathered lay where its weight does."""
        layout = self.layouts.get(key.owner, ()) if key.role == "weight" else ()
        gathered = len(found.copies) == 1 and not ranks.split_axes(found.places)
        if key.check == "gradient" and gathered and ranks.split_axes(layout):
            return replace(found, places=tuple(replace(each, copy=0) for each in layout))
        # Where weights are dealt out, one that is whole on rank 0 alone is that rank's own.
        if self._deals_out and key.weight and not ranks.holders([*found.places, *layout]):
            whole = tuple(map(range, found.copies[0].shape))
            return replace(found, places=(Place(0, whole, 0),))
        return found


def _stands_apart(place: Place, found: Joined, floor: Floor) -> bool:
    """Whether a copy differs from the first where this piece of it lies."""
    first, own = found.copies[0], found.copies[place.copy]
    if first.shape != own.shape:
        return True
    where = selection(place.index)
    return not (np.abs(widened(own[where]) - widened(first[where])) <= K * floor.largest).all()
