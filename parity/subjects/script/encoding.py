"""Dataclasses as JSON and back, checked against their annotations, with the standard library."""

import dataclasses
import functools
import json
import math
import types
import typing
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, TypeVar

T = TypeVar("T")
Reader = Callable[[Any], Any]
_NOT_FINITE = ("Infinity", "-Infinity", "NaN")
"""JSON has no such numbers, so they are strings."""


@dataclasses.dataclass(frozen=True)
class AtLeast:
    """For `Annotated[int, AtLeast(0)]`."""

    least: int


def encoded(value: object) -> str:
    return json.dumps(_plain(value), separators=(",", ":"))


def decoded(kind: type[T], parsed: object) -> T:
    """From what `json.loads` gives. Unknown fields are left out, and wrong ones a `ValueError`."""
    hashable: Any = kind
    return typing.cast(T, _reader(hashable)(parsed))


def _plain(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else json.dumps(value)
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    if dataclasses.is_dataclass(value):
        return {each.name: _plain(getattr(value, each.name)) for each in dataclasses.fields(value)}
    return _plain(value.item())  # a framework's number


@functools.cache
def _reader(kind: Any) -> Reader:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is Annotated:
        plain = _reader(parts[0])
        return lambda value: _checked(value, plain(value) >= parts[1].least)
    if origin is Literal:
        return lambda value: _checked(value, value in parts)
    if origin in (typing.Union, types.UnionType):
        (present,) = (_reader(each) for each in parts if each is not types.NoneType)
        return lambda value: None if value is None else present(value)
    if origin is dict:
        key, read = parts[0], _reader(parts[1])
        return lambda value: {key(k): read(v) for k, v in _of_type(dict, value).items()}
    if origin is list or ... in parts:
        read = _reader(parts[0])
        return lambda value: origin(map(read, _of_type(list, value)))
    if origin is tuple:
        readers = [*map(_reader, parts)]
        return lambda value: tuple(
            read(each) for read, each in zip(readers, _of_type(list, value), strict=True)
        )
    if kind is float:
        return lambda value: float(value if value in _NOT_FINITE else _of_type(int | float, value))
    return _of_fields(kind) if dataclasses.is_dataclass(kind) else functools.partial(_of_type, kind)


def _of_fields(kind: Any) -> Reader:
    hints = typing.get_type_hints(kind, include_extras=True)
    readers = {name: _reader(each) for name, each in hints.items()}

    def read(value: Any) -> Any:
        given = {k: readers[k](v) for k, v in _of_type(dict, value).items() if k in readers}
        try:
            return kind(**given)
        except TypeError as error:  # a field is missing
            raise ValueError(error) from None

    return read


def _of_type(kind: Any, value: Any) -> Any:
    return _checked(value, isinstance(value, kind))


def _checked(value: Any, is_right: bool) -> Any:
    if not is_right:
        raise ValueError(f"{value!r} does not belong there")
    return value
