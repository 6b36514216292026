"""What differs between a run and its baseline."""

from dataclasses import dataclass, field

from parity.core.records import FAILING
from parity.core.results import Result, Results
from parity.core.wording import count, percent
from parity.report.overview import limit_used

# A margin shrank sharply when a check uses this many times more of its limit than before, and
# at least this share of it. Far from the limit, a doubling is only another rounding order.
GROWTH = 2.0
NEAR_LIMIT = 0.5


@dataclass(frozen=True)
class Change:
    job: Result
    note: str


@dataclass(frozen=True)
class Changes:
    newly_failing: list[Change] = field(default_factory=list)
    vanished: list[Change] = field(default_factory=list)
    no_longer_passing: list[Change] = field(default_factory=list)
    shrunk: list[Change] = field(default_factory=list)
    fixed: list[Change] = field(default_factory=list)
    otherwise_changed: list[Change] = field(default_factory=list)
    added: list[Change] = field(default_factory=list)
    new_problems: list[str] = field(default_factory=list)
    left_out: list[Result] = field(default_factory=list)
    """The baseline's jobs that a filter kept from running. That is no change."""

    @property
    def regressed(self) -> bool:
        return bool(self.newly_failing or self.vanished or self.new_problems)

    def sections(self) -> dict[str, list[Change]]:
        """The kinds of change that occurred, by title, the most urgent first."""
        titled = {
            "newly failing": self.newly_failing,
            "vanished": self.vanished,
            "no longer passing": self.no_longer_passing,
            "much closer to the limit": self.shrunk,
            "fixed": self.fixed,
            "with another status": self.otherwise_changed,
            "added": self.added,
        }
        return {title: changes for title, changes in titled.items() if changes}

    def sentence(self) -> str:
        parts = [f"{len(changes):,} {title}" for title, changes in self.sections().items()]
        if self.new_problems:
            parts.append(count(len(self.new_problems), "new problem"))
        left_out = f" The run left out {len(self.left_out):,} of its jobs." * bool(self.left_out)
        return f"Against the baseline: {', '.join(parts) or 'nothing changed'}.{left_out}"


def compare(run: Results, baseline: Results) -> Changes:
    changes = Changes(new_problems=[p for p in run.problems if p not in baseline.problems])
    before = {result.id: result for result in baseline.results}
    for job in run.results:
        old = before.get(job.id)
        change = Change(job, f"{old.status if old else 'new'} → {job.status}")
        if job.status in FAILING and (old is None or old.status not in FAILING):
            changes.newly_failing.append(change)
        elif old is None:
            changes.added.append(change)
        elif old.status == "pass" and job.status != "pass":
            changes.no_longer_passing.append(change)
        elif job.status == "pass" and (old.status in FAILING or old.status == "known-failure"):
            changes.fixed.append(change)
        elif job.status != old.status:
            changes.otherwise_changed.append(change)
        elif job.status == "pass" and (note := _shrunk_margin(old, job)):
            changes.shrunk.append(Change(job, note))
    now, left_out = {result.id for result in run.results}, set(run.left_out)
    for old in (each for each in before.values() if each.id not in now):
        if (old.selected_as or old.id) in left_out:
            changes.left_out.append(old)
        else:
            changes.vanished.append(Change(old, f"was {old.status}"))
    return changes


def _shrunk_margin(old: Result, new: Result) -> str:
    notes = []
    for check in new.ratios:
        was, now = limit_used(old, check), limit_used(new, check)
        if was is not None and now is not None and now >= max(NEAR_LIMIT, GROWTH * was):
            notes.append(f"{check} went from {percent(was)} to {percent(now)} of its limit")
    return "; ".join(notes)
