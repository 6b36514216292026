"""Compares a run with itself: the tokens that it decodes, and its training pass over them.

Both sides may share a fault there, so comparing them with each other would not show it.
"""

from collections.abc import Sequence
from dataclasses import replace

from parity.core.arrays import is_float
from parity.core.keys import Key
from parity.judge.diagnosis import Cause
from parity.judge.step import Expected, Step, judge_step
from parity.judge.verdict import Verdict
from parity.subjects.script.judging.expected import Question, floors_without_draws
from parity.subjects.script.matching.documents import Document, Text, documents_of
from parity.subjects.script.matching.rows import texts_in
from parity.subjects.script.matching.tokens import lined_up
from parity.subjects.script.recording import Rank

_KEY = Key("forward", "output (the rollout against the training pass)", "output", "output")
_NOT_ITS_POLICY = (
    "The candidate scores the same tokens twice with the same weights, and gets other outputs. So "
    "its gradients are not those of the policy that it sampled."
)


def judge_rollouts(verdict: Verdict, ranks: Sequence[Rank], step: int, question: Question) -> None:
    """Of the rollouts between the update before this step and its passes."""
    for run in (each.evaluating() for each in ranks):
        if (facts := run.steps.get(1 - step)) and facts.has_next_weights and not verdict.failed():
            _judge(verdict, run, step, question)


def _judge(verdict: Verdict, run: Rank, step: int, question: Question) -> None:
    trained, decoded = texts_in(run, step), texts_in(run, 1 - step)
    # A plain pass without gradients may be meant to differ, as one with its adapters off is.
    pad = _masked_token([*decoded.values(), *trained.values()])
    for text in (t for t in trained.values() if t.mask is not None and t.mask.all()):
        text.mask = None  # the fault may be that padding is not masked
    rollouts = [d for d in documents_of(decoded, pad, False, True) if d.given < len(d.tokens)]
    documents = documents_of(trained, pad, True, False) if rollouts else []
    rollouts = [each for each in rollouts if any(_is_trained_as(each, own) for own in documents)]
    if not (passes := {batch for each in rollouts for batch, _, _ in each.spots}):
        return
    tokens = lined_up(trained, documents, {run.rank: decoded}, {run.rank: rollouts})
    eps = verdict.tolerance.eps
    for line in run.tensors("output", step):
        if line.of not in run.steps[step].roots or line.batch not in trained:
            continue
        theirs = [
            (run, each)
            for each in run.tensors("output", 1 - step)
            if (each.of, each.summed) == (line.of, line.summed) and each.batch in passes
            if each.part == line.part or {each.part, line.part} == {"", ":0"}
        ]
        if not (theirs and is_float(expected := run.read(line))):
            continue
        if found := tokens.joined(line, expected, theirs):
            key = replace(_KEY, name=_KEY.name.replace(" ", f"{line.part} ", 1), part=line.part)
            floors = floors_without_draws({key: expected}, question, eps, run.steps[1 - step])
            judge_step(verdict, step, Expected({key: expected}, floors), Step({key: found}))
            if verdict.failed():
                verdict.diagnosis += [
                    Cause(_NOT_ITS_POLICY),
                    *tokens.first_apart(line, expected, found, ("training", "the rollout")),
                ]
                return


def _masked_token(texts: Sequence[Text]) -> int | None:
    masked = (t.ids[~t.mask[:, -t.ids.shape[1] :]] for t in texts if t.mask is not None)
    return next((int(each[0]) for each in masked if each.size), None)


def _is_trained_as(rollout: Document, document: Document) -> bool:
    """One may have a last token, or padding after its end, that the other lacks."""
    length = min(len(rollout.tokens), len(document.tokens))
    return length > rollout.given and rollout.tokens[:length] == document.tokens[:length]
