"""A run in float64 tells rounding from a bug, on either side of the limit.

A *plain* rerun leaves the code's own casts as they are. Where that leaves a doubt, an *exact* one
widens them too.
"""

from dataclasses import replace

from parity.core.arrays import eps_of
from parity.core.errors import in_a_sentence
from parity.core.keys import Key
from parity.core.records import TensorResult
from parity.judge import constants, waivers
from parity.judge.constants import K
from parity.judge.floors import Floor, distance
from parity.judge.tensors import closest
from parity.judge.verdict import Compared, Verdict
from parity.loop import causes
from parity.loop.float64 import Rerun, Reruns, Tensor, tensor_of

Found = dict[Tensor, Rerun]

_EPS = eps_of("float32")
_JUDGED_IN_FLOAT64 = (
    "Rounding could have hidden a large error in some tensors, so they were judged in float64, "
    "with the code's own casts widened. Their sensitivity holds for a fault that float64 has too."
)


class SecondLook:
    def __init__(self, verdict: Verdict, reruns: Reruns, compiled: bool = False) -> None:
        self._verdict, self._reruns = verdict, reruns
        self._eps = verdict.tolerance.eps
        self._narrow = self._eps > constants.NARROW_EPS
        # A rerun says nothing of what only a compiler, or a kernel for 16 bits, gets wrong.
        self._may_settle = reruns.can_be_exact and not (compiled or self._narrow)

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
            if (each.is_doubtful and each.row.step <= constants.MOST_STEPS_RERUN)
            or (each.row.status != "fail" and each.row.step <= constants.STEPS_CONFIRMED)
        ]
        if verdict.tolerance.fixed or (verdict.failed() and not self._narrow):
            open_to_doubt = [each for each in open_to_doubt if each.is_doubtful]
        suspects = [each for each in open_to_doubt if self._is_suspect(each.row)]
        if small and (suspects or cheap or self._narrow):
            suspects = open_to_doubt
        if not (wanted := {tensor_of(each) for each in (*suspects, *explained)}):
            return
        # If a doubtful failure is cleared, the first of the others is the one to explain.
        firm = [each for each in rows if each.row.status == "fail" and not each.is_doubtful]
        wanted |= {
            tensor_of(each) for each in firm[:1] if each.row.step <= constants.MOST_STEPS_RERUN
        }
        if (problem := self._look(suspects, wanted)) and verdict.first_failure():
            verdict.diagnosis.append(f"It could not be run again in float64: {problem}.")
        elif problem:
            verdict.note(f"It is judged in its own dtype only, since float64 gave {problem}.")

    def _is_suspect(self, row: TensorResult) -> bool:
        settles = self._may_settle or row.check in ("update", "state")
        return (row.status == "inconclusive" and settles) or (row.ratio or 0.0) > constants.SUSPECT

    def _look(self, suspects: list[Compared], wanted: set[Tensor]) -> str:
        """Returns why there was no rerun, if there was none."""
        verdict, plain, problem = self._verdict, {}, ""
        try:
            plain = self._reruns.run(wanted)
        except Exception as error:
            problem = in_a_sentence(error)
        doubtful = [each for each in suspects if each.is_doubtful]
        suspects = [each for each in suspects if not each.is_doubtful]
        for each, rerun in _paired(doubtful, plain):
            self._clear_if_rounding(each, rerun)
        exact = self._exact(suspects, wanted, plain, problem)
        try:
            self._revise(suspects, plain, exact)
            first = verdict.first_failure()
            if first and (tensor := tensor_of(first)) in plain | exact:
                best = (plain | exact)[tensor]
                causes.explain(verdict, first, best, plain.get(tensor), self._reruns)
        except Exception as error:
            return in_a_sentence(error)
        return "" if exact else problem

    def _exact(
        self, suspects: list[Compared], wanted: set[Tensor], plain: Found, problem: str
    ) -> Found:
        """Empty if it could change nothing, or can't be had."""
        if not self._reruns.can_be_exact or not (problem or self._in_doubt(suspects, plain)):
            return {}
        try:
            exact = self._reruns.run(wanted, exact=True)
            if self._same_computation(suspects, exact):
                return exact
            obstacle = "the two sides then differ as they did not before"
        except Exception as error:
            obstacle = in_a_sentence(error)
        if obstacle != problem:
            self._verdict.note(f"The code's own casts could not be widened to float64: {obstacle}.")
        return {}

    def _in_doubt(self, suspects: list[Compared], plain: Found) -> bool:
        first = self._verdict.first_failure()
        if first and (rerun := plain.get(tensor_of(first))):
            return causes.may_be_a_cast(first, rerun, self._eps)
        least = constants.SHOWS_AS_WRITTEN * constants.REAL_GAP
        return any(
            self._is_over(each, rerun)
            or (rerun.exceeds(least) and not each.floor.zero)
            or (self._may_settle and each.unproven and not _is_a_like_step(each, rerun))
            for each, rerun in _paired(suspects, plain)
        )

    def _revise(self, suspects: list[Compared], plain: Found, exact: Found) -> None:
        best = plain | exact
        if self._may_settle:
            suspects = _without_true_zeros(suspects, exact)
        real = {
            tensor: each
            for each in suspects
            if (rerun := best.get(tensor := tensor_of(each)))
            and self._is_over(each, rerun)
            and self._shows_as_written(each, rerun, plain.get(tensor))
        }
        if real and self._same_computation(suspects, best):
            try:
                steady = self._reruns.steady({tensor: best[tensor] for tensor in real})
            except Exception as error:
                steady = set()
                for each in real.values():
                    each.row.status, each.row.sensitivity = "inconclusive", None
                    each.row.note = (
                        "the sides differ in float64, and the run that would tell a fault from a "
                        f"cast gave {in_a_sentence(error)}"
                    )
            for tensor in steady:
                row = real[tensor].row
                row.ratio, row.gap, row.floor = self._measured(real[tensor], best[tensor])
                row.status, row.norm = "fail", "float64"
                row.note = "rounding hides it in the job's own dtype"
        for each, rerun in (*_paired(suspects, plain), *_paired(suspects, exact)):
            blind = each.row.status == "inconclusive" and not self._narrow
            if blind and not self._is_over(each, rerun):
                self._settle(each, rerun)

    def _clear_if_rounding(self, doubtful: Compared, plain: Rerun) -> None:
        """A cast would have stayed in that run, so both sides compute in the same types."""
        row, whole = doubtful.row, doubtful.as_a_whole
        if closest(plain.gap, doubtful.floor)[1] > constants.SHRUNK * (row.ratio or 0.0):
            return
        doubtful.as_a_whole, doubtful.close_call = None, False
        if whole:
            note = "its smallest entries differ, by rounding only"
            for name, value in whole.model_copy(update={"note": note}):
                setattr(row, name, value)
            return
        assert row.ratio and row.floor
        room = constants.WORSE_FORMULA / K
        row.status, row.note = "pass", f"it rounds {row.ratio:.2g} times as much as the reference"
        row.ratio, row.floor, row.heat_map = row.ratio / room, row.floor * room, None
        row.downstream = False
        if row.sensitivity:
            row.sensitivity = row.sensitivity * room if row.sensitivity * room < 1 else None
        self._verdict.waive(waivers.ROUNDS_WORSE, row.step, doubtful.key)
        self._verdict.fact(doubtful.key.under("precision", row.check), row.step)

    def _settle(self, blind: Compared, rerun: Rerun) -> None:
        """An inconclusive tensor on which the two sides agree in float64."""
        row, size = blind.row, distance(rerun.expected).two
        if not rerun.exact and _is_a_like_step(blind, rerun):
            row.status, row.note = "pass", "too small a step for float32, so judged in float64"
            row.sensitivity = constants.REAL_GAP * size / rerun.scales.typical
        elif rerun.exact and self._may_settle and blind.unproven:
            native, gap = blind.unproven
            if native.shape != rerun.expected.shape:
                return
            rounding = distance(native, rerun.expected).two
            alike = gap <= max(constants.MUST_SEE * size, constants.ROUNDS_ALIKE * rounding)
            if alike and size > constants.SIGNAL * rounding:
                row.status = "pass"
                row.note = f"judged in float64: {rounding / size:.1e} of the reference is rounding"
                coarser = max(1.0, rerun.least_scale / rerun.scales.typical)
                row.sensitivity = constants.REAL_GAP * coarser
                self._verdict.note(_JUDGED_IN_FLOAT64)

    def _same_computation(self, suspects: list[Compared], reruns: Found) -> bool:
        """If a gap has grown far over the limit, the sides compute something they did not before.

        Unless an earlier step has parted their variables, since in a rerun both run free.
        """
        pairs = _paired(suspects, reruns)
        parted = [c.row.step for c, rerun in pairs if c.key.is_variable and self._is_over(c, rerun)]
        last = min(parted, default=constants.MOST_STEPS_RERUN)
        return not any(
            closest(rerun.gap, each.floor)[1] > 2 * K
            for each, rerun in pairs
            if each.row.step <= last and not each.key.is_variable
        )

    def _shows_as_written(self, compared: Compared, rerun: Rerun, plain: Rerun | None) -> bool:
        """Whether the gap is there without the widening that the rerun does."""
        least = constants.SHOWS_AS_WRITTEN
        if plain and plain.gap.two < least * rerun.gap.two and plain.share < least * rerun.share:
            return False
        if plain and (self._narrow or compared.key.is_variable):
            return True
        return least * closest(rerun.gap, compared.floor)[1] <= (compared.row.ratio or 0.0)

    def _is_over(self, compared: Compared, rerun: Rerun) -> bool:
        return self._measured(compared, rerun)[0] > K

    def _measured(self, compared: Compared, rerun: Rerun) -> tuple[float, float, float]:
        """The ratio, gap and floor in float64."""
        found = closest(rerun.gap, self._floor(compared, rerun))[1:]
        if found[0] > K or not rerun.exact or compared.floor.zero:
            return found
        floor = constants.REAL_GAP / K
        return max(found, (rerun.share / floor, rerun.share, floor))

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


def _paired(suspects: list[Compared], reruns: Found) -> list[tuple[Compared, Rerun]]:
    """A twin that skips inference has the same arithmetic in its output in training."""

    def rerun_of(each: Compared) -> Rerun | None:
        stand_in = (each.row.step, Key.of_output(each.key.part, training=True))
        own = reruns.get(tensor_of(each))
        return own or (reruns.get(stand_in) if each.key.role == "output" else None)

    return [(each, rerun) for each in suspects if (rerun := rerun_of(each))]


def _without_true_zeros(suspects: list[Compared], exact: Found) -> list[Compared]:
    """Passes what was inconclusive for holding nothing but the rounding of the code's own casts."""
    blind = [pair for pair in _paired(suspects, exact) if pair[0].row.status == "inconclusive"]
    zeros = {tensor_of(each) for each, rerun in blind if _vanishes(each, rerun)}
    zeros |= {
        tensor_of(each)
        for each, rerun in blind
        if each.key.is_variable
        and (each.row.step, each.key.gradient) in zeros
        and rerun.gap.two <= constants.REAL_GAP * each.floor.two
    }
    for each, _ in blind:
        if tensor_of(each) in zeros:
            each.row.status, each.row.note, each.row.sensitivity = "pass", "truly zero", None
    return [each for each in suspects if tensor_of(each) not in zeros]


def _vanishes(compared: Compared, rerun: Rerun) -> bool:
    """On both sides, down to the rounding of float64.

    With not even that left, the casts are what the code computes, as in `x - x.bfloat16()`.
    """
    key, least = compared.key, constants.ZERO_IN_TWIN * compared.floor.two
    may_be_zero = key.check == "gradient" or key.role == "named"
    return may_be_zero and 0 < distance(rerun.expected).two <= least and rerun.gap.two <= least


def _is_a_like_step(compared: Compared, rerun: Rerun) -> bool:
    size = distance(rerun.expected).two
    return compared.key.is_variable and size > 0 and rerun.gap.two <= constants.REAL_GAP * size
