"""Works out from the reference how a split batch lies in the inputs and in each layer's output."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from parity.core.arrays import is_float
from parity.core.blocks import Fold, Layout, Split, splits_of
from parity.core.errors import CaseError
from parity.core.jobs import Job
from parity.core.keys import Key
from parity.core.sides import Batch
from parity.judge.floors import distance

NO_BATCH_DIMENSION = "it depends on the batch, and where each rank's block lies in it is unknown"


def splits_for(job: Job, shard_inputs: object, inputs: Batch, own_step: bool) -> list[Split]:
    """Dimension 0 is among them if there are micro-batches, as in an `own_step` there may be."""
    micro = 1 if own_step else job.accumulate
    has_samples = any(each.ndim and len(each) > 1 for each in inputs.values())
    if micro > 1 and not has_samples:
        raise CaseError(f"accumulate={micro} needs inputs with several samples along dimension 0")
    along_samples = has_samples and (own_step or micro > 1)
    found = splits_of(job, shard_inputs, inputs, along_samples=along_samples)
    splits = [each if each.dim else replace(each, micro=micro) for each in found]
    for split in splits:
        if split.length < (count := split.count(job.mesh)):
            raise CaseError(
                f"dimension {split.dim} of the inputs has length {split.length}, which is too few "
                f"for {count} blocks along {', '.join(split.axes)}"
            )
        if odd := [n for b in range(count) if (n := len(split.span(b, count))) % split.micro]:
            raise CaseError(f"a rank's {odd[0]} samples don't make {micro} equal micro-batches")
    return splits


def layout_of_given(array: np.ndarray, splits: Sequence[Split], flattened: bool = False) -> Layout:
    """An array of another length goes whole to every rank. A target may have been `flattened`."""

    def fold(split: Split) -> Fold | None:
        if array.shape[split.dim : split.dim + 1] == (split.length,):
            return Fold(split.dim)
        outer = split.before
        if flattened and array.ndim and array.size and not len(array) % (outer * split.length):
            return Fold(0, outer) if array.ndim <= split.dim or not split.dim else None
        return None

    return tuple(map(fold, splits))


def layouts_of_results(
    forward: Callable[[Batch], Mapping[Key, np.ndarray]],
    batch: Batch,
    given: Mapping[str, Layout],
    splits: Sequence[Split],
    job: Job,
    eps: float,
) -> dict[Key, Layout]:
    """Runs the reference on each block, and sees where the results lie in those of the whole batch.

    A tensor is absent if that can't be told.
    """
    whole = forward(batch)
    found: dict[Key, list[Fold | None]] = {key: [] for key in whole}
    for number, split in enumerate(splits):
        count = min(split.length, max(2, split.count(job.mesh)))
        spans = [split.span(block, count) for block in range(count)]
        folds = {name: layout[number] for name, layout in given.items()}
        try:
            runs = [
                forward({n: _take(a, folds.get(n), split, s) for n, a in batch.items()})
                for s in spans
            ]
        except Exception:  # it is written for one length, so only the shapes are left to go by
            runs = []
        for key in list(found):
            parts = [run[key] for run in runs if key in run]
            options = _options(key, whole[key], parts, spans, split, eps)
            if options:
                found[key].append(options[0])
            else:
                del found[key]
    return {key: tuple(folds) for key, folds in found.items()}


def _options(
    key: Key,
    whole: np.ndarray,
    parts: Sequence[np.ndarray],
    spans: Sequence[range],
    split: Split,
    eps: float,
) -> list[Fold | None]:
    def close(a: np.ndarray, b: np.ndarray) -> bool:
        limit = eps**0.5 * distance(b).two if is_float(b) else 0.0
        return a.shape == b.shape and distance(a, b).two <= limit

    if len(parts) != len(spans):
        return [fold for fold in layout_of_given(whole, [split]) if fold]
    if all(each.shape == whole.shape for each in parts):
        return [None] if all(close(each, whole) for each in parts) else []
    for dim, size in enumerate(whole.shape):
        times, rest = divmod(size, split.length)
        shapes = [(*whole.shape[:dim], times * len(s), *whole.shape[dim + 1 :]) for s in spans]
        if rest or shapes != [each.shape for each in parts]:
            continue
        for fold in (Fold(dim, outer) for outer in range(1, times + 1) if not times % outer):
            if all(
                close(p, _take(whole, fold, split, s)) for p, s in zip(parts, spans, strict=True)
            ):
                return [fold]
        # Samples affect each other, as under batch statistics or attention across blocks. That
        # leaves the shape to go by, unless it is ambiguous or the rows have merely been reordered.
        if key.role == "output" and times > 1 and not times % split.before:
            return [Fold(dim, split.before)]
        in_order = np.sort(np.concatenate(parts, dim), axis=None), np.sort(whole, axis=None)
        if times == 1 and (key.role == "output" or not close(*in_order)):
            return [Fold(dim)]
    return []


def _take(array: np.ndarray, fold: Fold | None, split: Split, span: range) -> np.ndarray:
    if fold is None:
        return array
    return array.take(fold.positions(array.shape[fold.dim], split.length, span), fold.dim)
