"""The likely cause of a failure, from which checks passed and how the others fail.

A rule reads only what the judge has measured. It says what it saw, and then where to look.
"""

from collections.abc import Callable, Sequence

from parity.core.records import Check
from parity.judge.causes import backward, forward, kept, optimizer
from parity.judge.causes.evidence import Evidence
from parity.judge.diagnosis import Cause

_RULES: dict[Check, Callable[[Evidence], str]] = {
    "forward": forward.of_output,
    "loss": forward.of_loss,
    "gradient": backward.of_gradient,
    "update": optimizer.of_update,
    "state": kept.of_state,
    "replicas": kept.of_replicas,
    "checkpoint": kept.of_checkpoint,
}


def with_a_cause(evidence: Evidence | None, forms: Sequence[str], rest: Sequence[str]) -> list[str]:
    """The diagnosis: the forms of the gap, a cause if no other sentence has one, and the rest."""
    if evidence and (cause := backward.reduced_too_late(evidence)):
        forms = [Cause(cause)]  # in place of a missing reduction, which the form alone suggests
    said = [*forms, *rest]
    if evidence and not any(isinstance(each, Cause) for each in said):
        rule = _RULES.get(evidence.first.check)
        said.insert(len(forms), rule(evidence) if rule else "")
    return [str(each) for each in said if each]
