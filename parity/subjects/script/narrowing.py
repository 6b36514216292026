"""The next command to try after a script has failed."""

from collections.abc import Sequence
from dataclasses import replace

from parity.core.records import TensorResult, WeightPlacement
from parity.core.wording import to_narrow_down
from parity.subjects.script.launchers.commands import has_launcher, on_ranks
from parity.subjects.script.request import Script


def next_command(
    script: Script, first: TensorResult, ranks: int, plan: Sequence[WeightPlacement]
) -> list[str]:
    """The candidate on fewer ranks, where that is another test than the reference against itself.

    A script that splits its weights may have their number in its own arguments, so it is left out.
    """
    command = script.candidate
    if not isinstance(command, str) or not has_launcher(command) or ranks < 2:
        return []
    if first.check in ("data", "placement", "replicas") or script.mesh or script.layout:
        return []
    if any(each.state == "split" or len(each.local_shapes) < ranks for each in plan):
        return []
    alone, as_typed = on_ranks(command, 1), replace(script, typed=())
    if alone.split() != script.reference.split():
        simpler = replace(as_typed, candidate=alone, is_derived=False)
        return [to_narrow_down("several ranks", simpler.command())]
    if ranks > 2:
        simpler = replace(as_typed, candidate=on_ranks(command, 2), is_derived=False)
        return [to_narrow_down("more than 2 ranks", simpler.command())]
    return []
