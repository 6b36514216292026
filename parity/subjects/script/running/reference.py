"""Lets a reference of several ranks be used as one of a single process is."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from parity.core.errors import CaseError
from parity.subjects.script.joining.joiner import Joiner
from parity.subjects.script.joining.layout import Layout
from parity.subjects.script.recording import Rank, index_path
from parity.subjects.script.running.outcome import Unfinished


class Reference:
    def __init__(self, new_folder: Callable[[], Path]) -> None:
        self._new_folder = new_folder
        self._ranks: dict[Path, list[Rank]] = {}
        """By the folder of each joined recording."""
        self._cut: dict[tuple[str, int], Path] = {}
        self._joiner: Joiner | None = None

    def ranks_of(self, run: Rank) -> list[Rank]:
        return self._ranks.get(run.path.parent, [run])

    def first_look(self, ranks: list[Rank]) -> Rank:
        """Before the candidate has run, which may be needed to place what is cut by hand."""
        if len(ranks) > 1 and (ranks[0].path.parent / "keras.mark").exists():
            raise CaseError(f"A Keras reference must have one device, and has {len(ranks)}.")
        return ranks[0] if len(ranks) == 1 else self._joined(Joiner(Layout(ranks)), ranks, False)

    def beside(
        self, survey: Rank, candidate: Sequence[Rank], rules: Mapping[str, Sequence[str | None]]
    ) -> tuple[Rank, list[str]]:
        """The survey as it is to be judged by, and notes. Later runs are joined as it is."""
        if len(ranks := self.ranks_of(survey)) == 1:
            return survey, []
        self._joiner = Joiner(Layout(ranks, candidate, rules))
        return self._joined(self._joiner, ranks, True), self._joiner.layout.notes

    def orders_for_ranks(self, orders: dict[str, Any]) -> dict[str, Any]:
        """Each rank reads its own part of the recordings that the orders name."""
        if not self._joiner:
            return orders
        orders, layout = dict(orders), self._joiner.layout
        if len(layout.stages) > 1:
            # Only the next pass shows that a first step is over, and a later stage would get none.
            steps = max(orders["steps"], min(2, len(layout.ranks[0].steps)))
            orders |= {"steps": steps, "has_stages": True}
        if given := orders.get("given"):
            if (key := (given, orders["steps"])) not in self._cut:
                self._cut[key] = folder = self._new_folder()
                self._joiner.cut(Rank(index_path(Path(given), 0)), orders["steps"], folder)
            orders["given"] = str(self._cut[key])
        if unnudged := orders.get("unnudged"):
            orders["unnudged"] = str(self._ranks[Path(unnudged)][0].path.parent)
        return orders

    def joined(self, ranks: list[Rank], orders: Mapping[str, Any]) -> Rank:
        if len(ranks) == 1 and not self._joiner:
            return ranks[0]
        if not (self._joiner and self._joiner.fits(ranks)):
            raise Unfinished("error", "The reference has other ranks or variables than at first.")
        # Nudges and other draws are not the same on all ranks.
        return self._joined(self._joiner, ranks, not (orders.get("nudge") or orders.get("redrawn")))

    def _joined(self, joiner: Joiner, ranks: list[Rank], is_strict: bool) -> Rank:
        self._ranks[folder := self._new_folder()] = ranks
        whole = joiner.join(ranks, folder, is_strict)
        whole.printed = ranks[0].printed
        return whole
