"""The `@parity.case` decorator."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar, overload

from parity.core import axes
from parity.core.errors import UsageError
from parity.core.mesh import Mesh

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Options:
    """What a case says about how it is run. An empty axis is left to the run."""

    backends: tuple[str, ...] = ()
    engines: tuple[str, ...] = ()
    meshes: tuple[Mesh, ...] = ()
    ignore: Mapping[str, str] = field(default_factory=dict)
    split: bool = True
    thorough: bool = False
    needs: tuple[str, ...] = ()


@dataclass(frozen=True)
class Declaration:
    """All that the decorator was told. It is kept on the function, as `parity_case`."""

    op: str
    options: Options
    examples: tuple[Mapping[str, Any], ...]
    strategies: Mapping[str, Any]


@overload
def case(function: Function, /) -> Function: ...
@overload
def case(**keywords: Any) -> Callable[[Function], Function]: ...
def case(
    function: Any = None,
    /,
    *,
    op: str | None = None,
    examples: Sequence[Mapping[str, Any]] = (),
    backend: str | Sequence[str] = (),
    engine: str | Sequence[str] = (),
    world_size: int | Sequence[int] = (),
    mesh: Mapping[str, int] | Sequence[Mapping[str, int]] = (),
    ignore: Mapping[str, str] | None = None,
    split: bool = True,
    thorough: bool = False,
    needs: str | Sequence[str] = (),
    **strategies: Any,
) -> Any:
    """Mark a function that returns a subject. Its defaults, and each example, are a pinned case.

    Args:
        op: The row of the matrix; the function's name if left out.
        examples: Further arguments to pin.
        backend: Fixes that axis, to one value or several. So do `engine` and `world_size`.
        mesh: Sizes by axis name, or a list of such meshes, in place of or beside `world_size`.
        ignore: Patterns of tensor names to leave out, each with its reason.
        split: False if it is right that no weight is split.
        thorough: In the catalogue, give this case more jobs in the quick profile.
        needs: Packages without which the case is skipped.
        **strategies: A Hypothesis strategy per argument, for `parity search`.
    """
    options = Options(
        backends=tuple(axes.one_of("backend", each, axes.BACKENDS) for each in _many(backend)),
        engines=_many(engine),
        meshes=(*map(Mesh.of_size, _many(world_size)), *map(Mesh.named, _many(mesh))),
        ignore=_checked_ignore(ignore or {}),
        split=split,
        thorough=thorough,
        needs=_many(needs),
    )

    def mark(function: Any) -> Any:
        if not inspect.isfunction(function):
            raise UsageError('@parity.case takes keywords only, such as op="Dense"')
        _check_arguments(function, examples, strategies)
        declaration = Declaration(
            str(op or function.__name__), options, tuple(examples), strategies
        )
        # A case named test_* is still not a test function.
        vars(function).update(parity_case=declaration, __test__=False)
        return function

    return mark if function is None else mark(function)


def _many(value: Any) -> tuple[Any, ...]:
    several = isinstance(value, Iterable) and not isinstance(value, str | Mapping)
    return tuple(value) if several else (value,)


def _checked_ignore(ignore: Mapping[str, str]) -> dict[str, str]:
    if not isinstance(ignore, Mapping) or not all(ignore.values()):
        raise UsageError("ignore= takes a dict that gives each pattern a reason")
    for pattern in ignore:
        try:
            re.compile(pattern)
        except re.error as error:
            raise UsageError(f"ignore={pattern!r} is not a regular expression: {error}") from None
    return dict(ignore)


def _check_arguments(
    function: Callable[..., Any], examples: Sequence[Any], strategies: Mapping[str, Any]
) -> None:
    signature = inspect.signature(function)
    name = function.__name__
    if not all(isinstance(example, Mapping) for example in examples):
        raise UsageError(f"case {name}: examples= takes a list of dicts")
    for keyword, strategy in strategies.items():
        if not hasattr(strategy, "example"):
            raise UsageError(
                f"case {name}: {keyword}= is neither an option of @parity.case nor a Hypothesis "
                "strategy"
            )
    for arguments in [{}, *examples, strategies]:
        try:
            signature.bind(**arguments)
        except TypeError as error:
            hint = "" if arguments else "; every argument needs a default"
            raise UsageError(f"case {name}: {error}{hint}") from None
