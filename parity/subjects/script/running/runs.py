"""The runs of the jobs that share a reference, each in a folder of its own, one after the other."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from parity.core.wording import count
from parity.processes.capacity import cpu_limit
from parity.processes.scratch import remove_trees
from parity.subjects.script import loops, sparing
from parity.subjects.script.files.prepared import Prepared
from parity.subjects.script.judging.repeats import begin_alike
from parity.subjects.script.orders import Orders
from parity.subjects.script.pool import NotKept, OnlySummed
from parity.subjects.script.recording import Rank
from parity.subjects.script.request import Script
from parity.subjects.script.running import derived
from parity.subjects.script.running.allotment import Allotment
from parity.subjects.script.running.command import Commands
from parity.subjects.script.running.keeping import Keeper, Which
from parity.subjects.script.running.outcome import Unfinished, recorded
from parity.subjects.script.running.progress import Clock, Progress
from parity.subjects.script.running.reference import Reference
from parity.subjects.script.running.room import Room


@dataclass
class _Side:
    """A command that has had its first run."""

    first: Sequence[Rank]
    prepared: Prepared
    is_proven: bool = False
    """A run that was given the prepared files has begun just as the first did."""


class Runs:
    def __init__(
        self, script: Script, commands: Commands, progress: Progress, others: Sequence[Script] = ()
    ) -> None:
        """`others` are the further jobs that share the reference."""
        candidates = [each.candidate for each in (script, *others)]
        self.allotment = Allotment(script.device, script.reference, candidates)
        self._script, self._commands, self._tell = script, commands, progress
        self.room, self._keeper = (
            Room(commands.folder, not script.is_fixed),
            Keeper(commands.folder),
        )
        self._clock = Clock(progress)
        self.spares = self.may_sum = True
        """Whether this job leaves off the disk what it does not expect to need."""
        self.sums = False
        """Whether further runs record their layers' outputs as sums."""
        self._sides: dict[tuple[str, str, int], _Side] = {}
        self._surveys: dict[tuple[int, bool, bool], list[Rank] | Unfinished] = {}
        self._joined = Reference(self.folder)
        self._sizes: dict[str, int] = {}
        """By side, its number of ranks."""
        self.compiles = True
        """Whether further runs compile what their scripts ask for."""
        self._of_job: list[Path] = []
        self._of_all_jobs: list[Path] = []

    def progress(self, text: str) -> None:
        self._clock.say(text)

    def folder(self, for_all_jobs: bool = False) -> Path:
        folder = self._commands.new_folder()
        (self._of_all_jobs if for_all_jobs else self._of_job).append(folder)
        return folder

    def survey(self, steps: int, counts_skipped: bool = False) -> Rank:
        """The reference's run as it is written, which all candidates share."""
        key = steps, counts_skipped, self.compiles
        orders = {"steps": steps, "counts_skipped": counts_skipped, "sums": False}
        orders |= sparing.AFTER_THE_START
        if key not in self._surveys:
            try:
                purpose = f"for {count(steps, 'step')}" if self._surveys else ""
                self._surveys[key] = self.allotment.settle(
                    lambda: self._reference(purpose, orders, for_all_jobs=True), self.progress
                )
            except Unfinished as error:
                self._surveys[key] = self._explained(error, orders)
        if isinstance(found := self._surveys[key], Unfinished):
            raise found
        return self._joined.first_look(found)

    def beside(self, survey: Rank, candidate: Sequence[Rank]) -> tuple[Rank, list[str]]:
        """The survey to judge this candidate by, and notes. It comes before any `reference`."""
        return self._joined.beside(survey, candidate, self._script.layout)

    def reference(self, purpose: str, **orders: Any) -> Rank:
        """One whole recording, however many ranks it has."""
        ranks = self._reference(purpose, self._joined.orders_for_ranks(orders), for_all_jobs=False)
        return self._joined.joined(ranks, orders)

    def ranks_of(self, reference: Rank) -> list[Rank]:
        """What each process of one of the reference's runs has recorded."""
        return self._joined.ranks_of(reference)

    def candidate(self, text: str, purpose: str = "", **orders: Any) -> list[Rank]:
        ranks = self._run("The candidate", text, purpose, orders)
        self._count("candidate", len(ranks))
        return ranks

    def end_job(self) -> None:
        """Free what only this job needed."""
        for key, side in list(self._sides.items()):
            if side.first[0].path.parent in self._of_job:
                del self._sides[key]
        remove_trees(self._of_job)
        self._keeper.sweep()
        self._of_job, self._joined = [], Reference(self.folder)
        self._clock, self.sums = Clock(self._tell), False
        self.spares = self.may_sum = True

    def start_over(self, lack: NotKept) -> None:
        """The job that is under way, and this time with what it lacked."""
        if not self.spares:
            raise lack
        spares = self.sums and isinstance(lack, OnlySummed)
        self.end_job()
        self.spares, self.may_sum = spares, False
        self.progress("Starting over, since more has to be kept on disk")

    def forget(self, which: Which, *runs: Rank) -> None:
        """Those tensors of these runs, or else of all that this job has made so far."""
        if self.spares:
            self._keeper.forget(which, [each.path.parent for each in runs] or self._of_job)

    def close(self) -> None:
        remove_trees([*self._of_job, *self._of_all_jobs])
        self._keeper.sweep()

    def _reference(self, purpose: str, orders: dict[str, Any], for_all_jobs: bool) -> list[Rank]:
        text, orders = self._script.reference, orders | {"reference": True}
        ranks = self._run("The reference", text, purpose, orders, for_all_jobs)
        self._count("reference", len(ranks))
        return ranks

    def _count(self, side: str, ranks: int) -> None:
        self._sizes[side] = ranks
        if side == "candidate":
            derived.check_world_size(self._script, ranks)
        if self._script.is_derived and len(self._sizes) == 2:
            derived.check_sharded(self._script, **self._sizes)

    def _explained(self, error: Unfinished, orders: dict[str, Any]) -> Unfinished:
        """One rank is to blame for a derived reference's end only if the candidate does run."""
        if not self._script.is_derived or error.taken or "reference" in self._sizes:
            return error
        try:
            purpose = "to see if it needs its ranks"
            ranks = self.candidate(str(self._script.candidate), purpose, **orders)
        except Unfinished as its_own:
            return its_own
        derived.check_sharded(self._script, 1, len(ranks))
        return derived.refuses_one_rank(self._script, error, len(ranks))

    def _run(
        self, name: str, text: str, purpose: str, given: dict[str, Any], for_all_jobs: bool = False
    ) -> list[Rank]:
        """A run that the prepared files have misled is made again with fewer of them."""
        fields: dict[str, Any] = {"seed": self._script.seed, "supervisor": os.getpid()}
        fields |= {"sums": self.sums} | given
        if not (self.spares or for_all_jobs):
            fields["left_out"] = ()
        fields |= self.allotment.orders_for(text, bool(given.get("reference")))
        fields["jax_devices"] = self._script.jax_devices(bool(given.get("reference")))
        key, said = (name, text, fields["seed"]), f"Running {name.lower()}"
        self.progress(f"{said}, {purpose}" if purpose else said)
        fields["eager"] = not self.compiles
        if side := self._sides.get(key):
            fields |= loops.orders_from(side.first)
            if fields.get("float64"):
                fields["threads"] = _threads_for(side.first)
        # With other draws nothing could show whether the prepared files mislead it.
        if side is None or given.get("redrawn"):
            prepared = Prepared(self.folder(for_all_jobs))
            orders = Orders(str(self.folder(for_all_jobs)), **fields)
            ranks = self._run_once(name, text, orders, prepared, is_first=True)
            self._sides.setdefault(key, _Side(ranks, prepared))
            return ranks
        while True:
            on_trial = bool(side.prepared) and not side.is_proven
            orders = Orders(str(self.folder(for_all_jobs)), **fields)
            orders = replace(orders, keeps_own_start=on_trial or not self.spares)
            try:
                ranks = self._run_once(name, text, orders, side.prepared, is_first=False)
                if not on_trial or begin_alike(side.first, ranks, orders.float64):
                    side.is_proven = True
                    return ranks
            except Unfinished:
                if not on_trial:
                    raise
            side.prepared.give_up_some()
            self.progress(f"{said} again, without some files that its first run made")

    def _run_once(
        self, name: str, text: str, orders: Orders, prepared: Prepared, is_first: bool
    ) -> list[Rank]:
        command, timeout = self._commands.get(text, orders), self._script.timeout
        folder = Path(orders.folder)

        def tick() -> None:
            self.room.stop_if_full()
            self._clock.tick(folder, orders.steps)

        with command.new_files() as view:
            prepared.lend(view)
            ending = command.run(orders, timeout, tick)
            self._clock.has_run(name, ending.seconds)
            self.room.stop_if_full()
            if not is_first:
                prepared.take_back(view)
            elif (training := folder / "training.mark").exists():
                prepared.collect(view, until=training.stat().st_ctime_ns)
        if (folder / "not-kept.mark").exists():
            raise NotKept("the reference is to be given it")
        return recorded(name, folder, ending, orders.steps, timeout, view)


def _threads_for(ranks: Sequence[Rank]) -> int:
    """In float64 the order of a sum does not matter, so a large model may take all the cores."""
    if "OMP_NUM_THREADS" in os.environ or not sparing.is_large(ranks[0], "gradient"):
        return 0
    return cpu_limit() // len(ranks)
