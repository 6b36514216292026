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
from parity.subjects.script.files.view import View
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

_RESUMED, _RESUMES = "The resumed run", {"resumes": True, "undone": 0}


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
        candidates += [script.then] if script.then else []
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
        self.metrics, self.goes_on = script.metrics, bool(script.metrics)
        """Whether further runs go on after their last step, until the next begins."""
        self._sides: dict[tuple[str, str, int, str], _Side] = {}
        self._surveys: dict[tuple[int, bool, bool, str], list[Rank] | Unfinished] = {}
        self._infers = False
        self._lead_in: dict[str, Any] = {}
        """The reference's orders, once the candidate is the run that resumes."""
        self._saved: tuple[View, Path] | None = None
        """The view of the run that has saved, and a copy of its files."""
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
        key = 1 if self._infers else steps, counts_skipped, self.compiles, self._border
        orders = {"steps": steps, "counts_skipped": counts_skipped, "sums": False}
        orders |= sparing.AFTER_THE_START
        if key not in self._surveys:
            try:
                purpose = f"for {count(steps, 'step')}" if self._surveys else ""
                self._surveys[key] = self.allotment.settle(
                    lambda: self._reference(purpose, orders, for_all_jobs=True), self.progress
                )
            except Unfinished as error:
                if error.only_infers and not self._infers:
                    self._infers = True
                    self.progress("The reference has no optimizer, so its model's calls are judged")
                    return self.survey(steps, counts_skipped)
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
        if self._lead_in:
            return self._run(_RESUMED, text, purpose, orders | _RESUMES)
        ranks = self._run("The candidate", text, purpose, orders)
        self._count("candidate", len(ranks))
        return ranks

    def to_its_end(self, text: str, moment: str = "") -> list[Rank]:
        """The candidate, whose files are then those of the run that resumes it."""
        purpose = "to its end" + ", and recorded where it saves" * bool(moment)
        self.progress(f"Running the candidate {purpose}")
        fields = self._common_orders(text, is_reference=False)
        orders = Orders(str(self.folder()), 1, saves=True, moment=moment, **fields)
        return self._run_once("The candidate", text, orders, Prepared(self.folder()), False)

    def resumed(self, text: str) -> list[Rank]:
        """Only to see where it takes up."""
        self.progress("Running the resumed run, to see where it takes up")
        fields = self._common_orders(text, is_reference=False)
        fields |= _RESUMES | sparing.AFTER_THE_START | {"goes_on": False}
        orders = Orders(str(self.folder()), 1, counts_skipped=True, **fields)
        return self._run_once(_RESUMED, text, orders, Prepared(self.folder()), False)

    def resume(self, after: int, border: Path) -> None:
        """From now on the reference goes on from `border`, and the candidate is the resumed run."""
        cut = self._joined.orders_for_ranks({"given": str(border), "steps": 1})["given"]
        if self.spares:
            earlier = [each for each in self._of_job if each not in (border, Path(cut))]
            self._keeper.forget(lambda line: line.kind != "input", earlier)
        self._lead_in = {"after": after, "border": cut, "undone": 0}
        self._joined, self.sums, self.goes_on = Reference(self.folder), False, bool(self.metrics)

    @property
    def _border(self) -> str:
        return str(self._lead_in.get("border", ""))

    def end_job(self) -> None:
        """Free what only this job needed."""
        for key, side in list(self._sides.items()):
            if side.first[0].path.parent in self._of_job:
                del self._sides[key]
        remove_trees(self._of_job)
        self._keeper.sweep()
        self._of_job, self._joined = [], Reference(self.folder)
        self._lead_in, self._saved, self.goes_on = {}, None, bool(self.metrics)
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
        text, orders = self._script.reference, orders | {"reference": True} | self._lead_in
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
        fields = self._common_orders(text, bool(given.get("reference")))
        fields |= {"sums": self.sums} | given | ({"steps": 1} if self._infers else {})
        if not (self.spares or for_all_jobs):
            fields["left_out"] = ()
        key, said = (name, text, fields["seed"], self._border), f"Running {name.lower()}"
        self.progress(f"{said}, {purpose}" if purpose else said)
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

    def _common_orders(self, text: str, is_reference: bool) -> dict[str, Any]:
        script = self._script
        return self.allotment.orders_for(text, is_reference) | {
            "seed": script.seed,
            "supervisor": os.getpid(),
            "jax_devices": script.jax_devices(is_reference),
            "eager": not self.compiles,
            "infers": self._infers,
            "goes_on": self.goes_on,
        }

    def _run_once(
        self, name: str, text: str, orders: Orders, prepared: Prepared, is_first: bool
    ) -> list[Rank]:
        shared, inherited = self._saved if orders.resumes and self._saved else (None, None)
        command, timeout = self._commands.get(text, orders, shared), self._script.timeout
        folder = Path(orders.folder)

        def tick() -> None:
            self.room.stop_if_full()
            self._clock.tick(folder, orders.steps)

        with command.new_files(inherited) as view:
            prepared.lend(view)
            ending = command.run(orders, timeout, tick)
            self._clock.has_run(name, ending.seconds)
            self.room.stop_if_full()
            if orders.saves:
                remove_trees([self._saved[1]] if self._saved else [])
                self._saved = view, self.folder() / "files"
                view.copy_to(self._saved[1])
            if not is_first:
                prepared.take_back(view)
            elif (training := folder / "training.mark").exists():
                prepared.collect(view, until=training.stat().st_ctime_ns)
        if (folder / "not-kept.mark").exists():
            raise NotKept("the reference is to be given it")
        return recorded(name, orders, ending, timeout, view)


def _threads_for(ranks: Sequence[Rank]) -> int:
    """In float64 the order of a sum does not matter, so a large model may take all the cores."""
    if "OMP_NUM_THREADS" in os.environ or not sparing.is_large(ranks[0], "gradient"):
        return 0
    return cpu_limit() // len(ranks)
