"""The verdict on all steps, from recordings that are already there."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from parity.core.errors import CaseError
from parity.core.keys import Key
from parity.core.mesh import Mesh
from parity.core.records import CHECKS
from parity.core.wording import listed
from parity.judge.ranks import in_words
from parity.judge.tensors import Tolerance
from parity.judge.verdict import Verdict
from parity.subjects.script.judging.expected import Expectation, References
from parity.subjects.script.judging.passes import PassJudge
from parity.subjects.script.judging.updates import UpdateJudge, compare_first_copies, compare_skips
from parity.subjects.script.lines import Tensor
from parity.subjects.script.matching.outputs import Layers
from parity.subjects.script.matching.placement import Placement
from parity.subjects.script.recording import Rank


@dataclass
class Judged:
    verdict: Verdict
    agreeing: list[tuple[Tensor, np.ndarray]] = field(default_factory=list)
    """The candidate's layer outputs that passed, at the last step that was judged."""
    clipping_hides: int = 0
    """The first step at which a factor common to all gradients may not have shown."""
    unexercised: list[str] = field(default_factory=list)


def judge_placement(placement: Placement, mesh: Mesh, tolerance: Tolerance) -> Verdict:
    verdict = Verdict(tolerance, mesh)
    verdict.expect("data", "placement", "forward", "loss", "gradient", "update")
    for name, share in placement.lacking.items():
        holders = in_words((shard.run.rank for shard, _ in placement.parts[name]), mesh)
        problem = f"only {share:.0%} of it is held, by {holders}: look for parts that overlap"
        verdict.fact(placement.wholes[name].key.under("placement"), 0, problem)
    compare_first_copies(verdict, placement)
    if not verdict.failed(besides=["replicas"]):
        verdict.fact(Key("placement", "every weight", "", "named"), 0)
    if placement.left_out:
        verdict.note(
            f"Left out {listed(placement.left_out)}: untrained, and not found on the ranks."
        )
    return verdict


def judge_steps(
    placement: Placement, ranks: list[Rank], runs: References, mesh: Mesh, tolerance: Tolerance
) -> Judged:
    judged = Judged(verdict := judge_placement(placement, mesh, tolerance))
    layers, base = [Layers(each, placement) for each in ranks], runs.base
    steps, moved, splits_batch = sorted(base.steps), False, False
    for step in steps:
        if verdict.failed() or not compare_skips(verdict, base, ranks, step):
            break
        expectation = Expectation(placement.wholes, runs, step, tolerance.eps)
        vectors = (each for each in expectation.weights if len(each.shape) == 1)
        starts = ((each.name, each.start(base, step)) for each in vectors)
        verdict.biases = {name: each for name, each in starts if each is not None}
        first = len(verdict.rows)
        (passes := PassJudge(verdict, placement, layers, base, expectation, step)).judge()
        judged.agreeing, splits_batch = passes.agreeing, splits_batch or passes.splits_batch
        judged.clipping_hides = judged.clipping_hides or step * passes.clipping_hides
        compared = {row.check for row in verdict.rows[first:]}
        if not (base.steps[step].skipped or "gradient" in compared or verdict.failed()):
            raise CaseError(f"no weight has a gradient at step {step}, so nothing was compared")
        UpdateJudge(verdict, placement, base, step).judge(expectation, step == steps[-1])
        moved = moved or any(map(expectation.moved, expectation.weights))
    verdict.rows.sort(key=lambda row: (row.step, CHECKS.index(row.check)))
    if not verdict.failed():
        judged.unexercised = list(_unexercised(placement, base, moved))
        whole = all(
            len(each.local_shapes) == len(ranks) and each.state != "split"
            for each in placement.plan()
        )
        if whole and len(ranks) > 1 and not splits_batch and not base.steps[1].uncompiled:
            judged.unexercised.append("No weight is split, and every rank gets the whole batch.")
    return judged


def _unexercised(placement: Placement, reference: Rank, moved: bool) -> Iterator[str]:
    wholes = placement.wholes
    stepped = {each for step in reference.steps.values() for each in step.optimizers}
    weights = [each for each in wholes.values() if each.role == "weight"]
    if idle := [w.name for w in weights if not (w.trained and w.variables[0] in stepped)]:
        yield f"No gradient reached an optimizer for {listed(idle)} in these steps."
    if names := _idle_copies(placement):
        yield (
            f"Some ranks have a copy of {listed(names)} that never gets a gradient, as in another "
            "stage of a pipeline. Those copies were not compared."
        )
    if any(each.uncompiled for each in reference.steps.values()):
        yield "Both sides ran eagerly, one batch at a time, so no compiled code was judged."
    if not moved:
        yield "No weight moved: if the rate warms up from 0, raise --steps."
    clips = any(reference.tensors("unclipped", step) for step in reference.steps)
    if clips and not any(each.shrunk for each in reference.steps.values()):
        yield "Clipping never clipped: lower its limit, or make the gradients larger."


def _idle_copies(placement: Placement) -> Sequence[str]:
    return [
        name
        for name, copies in placement.copies.items()
        if any(s.variable.id in s.run.steps[1].optimizers and not s.reached for s, _ in copies)
    ]
