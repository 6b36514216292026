"""The `placement` check: proof that the candidate runs on shards."""

from collections.abc import Callable, Sequence
from typing import Any

from parity.errors import Skip
from parity.jobs import Job
from parity.judge import placement
from parity.judge.placement import CollectiveLog, Held
from parity.judge.verdict import Verdict, listed
from parity.running.expectation import Expectation
from parity.running.sides import Candidate
from parity.trace import Key, first_copy

_MOST_POISONED = 16


def prove(
    job: Job,
    candidate: Candidate,
    expectation: Expectation,
    verdict: Verdict,
    predicts_with: Callable[[str], bool],
) -> dict[str, Any]:
    """Judge the placement before the first step. Returns its part of the `Result`.

    `predicts_with` says whether the reference's output in inference depends on a weight.
    """
    problems, notes = candidate.remarks()
    for problem in problems:
        verdict.fact("placement", "layout", 0, problem)
    for note in notes:
        verdict.note(note)
    if (holdings := candidate.holdings()) is None:
        return {}
    verdict.holdings = holdings
    log = candidate.collectives(expectation.batch)
    plan = placement.describe(holdings, log)
    sharded = [each.name for each in plan if each.state != "replicated"]
    reread(holdings, job.world_size, 0, verdict, log=log)
    if not sharded and job.case.options.split:
        reasons = listed(sorted({each.reason for each in plan if each.reason}), 2)
        problem = f"every weight is replicated{f' ({reasons})' if reasons else ''}"
        if not job.must_split:
            raise Skip(problem)
        verdict.fact("placement", "weights", 0, f"{problem}; if that is right, say split=False")
    used = _poison(job, candidate, sharded, expectation, verdict, predicts_with)
    if any(each.only_declared for each in plan):
        verdict.note("This runtime keeps no log of collectives, so `split` is only declared.")
    return {
        "plan": plan,
        "split_fraction": placement.split_fraction(plan) if used else 0.0,
        "collectives": log.counts if log else None,
    }


def reread(
    holdings: Sequence[Held] | None,
    world_size: int,
    step: int,
    verdict: Verdict,
    log: CollectiveLog | None = None,
    when: str = "",
) -> None:
    """Judge how the variables are stored; `when` is given for a mesh other than the first."""
    if holdings is None:
        return
    earlier = () if when else verdict.holdings
    found = list(placement.problems(holdings, world_size, log, earlier))
    for name, problem in found:
        verdict.fact("placement", name, step, f"{when}{problem}")
    if not found:
        verdict.fact("placement", f"{when}local shapes", step)


def _poison(
    job: Job,
    candidate: Candidate,
    sharded: list[str],
    expectation: Expectation,
    verdict: Verdict,
    predicts_with: Callable[[str], bool],
) -> bool:
    """Whether the shards are what the model computes with."""
    observed = expectation.observed

    def counts(name: str) -> bool:
        gradient = first_copy(observed.trace.get(key := Key("gradient", name)))
        return gradient is not None and bool(gradient.any()) and not observed.floors[key].zero

    def changes(name: str, training: bool) -> bool:
        # A rank's shard may rightly go unread, as when no id falls in it.
        ranks = reversed(range(job.world_size))
        return any(candidate.output_changes(expectation.batch, name, r, training) for r in ranks)

    def used(name: str) -> bool:
        return changes(name, False) or (not predicts_with(name) and changes(name, True))

    problem = "poisoning its shards left the output unchanged: the model does not run on them"
    if not (names := [name for name in sharded if counts(name)]):
        unused = sharded[:1] if not any(map(used, sharded)) else []
    else:
        unused = [name for name in names[:: -(-len(names) // _MOST_POISONED)] if not used(name)]
    for name in unused:
        verdict.fact("placement", name, 0, problem)
    if sharded and not unused:
        verdict.fact("placement", "poisoned shards", 0)
    return not unused
