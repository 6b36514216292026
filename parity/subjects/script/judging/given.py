"""What the reference is given of the candidate's, so that each part of a step is judged by itself.

Once `start` has passed, it begins each step from the candidate's weights, and its optimizer
gets the candidate's gradients once its own have been recorded. Adam then has no rounding to
magnify.
"""

from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from parity.core.arrays import eps_of, identical, is_float
from parity.core.pieces import Joined
from parity.judge.floors import distance
from parity.subjects.script.judging.deferred import gradient_of
from parity.subjects.script.lines import Kind, Tensor
from parity.subjects.script.matching.placement import Placement
from parity.subjects.script.matching.same_bits import as_one_line
from parity.subjects.script.matching.wholes import Whole
from parity.subjects.script.recording import Writer


def write_given(
    folder: Path,
    placement: Placement,
    steps: int,
    drawn: Collection[str],
    outputs: Iterable[tuple[Tensor, np.ndarray]] = (),
) -> None:
    writer = Writer(folder, 0, 1, "given")

    def give(whole: Whole, kind: Kind, step: int, array: np.ndarray | None) -> None:
        if array is not None and (not is_float(array) or np.isfinite(array).all()):
            for variable in whole.variables:
                writer.add_array(Tensor(kind=kind, step=step, of=variable), array)

    def give_by_name(whole: Whole, kind: Kind, line: Tensor) -> None:
        for variable in whole.variables:
            writer.add(replace(line, kind=kind, of=variable))

    for step in range(1, steps + 1):
        for owner, whole in placement.with_followers():
            is_given = whole.role != "buffer" or whole.name in drawn
            if is_given and (named := as_one_line(owner, whole, "value", step)):
                give_by_name(whole, "start", named)
            else:
                value = owner.joined(whole, "value", step).first
                if is_given or _has_moved(owner, whole, value):
                    give(whole, "start", step, value)
            if whole.trained and (named := as_one_line(owner, whole, "gradient", step)):
                give_by_name(whole, "gradient", named)
            elif whole.trained:
                found = gradient_of(placement, whole, step)
                give(whole, "gradient", step, found.first if _agree(found) else None)
    for line, array in outputs:
        writer.add_array(line, array)
    writer.close()


def _agree(found: Joined) -> bool:
    """Replicas that have each computed the same gradient may differ in its last bits."""
    if (first := found.first) is None:
        return False
    limit = eps_of(first.dtype) ** 0.5 * distance(first).two
    return all(distance(each, first).two <= limit for each in found.copies[1:])


def _has_moved(placement: Placement, whole: Whole, value: np.ndarray | None) -> bool:
    first = placement.joined(whole, "value", 1).first
    return value is not None and first is not None and not identical(first, value)
