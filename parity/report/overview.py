"""What a reader wants first: did anything break, where, and can the green be believed?"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from parity.core.records import FAILING, STATUSES, Check, Status
from parity.core.results import Result, Results
from parity.core.wording import count, distinct, magnitude, number

PARTIAL = "The run was cut short, so some jobs have no result."
_COMMIT = re.compile(r"\b([0-9a-f]{12})[0-9a-f]{28}\b")
_SHORTFALLS = {
    "gathered": "gathered a weight",
    "replicated": "left a layer replicated",
    "declared": "only declared the split",
}


@dataclass(frozen=True)
class Verdict:
    status: Status
    """`fail`, `pass`, or `inconclusive` for a run that proved less than it set out to."""
    headline: str
    counts: dict[Status, int]


@dataclass(frozen=True)
class Evidence:
    label: str
    figure: str
    meaning: str
    job: Result | None = None


def verdict(run: Results, vanished: int = 0) -> Verdict:
    """`vanished` is the number of the baseline's jobs that the run lacks."""
    tally = Counter(result.status for result in run.results)
    counts = {status: tally[status] for status in STATUSES if tally[status]}
    total, passed = len(run.results), tally["pass"]
    jobs = count(total, "job")
    if failed := sum(tally[status] for status in FAILING):
        return Verdict("fail", f"{failed:,} of {jobs} failed", counts)
    if run.problems:
        problems = count(len(run.problems), "problem")
        return Verdict("fail", f"No job failed, but the run has {problems}", counts)
    if vanished:
        return Verdict("fail", f"No job failed, but {vanished:,} vanished", counts)
    if not total:
        return Verdict("inconclusive", "No job ran", counts)
    if run.partial:
        return Verdict("inconclusive", f"Unfinished: {passed:,} of {jobs} passed so far", counts)
    if passed == total:
        return Verdict("pass", f"All {jobs} passed" if total > 1 else "The one job passed", counts)
    settled = passed + tally["known-failure"] == total and passed > 0
    headline = f"{passed:,} of {jobs} passed, with no unexpected failure"
    return Verdict("pass" if settled else "inconclusive", headline, counts)


def grouped(results: Sequence[Result]) -> list[list[Result]]:
    """Jobs of one case that went wrong in the same place, the worst status first."""
    groups = defaultdict(list)
    for result in sorted(results, key=lambda result: STATUSES.index(result.status)):
        first = result.first_divergence
        place = (first.check, first.tensor) if first else result.message
        groups[result.status, result.op, result.case, place].append(result)
    return list(groups.values())


def failures(run: Results) -> list[list[Result]]:
    return grouped([result for result in run.results if result.status in FAILING])


def where(run: Results) -> str:
    """The backends on which jobs failed, and the checks at which they began to."""

    def tally(names: Iterable[str]) -> str:
        return distinct(f"{name} ({n:,})" for name, n in Counter(names).most_common())

    failed = [result for result in run.results if result.status in FAILING]
    backends = tally(result.backend for result in failed)
    checks = tally(r.first_divergence.check for r in failed if r.first_divergence)
    return f"On {backends}." + (f" First diverging at {checks}." if checks else "")


def unproven(run: Results) -> list[list[Result]]:
    """The jobs that neither passed nor fail the run."""
    return grouped([r for r in run.results if r.status != "pass" and r.status not in FAILING])


def unexercised(run: Results) -> list[list[Result]]:
    """Jobs of one case that left the same paths out, passes first: it is they that it weakens."""
    groups = defaultdict(list)
    for result in sorted(run.results, key=lambda result: result.status != "pass"):
        if result.unexercised:
            groups[result.op, result.case, *result.unexercised].append(result)
    return list(groups.values())


def limit_used(result: Result, check: Check) -> float | None:
    """How close the check came to failing: 1 is at the limit."""
    ratio = result.ratios.get(check)
    return magnitude(ratio) / result.k if ratio is not None and result.k else None


def most_used(result: Result) -> float:
    return max((limit_used(result, check) or 0.0 for check in result.ratios), default=0.0)


def weak_placement(result: Result) -> str:
    """How a job's weights fall short of a confirmed split, or "" if they don't."""
    if any(weight.state == "gathered" for weight in result.plan):
        return "gathered"
    # A replicated bias beside a split kernel is part of any good plan; a whole layer is not.
    layers = {_layer(weight.name) for weight in result.plan}
    split = {_layer(weight.name) for weight in result.plan if weight.state == "split"}
    if layers - split or (result.split_fraction is not None and result.split_fraction < 0.5):
        return "replicated"
    return "declared" if any(weight.only_declared for weight in result.plan) else ""


def _layer(weight: str) -> str:
    return weight.rpartition("/" if "/" in weight else ".")[0]


def _closest_pass(result: Result) -> float | None:
    """The largest gap ÷ floor of a tensor that passed. A check that failed may have such too."""
    ratios = [ratio for check, ratio in result.ratios.items() if result.checks.get(check) == "pass"]
    if result.status != "pass":
        ratios += [t.ratio for t in result.tensors if t.status == "pass" and t.ratio is not None]
    return max(ratios, key=magnitude, default=None)


def evidence(run: Results) -> Iterator[Evidence]:
    """The weakest points of what passed."""
    passed = [result for result in run.results if result.status == "pass"]
    calls = [
        (magnitude(ratio) / result.k, ratio, result)
        for result in run.results
        if result.k and (ratio := _closest_pass(result)) is not None
    ]
    if calls:
        _, ratio, job = max(calls, key=lambda call: call[0])
        figure = f"{number(ratio)} times the floor"
        meaning = f"The limit is {number(job.k)}, and no passing tensor came nearer."
        yield Evidence("Closest call", figure, meaning, job)
    for dtype in sorted({result.dtype for result in passed if result.sensitivity}):
        jobs = [result for result in passed if result.dtype == dtype and result.sensitivity]
        job = max(jobs, key=lambda result: max(result.sensitivity.values()))
        meaning = "Even the least sensitive check would have caught a relative error this large."
        figure = f"{max(job.sensitivity.values()):.2g}"
        yield Evidence(f"Sensitivity in {dtype}", figure, meaning, job)
    if sharded := [result for result in passed if result.split_fraction is not None]:
        weak = Counter(map(weak_placement, sharded))
        figure = f"{weak.pop('', 0):,} of {count(len(sharded), 'job')}"
        rest = distinct(f"{n:,} {_SHORTFALLS[kind]}" for kind, n in weak.items())
        meaning = f"{rest}." if rest else "Every layer with weights ran on shards."
        yield Evidence("Shown to be wholly split", figure, meaning)


def provenance(run: Results) -> dict[str, str]:
    """The commit, seeds and versions, as text."""
    facts = dict(run.environment)
    versions = facts.pop("versions") if isinstance(facts.get("versions"), dict) else {}
    ordered = {
        "commit": facts.pop("commit", None),
        "seed": sorted({result.seed for result in run.results}),
        "date": facts.pop("date", None),
        **versions,
        **facts,
    }
    return {
        name: _COMMIT.sub(r"\1", distinct(value) if isinstance(value, list) else str(value))
        for name, value in ordered.items()
        if value not in (None, "", [])
    }


def warnings(run: Results) -> list[str]:
    found = [PARTIAL] if run.partial else []
    if isinstance(run.environment.get("commit"), list):
        found.append("These results were merged from different commits.")
    return found
