"""Writes one recording for all the reference's ranks, and cuts what it is given into theirs."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from parity.core.arrays import identical
from parity.core.errors import CaseError
from parity.core.pieces import selection
from parity.subjects.script.joining import variables
from parity.subjects.script.joining.layout import Layout, Spread
from parity.subjects.script.joining.passes import Origin, Passes
from parity.subjects.script.joining.steps import joined_step
from parity.subjects.script.lines import Kind, Model, Place, Tensor
from parity.subjects.script.recording import Rank, Writer, index_path

Arrays = Iterator[tuple[Tensor, np.ndarray]]
_OF_VARIABLES: tuple[Kind, ...] = ("value", "start", "unclipped", "gradient", "slot")


class Joiner:
    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self._origins: dict[tuple[int, Place], list[Origin]] = {}
        """Of the outputs of the latest runs, by step."""

    def fits(self, ranks: Sequence[Rank]) -> bool:
        """A run that ends early has yet to meet some variables."""
        return len(ranks) == len(self.layout.ranks) and all(
            ours.layers == theirs.layers
            and all(theirs.variables.get(key, each) == each for key, each in ours.variables.items())
            for ours, theirs in zip(ranks, self.layout.ranks, strict=True)
        )

    def join(self, ranks: Sequence[Rank], folder: Path, is_strict: bool) -> Rank:
        """Its header has the number of ranks. Replicas have to agree only if `is_strict`."""
        layout, writer = self.layout, Writer(folder, 0, len(ranks), ranks[0].header.backend)
        with contextlib.closing(writer):
            labels = {key: label for run in ranks[::-1] for key, label in run.models.items()}
            for key, label in sorted(labels.items()):
                writer.add(Model(id=key, label=label))
            for layer in layout.layer_lines:
                writer.add(layer)
            for spread in layout.spreads:
                writer.add(spread.variable)
            steps = min(len(each.steps) for each in ranks)
            for line, array in self._caches(ranks):
                writer.add_array(line, array)
            for step in range(1, steps + 2):
                for line, array in self._variables(ranks, step, is_strict):
                    writer.add_array(line, array)
                if step <= steps:
                    self._write_step(writer, ranks, step, is_strict)
        return Rank(index_path(folder, 0))

    def cut(self, given: Rank, steps: int, folder: Path) -> None:
        with contextlib.ExitStack() as stack:
            ranks = self.layout.ranks
            writers = [
                stack.enter_context(contextlib.closing(Writer(folder, r.rank, len(ranks), "given")))
                for r in ranks
            ]
            for step in range(1, steps + 1):
                kinds: tuple[Kind, ...] = "start", "gradient", "slot"
                for line in (each for kind in kinds for each in given.tensors(kind, step)):
                    spread, whole = self.layout.spreads[line.of], given.read(line)
                    for holder, array in variables.shards_of(spread, ranks, line.kind, whole):
                        own = replace(line, of=holder.variable.id)
                        writers[holder.run.rank].add_array(own, array)
                for line in given.tensors("output", step):
                    whole = given.read(line)
                    for rank, own, index in self._origins.get((step, line.place), ()):
                        writers[rank].add_array(own, whole[selection(index)])

    def _write_step(self, writer: Writer, ranks: Sequence[Rank], step: int, strict: bool) -> None:
        passes = Passes(self.layout, ranks, step)
        for line, array in passes.inputs():
            writer.add_array(line, array)
        for line, array, origins in passes.outputs(strict):
            self._origins[step, line.place] = origins
            writer.add_array(line, array)
        # The mean over the ranks that have any is right for copies too.
        losses = [(run, line) for run in ranks for line in run.tensors("loss", step)]
        share = 1 / (len({run for run, _ in losses}) or 1)
        for number, (run, line) in enumerate(losses):
            writer.add_array(replace(line, of=number, factor=line.factor * share), run.read(line))
        joined = joined_step(self.layout, passes, ranks, step)
        writer.add(replace(joined, unjoined=sorted(passes.unjoined)))

    def _caches(self, ranks: Sequence[Rank]) -> Arrays:
        """Those that all their holders have alike."""
        found: dict[tuple[int, str], list[tuple[Rank, Tensor]]] = {}
        for run in ranks:
            for line in run.tensors("cache", 1):
                layer = self.layout.layers[run.rank, line.of]
                found.setdefault((layer, line.part), []).append((run, line))
        for (layer, _), ((run, line), *others) in found.items():
            first = run.read(line)
            if all(identical(first, other.read(its)) for other, its in others):
                yield replace(line, of=layer), first

    def _variables(self, ranks: Sequence[Rank], step: int, is_strict: bool) -> Arrays:
        skipped = any(step in each.steps and each.steps[step].skipped for each in ranks)
        for kind in _OF_VARIABLES:
            parts = {
                (self.layout.variables.get((run.rank, line.of)), line.part): None
                for run in ranks
                for line in run.tensors(kind, step)
            }
            for key, part in sorted((key, part) for key, part in parts if key is not None):
                spread, line = (
                    self.layout.spreads[key],
                    Tensor(kind=kind, step=step, of=key, part=part),
                )
                strict = is_strict and spread.held.is_trained and (kind == "value" or not skipped)
                try:
                    if (whole := variables.whole_of(spread, ranks, line, strict)) is not None:
                        yield line, whole
                except variables.Apart as apart:
                    if kind not in ("slot", "unclipped"):  # the judge can do without those
                        raise _disagreement(spread, line, *apart.args) from None


def _disagreement(spread: Spread, line: Tensor, first: int, second: int) -> CaseError:
    what = "gradients for" if line.kind == "gradient" else "values of"
    when = f"at step {line.step}" if line.kind == "gradient" else f"before step {line.step}"
    text = (
        f"The reference can't be trusted: its ranks {first} and {second} hold replicas, and have "
        f"different {what} {spread.held.name[1]} {when}. Judge it against one rank."
    )
    if line.kind == "gradient":
        text += " A reference must have reduced its gradients before it calls its optimizer."
    if spread.held.is_constant:
        text += " If the script has cut that weight, name the axis with --layout."
    return CaseError(text)
