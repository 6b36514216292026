"""A run in float64 tells rounding from a bug, on either side of the limit."""

from dataclasses import replace

from parity.core.arrays import eps_of
from parity.core.errors import in_a_sentence
from parity.core.keys import Key
from parity.core.records import TensorResult
from parity.judge import constants
from parity.judge.constants import K
from parity.judge.floors import Floor, distance
from parity.judge.tensors import closest
from parity.judge.verdict import Compared, Verdict
from parity.loop.float64 import Rerun, Reruns, Tensor

_EPS = eps_of("float32")


class SecondLook:
    def __init__(self, verdict: Verdict, reruns: Reruns) -> None:
        self._verdict, self._reruns = verdict, reruns
        self._eps = verdict.tolerance.eps
        self._narrow = self._eps > constants.NARROW_EPS

    def take(self, small: bool, cheap: bool) -> None:
        """All of a `small` subject is rerun, and if that is `cheap` even with no suspect."""
        verdict, first = self._verdict, self._verdict.first_failure()
        rows = [
            each
            for each in verdict.compared
            if each.row.ratio is not None and each.key.check != "checkpoint"
        ]
        explained = [
            each for each in rows if each is first and each.row.step <= constants.MOST_STEPS_RERUN
        ]
        open_to_doubt = [
            each
            for each in rows
            if (each.as_a_whole and each.row.step <= constants.MOST_STEPS_RERUN)
            or (each.row.status != "fail" and each.row.step <= constants.STEPS_CONFIRMED)
        ]
        if verdict.tolerance.fixed or (verdict.failed() and not self._narrow):
            open_to_doubt = [each for each in open_to_doubt if each.as_a_whole]
        suspects = [each for each in open_to_doubt if _is_suspect(each.row)]
        if small and (suspects or cheap or self._narrow):
            suspects = open_to_doubt
        if not (wanted := {_tensor(each) for each in (*suspects, *explained)}):
            return
        # If a doubtful failure is cleared, the first of the others is the one to explain.
        firm = [each for each in rows if each.row.status == "fail" and not each.as_a_whole]
        wanted |= {
            _tensor(each) for each in firm[:1] if each.row.step <= constants.MOST_STEPS_RERUN
        }
        try:
            reruns = self._reruns.run(wanted)
            self._revise(suspects, reruns)
            if (first := verdict.first_failure()) and (rerun := reruns.get(_tensor(first))):
                self._explain(first, rerun)
        except Exception as error:
            if verdict.first_failure():
                verdict.diagnosis.append(
                    f"It could not be run again in float64: {in_a_sentence(error)}."
                )

    def _revise(self, suspects: list[Compared], reruns: dict[Tensor, Rerun]) -> None:
        real: dict[Tensor, Compared] = {}
        trusted = True
        for each in suspects:
            row, tensor = each.row, _tensor(each)
            # A twin that skips inference has the same arithmetic in its output in training.
            stand_in = (row.step, Key.of_output(each.key.part, training=True))
            if not (
                rerun := reruns.get(tensor)
                or (reruns.get(stand_in) if each.key.role == "output" else None)
            ):
                continue
            ratio, native = closest(rerun.gap, each.floor)[1], row.ratio or 0.0
            if each.as_a_whole:
                if ratio <= constants.SHRUNK * native:
                    _overwrite(
                        row, each.as_a_whole, "its smallest entries differ, by rounding only"
                    )
                    each.as_a_whole = None
            elif ratio > 2 * K and not each.key.is_variable:
                trusted = False  # in float64 the sides compute something that they did not before
            elif closest(rerun.gap, self._floor(each, rerun))[1] > K:
                if tensor in reruns and (
                    self._narrow or each.key.is_variable or ratio <= 2 * native
                ):
                    real[tensor] = each
            elif row.status == "inconclusive" and each.key.is_variable and not self._narrow:
                size = distance(rerun.expected).two
                if size > 0 and rerun.gap.two <= constants.REAL_GAP * size:
                    row.status, row.note = (
                        "pass",
                        "too small a step for float32, so judged in float64",
                    )
                    row.sensitivity = constants.REAL_GAP * size / rerun.scales.typical
        if not (real and trusted):
            return
        for tensor in self._reruns.steady({tensor: reruns[tensor] for tensor in real}):
            row, floor = real[tensor].row, self._floor(real[tensor], reruns[tensor])
            _, row.ratio, row.gap, row.floor = closest(reruns[tensor].gap, floor)
            row.status, row.norm = "fail", "float64"
            row.note = "rounding hides it in the job's own dtype"

    def _floor(self, compared: Compared, rerun: Rerun) -> Floor:
        """For a gap in float64, which only constants that stay in float32 can rightly cause."""
        floor, size = compared.floor, distance(rerun.expected)
        share = min(1.0, constants.CONSTANTS * _EPS / self._eps)
        limit = replace(
            floor * share, by_entry=floor.by_entry * share, by_slice=floor.by_slice * share
        )
        if compared.key.is_variable:
            # Most of such a floor is the stored weight's rounding, of which float64 has none.
            two = (
                float("inf") if floor.zero else max(constants.REAL_GAP * size.two, _EPS * floor.two)
            )
            limit = Floor(two if self._narrow or floor.zero else min(two, floor.two), float("inf"))
        elif self._narrow and not floor.zero:
            limit |= size * constants.REAL_GAP | rerun.scales.at_least(constants.REAL_GAP)
        return Floor(
            limit.two / K, limit.largest / K, limit.zero, limit.by_entry / K, limit.by_slice / K
        )

    def _explain(self, first: Compared, rerun: Rerun) -> None:
        """The gap is in the first failure's own norm."""
        verdict, row, floor = self._verdict, first.row, first.floor
        if not row.gap:
            return
        gaps = {
            "2-norm": rerun.gap.two,
            "entrywise": max(rerun.gap.by_entry, rerun.gap.by_slice),
            "float64": row.gap,
        }
        gap = gaps.get(row.norm or "", rerun.gap.largest)
        if gap <= constants.SHRUNK * row.gap:
            verdict.diagnosis.append(
                f"The gap shrinks in float64, to {gap:.3g}, so it depends on precision: look for "
                "a sum or a cast in too narrow a type. It is still more than the reference's own "
                "rounding."
            )
            return
        # No cast to 16 bits could have made a gap of so many floors.
        gross = closest(rerun.gap, floor)[1] > K * max(1.0, eps_of("bfloat16") / self._eps)
        steady = (
            gross or row.norm == "float64" or bool(self._reruns.steady({_tensor(first): rerun}))
        )
        if steady and (
            self._narrow or row.norm == "float64"
        ):  # here a form stands out from rounding
            verdict.diagnose(first, rerun.expected, rerun.found, self._floor_of_forms(rerun))
        survives = f"The gap survives in float64 ({gap:.3g})"
        if not steady:
            verdict.diagnosis.append(
                f"{survives}, but changes as rounding does when the inputs are nudged: look for a "
                "cast to a narrower type, which stays in a float64 run."
            )
        elif (
            row.norm != "entrywise"
            and rerun.gap.two <= constants.STAYS_IN_FLOAT32 * _EPS * distance(rerun.expected).two
        ):
            verdict.diagnosis.append(
                f"{survives}, but is no more than float32's rounding: it is a very small bug, or a "
                "part of the model computes in float32 whatever its policy."
            )
        else:
            verdict.diagnosis.append(f"{survives}: it is a bug, not rounding.")

    def _floor_of_forms(self, rerun: Rerun) -> Floor:
        return distance(rerun.expected) * _EPS | rerun.scales.at_least(constants.CONSTANTS * _EPS)


def _is_suspect(row: TensorResult) -> bool:
    blind_step = row.status == "inconclusive" and row.check in ("update", "state")
    return blind_step or (row.ratio or 0.0) > constants.SUSPECT


def _tensor(compared: Compared) -> Tensor:
    return compared.row.step, compared.key


def _overwrite(row: TensorResult, other: TensorResult, note: str) -> None:
    for name, value in other.model_copy(update={"note": note}):
        setattr(row, name, value)
