"""Reads a user's `layout=`."""

import difflib
import re
from collections.abc import Mapping, Sequence
from typing import Any

import keras

from tensor_parallel_keras.naming import Weight

AXIS = "model"


def requested_axes(layout: Any, weights: Sequence[Weight]) -> dict[str, int | None]:
    """The split axis, or None for replicated, of each weight that `layout` mentions, by name."""
    if layout is None:
        return {}
    if not isinstance(layout, Mapping):
        raise TypeError(
            "layout must be a dict such as {'up/kernel': [None, 'model']} or a "
            f"keras.distribution.LayoutMap, not {type(layout).__name__}."
        )
    by_path = isinstance(layout, keras.distribution.LayoutMap)
    axes: dict[str, int | None] = {}
    for pattern, entry in layout.items():
        names = _mesh_axes(entry) if by_path else _axes(pattern, entry)
        split = [axis for axis, name in enumerate(names) if name is not None]
        if len(split) > 1:
            raise ValueError(f"layout[{pattern!r}] splits {len(split)} axes; the mesh has one.")
        for weight in _matching(pattern, weights, by_path):
            if len(names) > weight.variable.ndim:
                raise ValueError(
                    f"layout[{pattern!r}] has {len(names)} axes, but {weight.name} has the shape "
                    f"{tuple(weight.variable.shape)}."
                )
            axis = split[0] if split else None
            if axes.setdefault(weight.name, axis) != axis:
                raise ValueError(f"layout[{pattern!r}] contradicts another entry on {weight.name}.")
    return axes


def _axes(pattern: str, entry: Any) -> Sequence[str | None]:
    if not isinstance(entry, list | tuple) or any(name not in (None, AXIS) for name in entry):
        raise ValueError(
            f"layout[{pattern!r}] must list None or {AXIS!r} for each axis, such as "
            f"[None, {AXIS!r}], or be [] to replicate. It is {entry!r}."
        )
    return entry


def _mesh_axes(entry: Any) -> list[str | None]:
    """A mesh axis of size one, such as an unused data axis, splits nothing."""
    sizes = dict(zip(entry.device_mesh.axis_names, entry.device_mesh.shape, strict=True))
    return [name if name and sizes[name] > 1 else None for name in entry.axes]


def _matching(pattern: str, weights: Sequence[Weight], by_path: bool) -> list[Weight]:
    """Keras writes a LayoutMap against its own paths, so there they count as names too."""
    try:
        regex = re.compile(pattern)
    except (re.error, TypeError) as error:
        raise ValueError(
            f"The layout key {pattern!r} is not a regular expression: {error}."
        ) from None
    named = _by_name(regex, weights)
    found = [
        weight
        for weight in weights
        if weight in named or (by_path and regex.fullmatch(weight.variable.path))
    ]
    if found:
        return found
    names = [weight.name for weight in weights]
    near = [name for name in names if regex.search(name)]
    near += difflib.get_close_matches(pattern, names, n=5, cutoff=0.3)
    raise ValueError(
        f"The layout pattern {pattern!r} matches no weight's whole name. "
        f"Nearest: {', '.join(list(dict.fromkeys(near or names))[:5])}."
    )


def _by_name(regex: re.Pattern[str], weights: Sequence[Weight]) -> set[Weight]:
    """A key without a `~` may date from when repeats were `same_1`, and keeps what it meant then.

    Matching both names at once would not do: `(?!same_1).*` would take in `same~2`.
    """
    current = {weight for weight in weights if regex.fullmatch(weight.name)}
    former = {weight for weight in weights if regex.fullmatch(weight.former_name)}
    # A layer that really is called `same_1` has the first claim to that name.
    claimed = {weight.name for weight in current - former} & {w.former_name for w in former}
    return (current or former) if "~" in regex.pattern or claimed else (former or current)
