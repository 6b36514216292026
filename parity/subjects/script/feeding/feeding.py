"""Decides whether the reference is fed, and from where on.

It is fed as early as can be, so that the code which follows is compared. A later place is taken
only where the sides can't be expected to agree on what comes before it.
"""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from parity.core.mesh import Mesh
from parity.core.records import TensorResult
from parity.core.wording import count, listed
from parity.judge import ranks as wording
from parity.subjects.script.comparison import Comparison, Fed
from parity.subjects.script.encoding import encoded
from parity.subjects.script.feeding.plan import Plan, RowOrders, doubled
from parity.subjects.script.judging import repeats
from parity.subjects.script.judging.expected import loss_of
from parity.subjects.script.judging.losses import Losses
from parity.subjects.script.judging.outputs import ROWS
from parity.subjects.script.matching.readers import NEARLY_ALL, Reader, Side, shared_rows
from parity.subjects.script.matching.rows import Rows, match_rows
from parity.subjects.script.recording import Rank
from parity.subjects.script.running.outcome import Unfinished
from parity.subjects.script.running.runs import Runs
from parity.subjects.script.sources import Batch, Level

_FROM: dict[Level, str] = {
    "indices": "the sampler's indices on",
    "samples": "the data set's samples on, so the code that makes them was not compared",
    "batches": "the loader's batches on, so the data set and the collation were not compared",
    "inputs": "the model's call on, so the code before that was not compared",
}
_MOST_LENDERS = 4


class CannotFeed(Exception):
    """It says what the reference could not be fed."""


class Feeding:
    def __init__(
        self, runs: Runs, survey: Rank, ranks: Sequence[Rank], mesh: Mesh, is_live: bool
    ) -> None:
        """Unless the candidate `is_live`, its pickles are from elsewhere and are never read."""
        self._is_live = is_live
        self._runs, self._survey, self._ranks, self._mesh = runs, survey, ranks, mesh
        self.reference, self.candidate = Side(runs.ranks_of(survey)), Side(ranks)
        self.level: Level | None = None
        """None while the reference draws its own data."""
        self._has_loaders = False
        self._doubts: list[str] = []
        """What it was not fed, and may have used."""
        self._growth, self._cause = 1.0, ""
        self._row_orders: RowOrders = {}

    def compare(self, comparison: Callable[[Fed], Comparison], may_feed: bool) -> Comparison:
        """`comparison` runs the reference, fed as it is told."""
        sides = (self.reference, self.candidate)
        may_feed &= all(each.is_known for each in sides)
        may_feed &= len({(len(each.readers), len(each.data_ranks)) for each in sides}) > 1
        self.level = self._first_level() if may_feed else None
        while self.level:
            try:
                written = comparison(self._orders)
            except Unfinished as error:
                if self.level == "indices" and self._has_pickles() and self._have_one_order():
                    self.level = "samples"
                    continue
                raise CannotFeed(f"the candidate's batches. {error}".rstrip(".")) from None
            fed = Side(self._runs.ranks_of(written.base))
            before, after = (sum(sum(r.rows(1)) for r in s.data_ranks) for s in (sides[0], fed))
            self._growth = after / before if before else 1.0
            later = self._later_level(written, fed)
            if later == self.level and self._has_lost_rows():
                later = None
            if later == self.level:
                self._check(written, fed)
                return written
            self.level = later
        return comparison(lambda ranks: {})

    def notes(self) -> list[str]:
        if not self.level:
            return []
        plan = self._plan(self.candidate)
        fed = [f"batches, from {_FROM[self.level]}"] * (self._has_loaders or self.level == "inputs")
        fed += ["random numbers"] * any(each.draws for each in plan.feeds)
        text = f"The reference was fed the candidate's {', and its '.join(fed)}."
        if self._growth != 1:
            text += f" That made its batch {self._growth:.3g} times as large."
        alike = f"All ranks draw the same numbers for their rows, by {listed(plan.alike)}."
        return [text, alike] if plan.alike else [text]

    def doubt(self, first: TensorResult, factor: float | None, written: Comparison) -> None:
        """Raises if this failure may come from the feeding. It may be only a `factor`."""
        if not self.level:
            return
        if self._doubts and first.check in ("data", "forward", "loss", "gradient"):
            raise CannotFeed(f"{listed(self._doubts)}, and the sides part at {first.name}")
        if self.level == "inputs" and first.check == "loss" and not self._loss_is_in_the_model():
            raise CannotFeed(_LABELS)
        if first.check == "loss" and (ours := loss_of(written.base, first.step)):
            factor = float(Losses(self._ranks, first.step).plain(ours) / ours)
        powers = (self._growth**each for each in (-2, -1, 1, 2))
        by_growth = any(math.isclose(factor or 0, each, rel_tol=0.05) for each in powers)
        if self._growth != 1 and by_growth and first.check in ("loss", "gradient"):
            twice = written.reference(
                "with each row twice", **self._orders(self._ranks, twice=True)
            )
            ours, theirs = loss_of(written.base, 1), loss_of(twice, 1)
            if ours and theirs and math.isclose(theirs / ours, 2, rel_tol=0.05):
                raise CannotFeed(
                    "a batch of another size, since its loss grows with the number of rows"
                )
        if self._growth != 1 and first.check == "update" and self._rate_grows_too():
            raise CannotFeed(
                "a batch of another size, since the learning rate grows with the ranks"
            )

    def diagnosis(self, first: TensorResult) -> list[str]:
        if self.level == "indices" and self._cause:
            return [self._cause]
        if self.level and first.name == ROWS.name:
            return ["The reference was fed the same data, so the sides treat it differently."]
        return []

    def _plan(self, candidate: Side, lender: int = 0) -> Plan:
        return Plan(self.reference, candidate, self.level or "indices", self._row_orders, lender)

    def _orders(
        self, ranks: Sequence[Rank], lender: int = 0, twice: bool = False
    ) -> dict[str, str]:
        feeds = self._plan(self.candidate if ranks is self._ranks else Side(ranks), lender).feeds
        path: Path = self._runs.folder() / "feeds.json"
        path.write_text(encoded([doubled(each) if twice else each for each in feeds]))
        return {"fed": str(path)}

    def _first_level(self) -> Level | None:
        plan, rows = self._plan(self.candidate), self._rows(self._survey)
        differ = any(each.problem for each in rows)
        if any(each.loaders for each in plan.feeds):
            batches = [b for each in self.candidate.loading for b in _batches(each)]
            unseen = not any(each.compared for each in rows)
            draws = any(each.states or each.own_generator for each in batches)
            if not (differ or unseen or draws or plan.draws_differ):
                return None
            readers = [*self.reference.loading, *self.candidate.loading]
            sizes = {tuple(epochs[0][1].size for epochs in each.loaders) for each in readers}
            by_number = len(sizes) == 1 and None not in (
                *sizes.pop(),
                *(b.indices for b in batches),
            )
            if by_number or self._has_pickles():
                self._has_loaders = True
                return "indices" if by_number else "samples"
            return self._at_the_model(rows) if differ else None
        if plan.draws_differ:
            if not differ:
                self._row_orders = {step: self._order_of(each) for step, each in enumerate(rows, 1)}
            return "indices"
        return self._at_the_model(rows) if differ else None

    def _has_lost_rows(self) -> bool:
        """Only fewer ranks, with a batch size for each, make a smaller batch right."""
        fewer = len(self.candidate.data_ranks) / len(self.reference.data_ranks)
        return self._growth < min(1, fewer) and any(e.problem for e in self._rows(self._survey))

    def _later_level(self, written: Comparison, fed: Side) -> Level | None:
        apart = {
            stage: {rank for each in fed.readers for rank in each.sources.apart.get(stage, ())}
            for stage in ("samples", "collated")
        }
        if apart["samples"]:
            if self._has_pickles() and self._samples_may_differ(apart["samples"], written):
                return "samples"
        elif apart["collated"]:
            by_chance = all(self._has_own_generator(at, "collated") for at in apart["collated"])
            if by_chance and self._has_pickles():
                return "batches"
        if self._has_loaders or self.level == "inputs":
            return self.level
        rows = self._rows(written.base)
        if any(each.problem for each in rows):
            return self._at_the_model(rows)
        # Each draw has to meet the row that it was for.
        in_order = (
            self._row_orders.get(n) or _are_in_order(each) for n, each in enumerate(rows, 1)
        )
        return self.level if all(in_order) else "inputs"

    def _order_of(self, rows: Rows) -> list[int]:
        """Empty unless the reference has just these rows, in one pass."""
        ranks = {each.rank for each in self.candidate.data_ranks}
        blocks = sorted((batch, rank, each) for (rank, batch), each in rows.blocks.items())
        places = [row for _, rank, block in blocks if rank in ranks for row in block.rows if row]
        wanted = [(batch, at) for batch, shape in rows.shapes.items() for at in range(shape[0])]
        fits = len(rows.shapes) == 1 and sorted(places) == wanted
        return sorted(range(len(places)), key=places.__getitem__) if fits else []

    def _samples_may_differ(self, ranks: set[int], written: Comparison) -> bool:
        """By chance, or because each rank has a data set of its own."""
        fixed = {
            rank
            for rank in ranks
            if not (self._is_set_up_otherwise(rank) or self._has_own_generator(rank, "samples"))
        }
        if not fixed or (self._have_one_order() and 0 not in ranks):
            return True
        self._cause = (
            f"For the same indices, the data set gives {wording.in_words(fixed, self._mesh)} other "
            "samples than the reference, and no random number explains that."
        )
        again = written.reference("to see if its samples repeat")
        return bool(repeats.data_apart(written.base, again))

    def _is_set_up_otherwise(self, rank: int) -> bool:
        """From other random numbers. Two scripts that are not one file share no place."""
        ours = self.reference.readers[0].sources.set_up
        theirs = self.candidate.readers[rank].sources.set_up
        places = (theirs.keys() & ours.keys()) or (theirs.keys() if ours else ())
        return any(theirs[each] not in ours.values() for each in places)

    def _has_own_generator(self, rank: int, stage: str) -> bool:
        return any(stage in each.own_generator for each in _batches(self.candidate.readers[rank]))

    def _has_pickles(self) -> bool:
        batches = [b for each in self.candidate.loading for b in _batches(each)]
        return bool(batches) and self._is_live and all(each.pickles for each in batches)

    def _have_one_order(self) -> bool:
        """Every rank reads all of what it has, so no sampler deals out one data set."""
        firsts = [each.trained_epochs(0)[0][1] for each in self.candidate.loading]
        read = [{at for batch in each.order for at in batch} for each in firsts]
        return len(read) > 1 and all(
            len(each) > NEARLY_ALL * (firsts[0].size or 0) for each in read
        )

    def _at_the_model(self, rows: Sequence[Rows]) -> Level | None:
        """Only where the script's own loader has made another choice of rows, and a fair one."""
        blocks = [block for step in rows for block in step.blocks.values()]
        if not rows[0].problem or any(each.columns or each.axis for each in blocks):
            return None
        ours, theirs = self.reference.readers[0], self.candidate.data_ranks
        by_chance = any(self._is_set_up_otherwise(each.rank) for each in theirs)
        if not (by_chance or any(row for each in blocks for row in each.rows)):
            return None
        if shared_rows(self.reference, self.candidate):
            return None
        if any(len(step.roots) != 1 for r in (ours, *theirs) for step in r.run.steps.values()):
            raise CannotFeed("the rows of a loop that has no DataLoader and calls several models")
        return "inputs"

    def _check(self, written: Comparison, fed: Side) -> None:
        """Says at once what would make any later failure meaningless."""
        plan = self._plan(self.candidate)
        self._doubts = [f"the random numbers of {each}" for each in dict.fromkeys(plan.unfed)]
        self._doubts += dict.fromkeys(text for each in fed.readers for text in each.sources.misfits)
        if self._doubts and any(each.problem for each in self._rows(written.base)):
            raise CannotFeed(listed(self._doubts))
        if not plan.one_of_several:
            return
        what = f"the random numbers of {listed(plan.one_of_several)}"
        lenders = len(self.candidate.data_ranks)
        self._doubts += [what] * (lenders > _MOST_LENDERS)
        for lender in range(1, min(lenders, _MOST_LENDERS)):
            orders = self._orders(self._ranks, lender)
            other = written.reference("with another rank's random numbers", **orders)
            if any(loss_of(other, step) != loss_of(written.base, step) for step in other.steps):
                raise CannotFeed(
                    f"{what}: they are for a whole batch, and {count(lenders, 'rank')} each draw "
                    "their own"
                )

    def _rows(self, reference: Rank) -> list[Rows]:
        steps = sorted(set(reference.steps).intersection(*(each.steps for each in self._ranks)))
        return [match_rows(reference, self._ranks, step, self._mesh) for step in steps]

    def _loss_is_in_the_model(self) -> bool:
        run = self.reference.readers[0].run
        outputs = (each for each in run.tensors("output", 1) if each.of in run.steps[1].roots)
        return any(not each.shape for each in outputs)

    def _rate_grows_too(self) -> bool:
        ours, theirs = (
            max((each.get("lr", 0.0) for each in run.steps[1].settings.values()), default=0.0)
            for run in (self._survey, self._ranks[0])
        )
        rules = (self._growth, math.sqrt(self._growth))
        return bool(ours) and any(math.isclose(theirs / ours, each, rel_tol=1e-6) for each in rules)


_LABELS = (
    "the labels. The ranks read other rows than it does, by a loader of the script's own, and the "
    "loss is computed outside the model"
)


def _batches(reader: Reader) -> list[Batch]:
    return [batch for each in reader.sources.epochs if each.trained for batch in each.batches]


def _are_in_order(rows: Rows) -> bool:
    """Whether the reference has each pass's rows side by side, and the ranks in their order."""
    firsts: dict[int, list[tuple[int, int]]] = {}
    for (_, batch), block in sorted(rows.blocks.items()):
        known = [row for row in block.rows if row]
        if np.any(np.diff([at for _, at in known]) > 1):
            return False
        firsts.setdefault(batch, []).extend(known[:1])
    return all(list(dict.fromkeys(each)) == sorted(set(each)) for each in firsts.values())
