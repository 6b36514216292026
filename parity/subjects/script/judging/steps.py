"""The verdict on all steps, from recordings that are already there."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from parity.core.errors import CaseError
from parity.core.keys import Key
from parity.core.records import CHECKS, TensorResult
from parity.core.wording import listed
from parity.judge import waivers
from parity.judge.verdict import Verdict
from parity.subjects.script.judging.causes import causes, setting_of
from parity.subjects.script.judging.dropout import judge_dropout
from parity.subjects.script.judging.evaluation import judge_evaluation
from parity.subjects.script.judging.expected import References, ReferenceStep
from parity.subjects.script.judging.idle import Training
from parity.subjects.script.judging.inference import InferenceJudge
from parity.subjects.script.judging.metrics import judge_metrics
from parity.subjects.script.judging.passes import PassJudge
from parity.subjects.script.judging.rollouts import judge_rollouts
from parity.subjects.script.judging.updates import UpdateJudge, compare_skips
from parity.subjects.script.lines import Tensor
from parity.subjects.script.matching.outputs import Layers
from parity.subjects.script.matching.placement import Placement
from parity.subjects.script.recording import Rank


@dataclass
class Judged:
    verdict: Verdict
    outputs: list[tuple[Tensor, np.ndarray]] = field(default_factory=list)
    """The candidate's layer outputs at the last step that was judged."""
    clipping_hides: bool = False
    """A factor that is common to all gradients may not have shown at some step."""
    unexercised: list[str] = field(default_factory=list)


def judge_steps(
    verdict: Verdict,
    placement: Placement,
    ranks: Sequence[Rank],
    runs: References,
    maths: Verdict | None = None,
    metrics: Mapping[str, str] | None = None,
) -> Judged:
    """`verdict` has what came before the first step, and `maths` is the one in float64.

    Until there is one, the precision of every output is judged.
    """
    judged, base, wholes = Judged(verdict), runs.base, placement.wholes
    layers, plan = [Layers(each, placement) for each in ranks], placement.plan()
    steps, splits_batch, of_precision = sorted(base.steps), False, runs.question == "precision"
    is_split = any(each.state == "split" for each in plan)
    infers, unjudged = base.steps[1].infers, list[str]()
    for step in steps:
        if verdict.failed() or not compare_skips(verdict, base, ranks, step):
            break
        expectation = ReferenceStep(wholes, runs, step, verdict.tolerance.eps)
        vectors = (each for each in expectation.weights if len(each.shape) == 1)
        starts = ((each.name, each.start(base, step)) for each in vectors)
        verdict.biases = {name: each for name, each in starts if each is not None}
        verdict.micro_batches = max(len(each.steps[step].batches) or 1 for each in ranks)
        verdict.setting = setting_of(base, ranks, step)
        first = len(verdict.rows)
        passes = (InferenceJudge if infers else PassJudge)(
            verdict, placement, layers, base, expectation, step
        )
        same = (
            {c.key for c in maths.compared if c.row.step == step} if maths else expectation.outputs
        )
        passes.judge(same if of_precision else None)
        if not expectation.outputs:
            key, reason = Key.of_output(), "no module is called where it can be seen"
            verdict.waive(waivers.UNSEEN_OUTPUT, step, key, reason)
        for name in filter(None, map(wholes.names.layers.get, base.steps[step].unjoined)):
            reason = "the reference's ranks hold it in an unknown layout"
            verdict.waive(waivers.UNSEEN_OUTPUT, step, Key.of_layer(name, 1, ""), reason)
        if not of_precision:
            judge_dropout(verdict, wholes.names.layers, base, layers, step, is_split)
        judged.outputs, splits_batch = passes.outputs, splits_batch or passes.splits_batch
        judged.clipping_hides |= passes.clipping_hides
        verdict.setting.splits_batch = passes.splits_batch and len(ranks) > 1
        if infers:
            break
        if not of_precision:
            judge_rollouts(verdict, ranks, step, runs.question)
        compared = {row.check for row in verdict.rows[first:]}
        if not (base.steps[step].skipped or "gradient" in compared or verdict.failed()):
            raise CaseError(f"no weight has a gradient at step {step}, so nothing was compared")
        UpdateJudge(verdict, placement, base, step).judge(expectation, step == steps[-1])
        if any(each.steps[step].added_up for each in (base, *ranks)):
            _refuse_if_only_our_sum_differs(verdict.rows[first:])
        # The last step ends with the optimizer, before the script has updated those.
        if (followers := placement.followers) and step != steps[-1]:
            theirs = ReferenceStep(followers.wholes, runs, step, verdict.tolerance.eps)
            UpdateJudge(verdict, followers, base, step).judge(theirs, is_last=False)
        if not (verdict.failed() or of_precision):
            unjudged += judge_evaluation(verdict, placement, layers, runs, step)
    if metrics and not (verdict.failed() or of_precision):
        judge_metrics(verdict, metrics, base, ranks, runs.question)
    verdict.rows.sort(key=lambda row: (row.step, CHECKS.index(row.check)))
    verdict.diagnosis += causes(verdict.rows, base, layers, wholes.names.layers)
    if not (verdict.failed() or of_precision or infers):
        judged.unexercised = [
            *Training(wholes, base).judge(verdict),
            *_unexercised(placement, base),
            *dict.fromkeys(unjudged),
        ]
        whole = not is_split and all(len(each.local_shapes) == len(ranks) for each in plan)
        splits_batch |= ranks[0].steps[1].splits_batch
        if whole and len(ranks) > 1 and not splits_batch and not base.steps[1].uncompiled:
            judged.unexercised.append("No weight is split, and every rank gets the whole batch.")
    return judged


def _refuse_if_only_our_sum_differs(rows: Sequence[TensorResult]) -> None:
    failed = {row.check for row in rows if row.status == "fail"}
    if "gradient" in failed and failed <= {"loss", "gradient", "replicas"}:
        raise CaseError(
            "The updates agree, and the sums of the passes' gradients don't. A side adds those up "
            "in tensors of its own, where any factor that it applies is not seen. Scale each loss "
            "instead, or let the gradients accumulate in .grad."
        )


def _unexercised(placement: Placement, reference: Rank) -> Iterator[str]:
    wholes = placement.wholes
    stepped = {each for step in reference.steps.values() for each in step.optimizers}
    weights = [each for each in wholes.values() if each.role == "weight"]
    if idle := [w.name for w in weights if not (w.trained and w.variables[0] in stepped)]:
        yield f"No gradient reached an optimizer for {listed(idle)} in these steps."
    if placement.followers and (lost := placement.followers.left_out):
        yield f"The reference also updates {listed(lost)}, and no rank has that in a module."
    if names := _idle_copies(placement):
        yield (
            f"Some ranks have a copy of {listed(names)} that never gets a gradient, as in another "
            "stage of a pipeline. Those copies were not compared."
        )
    if any(each.uncompiled for each in reference.steps.values()):
        yield "Both sides ran eagerly, one batch at a time, so no compiled code was judged."
    clips = any(reference.tensors("unclipped", step) for step in reference.steps)
    if clips and not any(each.shrunk for each in reference.steps.values()):
        yield "Clipping never clipped: lower its limit, or make the gradients larger."


def _idle_copies(placement: Placement) -> Sequence[str]:
    return [
        name
        for name, copies in placement.copies.items()
        if any(s.variable.id in s.run.steps[1].optimizers and not s.reached for s, _ in copies)
    ]
