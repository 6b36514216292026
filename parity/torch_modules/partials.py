"""Tells a partial sum that is completed later from one that never is. Needs no framework."""

from collections.abc import Callable

from parity.trace import Key, Trace

_REASON = "the ranks hold different values, such as partial sums, and combine them afterwards"


def partial_sums(
    reference: Trace, candidate: Trace, passes: Callable[[Key], bool]
) -> dict[str, str]:
    """The layer outputs to leave out, with the reason. `passes` judges one forward tensor.

    Inside a correct row-parallel layer each rank has a tensor of the reference's shape that is
    only its share of the sum. Such a tensor is to blame only if the next one that can be judged is
    wrong too, and is not the output of an enclosing module that has brought the ranks to agree.
    """
    left_out = {}
    waiting: list[Key] = []
    for key in reference:
        if key.check != "forward" or key not in candidate:
            continue
        ranks_differ = isinstance(candidate[key], list)
        of_model = key.layer == "output"
        if ranks_differ and not of_model:
            if not passes(key):
                waiting.append(key)
        elif waiting:
            right = passes(key)
            for each in waiting:
                inside = of_model or each.layer.startswith(f"{key.layer}.")
                if right or (inside and not ranks_differ):
                    left_out[each.name] = _REASON
            waiting = []
    return left_out | {each.name: _REASON for each in waiting}
