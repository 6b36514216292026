"""Tells a partial sum that is completed later from one that never is."""

from collections.abc import Callable, Iterable, Mapping

from parity.core.keys import Key
from parity.core.pieces import Joined

_REASON = "the ranks hold different values, such as partial sums, and combine them afterwards"


def partial_sums(
    order: Iterable[Key], found: Mapping[Key, Joined], passes: Callable[[Key], bool]
) -> dict[Key, str]:
    """The layer outputs to leave out, with the reason. `passes` judges one forward tensor.

    Inside a correct row-parallel layer each rank has a tensor of the reference's shape that is
    only its share of the sum. Such a tensor is to blame only if the next one that can be judged is
    wrong too, and is not the output of an enclosing module that has brought the ranks to agree.
    """
    left_out: list[Key] = []
    waiting: list[Key] = []
    for key in order:
        if key not in found or not (key.role == "layer" or key.is_models_output):
            continue
        ranks_differ = len(found[key].copies) > 1
        if ranks_differ and key.role == "layer":
            if not passes(key):
                waiting.append(key)
        elif waiting:
            right = passes(key)
            for each in waiting:
                inside = key.is_models_output or each.layer.startswith(f"{key.layer}.")
                if right or (inside and not ranks_differ):
                    left_out.append(each)
            waiting = []
    return dict.fromkeys([*left_out, *waiting], _REASON)
