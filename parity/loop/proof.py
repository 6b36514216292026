"""The `placement` check: proof that the candidate runs on shards."""

from collections.abc import Callable, Sequence
from typing import Any, cast

from parity.calibrate.expectation import Expectation
from parity.core.errors import Skip
from parity.core.holdings import CollectiveLog, Holding
from parity.core.jobs import Job
from parity.core.keys import Key
from parity.core.sides import Candidate, ShardedCandidate
from parity.core.wording import listed
from parity.judge import placement
from parity.judge.constants import MOST_POISONED
from parity.judge.floors import distance
from parity.judge.verdict import Verdict
from parity.processes.parent import progress


class Proof:
    def __init__(self, job: Job, verdict: Verdict) -> None:
        self._job, self._verdict = job, verdict
        self._at_first: Sequence[Holding] = ()
        self._hides_slots = False

    def hidden(self, key: Key) -> bool:
        """Whether it is a variable that the candidate has said it can't show."""
        return self._hides_slots and key.role == "slot"

    def begin(
        self, candidate: Candidate, expectation: Expectation, predicts_with: Callable[[Key], bool]
    ) -> dict[str, Any]:
        """Judge the placement before the first step. Returns its part of the `Result`.

        `predicts_with` says whether the reference's output in inference depends on a weight.
        """
        remarks = candidate.remarks()
        self._hides_slots = remarks.hides_slots
        for problem in remarks.problems:
            self._fact("layout", 0, problem)
        for note in remarks.notes:
            self._verdict.note(note)
        if (holdings := candidate.holdings()) is None:
            return {}
        candidate, self._at_first = cast(ShardedCandidate, candidate), holdings
        log = candidate.collectives(expectation.batch)
        plan = placement.describe(holdings, log)
        sharded = [each.key for each in holdings if each.sharded and each.key.role != "slot"]
        self.reread(holdings, 0, log)
        may_be_whole = remarks.only_splits_batch or remarks.may_be_whole
        if not sharded and self._job.case.options.split and not may_be_whole:
            reasons = listed(sorted({each.reason for each in plan if each.reason}), 2)
            problem = f"every weight is replicated{f' ({reasons})' if reasons else ''}"
            if not self._job.must_split:
                raise Skip(problem)
            self._fact("weights", 0, f"{problem}; if that is right, say @parity.case(split=False)")
        used = self._poison(candidate, sharded, expectation, predicts_with)
        if any(each.only_declared for each in plan):
            self._verdict.note(
                "This runtime keeps no log of collectives, so `split` is only declared."
            )
        return {
            "plan": plan,
            "split_fraction": placement.split_fraction(plan) if used else 0.0,
            "collectives": log.counts if log else None,
        }

    def reread(
        self,
        holdings: Sequence[Holding] | None,
        step: int,
        log: CollectiveLog | None = None,
        when: str = "",
    ) -> None:
        """Judge how the variables are stored; `when` is given for a mesh other than the first."""
        if holdings is None:
            return
        earlier = () if when else self._at_first
        found = list(placement.problems(holdings, self._verdict.mesh.size, log, earlier))
        for key, problem in found:
            self._verdict.fact(key.under("placement"), step, f"{when}{problem}")
        if not found:
            self._fact(f"{when}local shapes", step)

    def _fact(self, name: str, step: int, problem: str = "") -> None:
        self._verdict.fact(Key("placement", name, name, "named"), step, problem)

    def _poison(
        self,
        candidate: ShardedCandidate,
        sharded: list[Key],
        expectation: Expectation,
        predicts_with: Callable[[Key], bool],
    ) -> bool:
        """Whether the shards are what the model computes with."""
        batch, observed = expectation.batch, expectation.observed

        def has_gradient(key: Key) -> bool:
            found = observed.trace.get(key.gradient)
            moves = found is not None and bool(distance(found).largest)
            return moves and not observed.floors[key.gradient].zero

        def changes(key: Key, training: bool) -> bool:
            # A rank's shard may rightly go unread, as when no id falls in it.
            progress()
            ranks = reversed(range(self._job.world_size))
            return any(candidate.output_changes(batch, key, rank, training) for rank in ranks)

        def used(key: Key) -> bool:
            return changes(key, False) or (not predicts_with(key) and changes(key, True))

        problem = "poisoning its shards left the output unchanged: the model does not run on them"
        if not (keys := list(filter(has_gradient, sharded))):
            unused = sharded[:1] if not any(map(used, sharded)) else []
        else:
            unused = [key for key in keys[:: -(-len(keys) // MOST_POISONED)] if not used(key)]
        for key in unused:
            self._verdict.fact(key.under("placement"), 0, problem)
        if sharded and not unused:
            self._fact("poisoned shards", 0)
        return not unused
