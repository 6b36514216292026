"""Copies a built model object by object, so that it needs no `get_config` and no rebuilding.

Keras' own ways (`clone_model`, `deepcopy`) go through configs. They lose tied weights, seed state
and whatever was set after construction, and refuse most subclassed models.
"""

import functools
import types
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

import keras

from tensor_parallel_keras import keras_private, tf_function_private
from tensor_parallel_keras.naming import named_layers

_OPAQUE = (type, types.ModuleType, keras.Optimizer, keras.callbacks.Callback)
_PLAIN = (list, dict, set, tuple, functools.partial, types.FunctionType, types.MethodType)

Pairs = list[tuple[Any, Any]]
Read = Callable[[keras.Variable], Any]
"""Gives an array, which is copied, or a tensor, whose memory the new variable may share."""


def copy_model(
    model: keras.Layer, *, share_variables: bool = False, read: Read = keras.ops.convert_to_numpy
) -> keras.Layer:
    """An uncompiled, unsplit copy of `model` with the same names, values and sharing."""
    return copy_with_pairs(model, share_variables, read)[0]


def copy_with_pairs(
    model: keras.Layer, share_variables: bool = False, read: Read = keras.ops.convert_to_numpy
) -> tuple[keras.Layer, Pairs]:
    """The copy, and each of the model's objects beside its own."""
    variables = {id(each): each for each in (*model.variables, *model.metrics_variables)}
    pairs = [
        (each, each if share_variables else keras_private.copy_variable(each, read(each)))
        for each in variables.values()
    ]
    copier = _Copier(pairs, {id(layer) for layer in named_layers(model).values()}, read)
    return copier.run(model), pairs + copier.pairs()


def copy_among(thing: Any, pairs: Pairs) -> tuple[Any, Pairs]:
    """A copy in which each of `pairs` stands in for its first, and the pairs that it adds."""
    copier = _Copier(pairs, set(), keras.ops.convert_to_numpy)
    return copier.run(thing), copier.pairs()


class _Copier:
    def __init__(self, pairs: Pairs, layers: set[int], read: Read) -> None:
        self._copies: dict[int, Any] = {id(thing): copy for thing, copy in pairs}
        self._handles: dict[int, keras.Variable] = {}
        for variable, copy in pairs:
            if isinstance(variable, keras.Variable):
                self._handles[id(variable)] = copy
                # A wrapped torch module holds the backend's own parameters, not Keras' variables.
                self._copies[id(variable.value)] = copy.value
                if keras.backend.backend() == "tensorflow":
                    self._handles[id(variable.value.handle)] = copy
        self._owned = layers | set(self._copies) | set(self._handles)
        self._read = read
        self._methods: dict[type, dict[str, types.FunctionType]] = {}
        self._originals: list[Any] = []  # kept alive, so that their ids stay theirs
        # Objects are made empty and filled later: a deep model would overflow the stack.
        self._unfilled: list[Callable[[], None]] = []

    def run(self, thing: Any) -> Any:
        result = self._copy(thing)
        while self._unfilled:
            self._unfilled.pop()()
        ids = {old: id(copy) for old, copy in self._copies.items()}
        for copy in self._copies.values():
            keras_private.renumber(copy, ids)
        return result

    def pairs(self) -> Pairs:
        """The objects with attributes that it has copied, each beside its copy."""
        return [
            (thing, copy)
            for thing in self._originals
            if (copy := self._copies[id(thing)]) is not thing
            and hasattr(thing, "__dict__")
            and not isinstance(thing, _PLAIN)
            and not tf_function_private.is_part_of_a_function(thing)
        ]

    def _copy(self, thing: Any) -> Any:
        thing = keras_private.unwrapped(thing)
        if id(thing) not in self._copies:
            self._originals.append(thing)
            self._copies[id(thing)] = self._start(thing)
        return self._copies[id(thing)]

    def _start(self, thing: Any) -> Any:
        if isinstance(thing, keras.random.SeedGenerator) and id(thing.state) not in self._copies:
            state = thing.state  # of a generator that no layer tracks, such as a sampler's
            self._copies[id(state)] = keras_private.copy_variable(state, self._read(state))
            self._originals.append(state)
        if isinstance(thing, (*keras_private.STRUCTURE, list, dict, set)):
            return self._empty(thing)
        # Keras' tracker holds each of a layer's lists in a tuple, and some are still empty.
        holds_a_list = isinstance(thing, tuple) and any(isinstance(each, list) for each in thing)
        if not holds_a_list and not self._leads_to_model(thing):
            return thing
        if isinstance(thing, tuple):
            return tuple.__new__(type(thing), map(self._copy, thing))
        if isinstance(thing, types.MethodType):
            return types.MethodType(self._copy(thing.__func__), self._copy(thing.__self__))
        if isinstance(thing, functools.partial):
            keywords = {key: self._copy(value) for key, value in thing.keywords.items()}
            return functools.partial(self._copy(thing.func), *self._copy(thing.args), **keywords)
        if isinstance(thing, types.FunctionType):
            return self._function(thing)
        if isinstance(thing, weakref.ref):
            return weakref.ref(self._copy(thing()))
        if tf_function_private.is_trace(thing):
            return tf_function_private.rebound(thing, self._handles)
        if tf_function_private.is_weak_self(thing):
            target = self._copy(tf_function_private.weak_self(thing))
            return tf_function_private.with_self(thing, target)
        return self._empty(thing)

    def _empty(self, thing: Any) -> Any:
        # The built-in base makes the object, since Keras' `__new__` does work of its own.
        cls = keras_private.unsplit_class(thing)
        makers = (base.__new__ for base in cls.__mro__)
        copy = next(m for m in makers if isinstance(m, types.BuiltinFunctionType))(cls)
        self._unfilled.append(lambda: self._fill(copy, thing))
        return copy

    def _fill(self, copy: Any, thing: Any) -> None:
        if isinstance(thing, dict):
            base: Any = OrderedDict if isinstance(thing, OrderedDict) else dict
            for key, value in thing.items():
                base.__setitem__(copy, self._copy(key), self._copy(value))
            if hasattr(thing, "default_factory"):
                copy.default_factory = thing.default_factory
        elif isinstance(thing, list):
            list.extend(copy, map(self._copy, thing))
        elif isinstance(thing, set):
            set.update(copy, map(self._copy, thing))
        if hasattr(thing, "__dict__"):
            for name, value in _attributes(thing).items():
                vars(copy)[name] = self._copy(value)
        if isinstance(thing, keras.Layer):
            for name, method in self._methods_that_reach_in(type(copy)).items():
                vars(copy).setdefault(name, types.MethodType(self._copy(method), copy))

    def _function(self, function: types.FunctionType) -> types.FunctionType:
        """A function that closes over the model's layers must use the copy's."""
        used = {k: v for k, v in self._globals(function).items() if self._leads_to_model(v)}
        scope = dict(function.__globals__) if used else function.__globals__
        cells = tuple(types.CellType() for _ in function.__closure__ or ())
        copy = types.FunctionType(function.__code__, scope, function.__name__, None, cells)

        def fill() -> None:
            scope.update({name: self._copy(value) for name, value in used.items()})
            for cell, old in zip(cells, function.__closure__ or (), strict=True):
                for value in _contents(old):
                    itself = isinstance(value, weakref.ref) and value() is function
                    cell.cell_contents = weakref.ref(copy) if itself else self._copy(value)
            copy.__defaults__ = self._copy(function.__defaults__)
            copy.__kwdefaults__ = self._copy(function.__kwdefaults__)
            vars(copy).update({name: self._copy(value) for name, value in vars(function).items()})

        self._unfilled.append(fill)
        return copy

    def _methods_that_reach_in(self, cls: type) -> dict[str, types.FunctionType]:
        """A layer's `call` may name another layer of the model from the code around its class."""
        if cls not in self._methods:
            written = [base for base in reversed(cls.__mro__) if base not in keras.Model.__mro__]
            members = {name: value for base in written for name, value in vars(base).items()}
            self._methods[cls] = {
                name: value
                for name, value in members.items()
                if isinstance(value, types.FunctionType) and self._leads_to_model(value)
            }
        return self._methods[cls]

    def _globals(self, function: types.FunctionType) -> dict[str, Any]:
        """The globals that a function names and that could be, or lead to, parts of the model."""
        scope = function.__globals__
        named = {name: scope[name] for name in _names(function.__code__) if name in scope}
        return {
            name: value
            for name, value in named.items()
            if id(value) in self._owned
            or isinstance(value, list | tuple | dict)
            or (isinstance(value, types.FunctionType) and value.__globals__ is scope)
        }

    def _leads_to_model(self, thing: Any) -> bool:
        stack, seen = [thing], {}
        while stack:
            thing = stack.pop()
            if id(thing) in self._owned or isinstance(thing, keras_private.STRUCTURE):
                return True
            if id(thing) not in seen:
                seen[id(thing)] = thing
                stack.extend(self._parts(thing))
        return False

    def _parts(self, thing: Any) -> Iterable[Any]:
        if isinstance(thing, (*_OPAQUE, keras.Variable)) or keras.ops.is_tensor(thing):
            return ()
        if isinstance(thing, dict):
            return thing.values()
        if isinstance(thing, list | tuple | set):
            return thing
        if isinstance(thing, types.MethodType):
            return thing.__self__, thing.__func__
        if isinstance(thing, functools.partial):
            return thing.func, thing.args, thing.keywords
        if isinstance(thing, types.FunctionType):
            closed = [value for cell in thing.__closure__ or () for value in _contents(cell)]
            return closed, thing.__defaults__, thing.__kwdefaults__, self._globals(thing)
        if isinstance(thing, weakref.ref):
            return [thing()] if id(thing()) in self._owned else ()
        if tf_function_private.is_trace(thing):
            return tf_function_private.captures(thing)
        if tf_function_private.is_weak_self(thing):
            return [tf_function_private.weak_self(thing)]
        return getattr(thing, "__dict__", {}).values()


def _attributes(thing: Any) -> dict[str, Any]:
    if tf_function_private.is_function(thing):
        return tf_function_private.untraced_attributes(thing)
    return keras_private.portable_attributes(thing)


def _contents(cell: types.CellType) -> list[Any]:
    try:
        return [cell.cell_contents]
    except ValueError:  # an empty cell
        return []


def _names(code: types.CodeType) -> set[str]:
    inner = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return set(code.co_names).union(*map(_names, inner))
