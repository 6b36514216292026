"""Keeps the wrapper's copy up to date with what the user changes in the original model.

What the original does to itself, when it is called or trained on its own, is left out: it can
still serve as a reference for the wrapper.
"""

import inspect
import warnings
import weakref
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import keras
import numpy as np

from tensor_parallel_keras import keras_private, saving, spill, watching_private
from tensor_parallel_keras.twins import Changes, Side, Snapshot, carry, pair

_RUNS = frozenset(
    {
        *("__call__", "stateless_call", "fit", "evaluate", "predict", "generate", "state_sync"),
        *("train_on_batch", "test_on_batch", "predict_on_batch", "train_step", "test_step"),
        *("apply", "finalize_variable_values"),
    }
)
"""The methods by which a layer or an optimizer changes its own state."""

_followers: weakref.WeakSet["Follower"] = weakref.WeakSet()
_unnoticed = ContextVar("unnoticed", default=False)


@dataclass(frozen=True)
class _Assignment:
    before: int
    """A digest of what the variable held."""
    value: np.ndarray

    @cached_property
    def digests(self) -> tuple[int, int]:
        return self.before, _digest(self.value)


class Follower:
    def __init__(self, wrapper: keras.Model, pairs: Iterable[tuple[object, object]]) -> None:
        self._wrapper, self._runtime = weakref.ref(wrapper), wrapper.runtime
        self._original, self._copy = Side(), Side()
        self._optimizers: list[object] = []
        self._set: dict[tuple[int, str], bool] = {}
        """Whether each attribute that was set is to be followed, by its object's `id()`."""
        self._assigned: dict[int, _Assignment] = {}
        self._last_given: dict[int, int] = {}
        """A digest of each of the original's weights, to tell when it has trained itself."""
        pair(self._original, self._copy, pairs)
        self._remember(each for each, _ in self.variables)
        self._listen()
        _followers.add(self)

    @property
    def has_news(self) -> bool:
        """Cheap, but blind to what only `catch_up` finds, such as an entry of a dict."""
        return self.has_assignments or any(self._set.values())

    @property
    def has_assignments(self) -> bool:
        return bool(self._assigned)

    @property
    def variables(self) -> list[tuple[keras.Variable, keras.Variable]]:
        return self._original.variables()

    def follow_optimizer(self, original: keras.Optimizer | None, ours: keras.Optimizer) -> None:
        """In place of the one that was followed so far."""
        for each in self._optimizers:
            self._copy.remove(self._original.twins[id(each)])
            self._original.remove(each)
            self._assigned.pop(id(each), None)
        self._optimizers = [] if original is None else self._pair_optimizers(original, ours)

    def follow_held_optimizer(self, original: keras.Optimizer, ours: keras.Optimizer) -> None:
        """Wherever the copy holds `original`, or is later given it, it has `ours` instead."""
        self._pair_optimizers(original, ours)
        holders: Changes = {}
        for key, layer in self._original.things.items():
            if isinstance(layer, keras.Layer):
                for name, optimizer in saving.optimizer_attributes(layer):
                    if optimizer is original:
                        holders.setdefault(key, set()).add(name)
        with self._working():
            self._carry(self._original, self._copy, holders)

    def knows(self, thing: object) -> bool:
        return id(thing) in self._original.things

    def _pair_optimizers(self, original: keras.Optimizer, ours: keras.Optimizer) -> list[object]:
        """Returns the original's parts that it has paired."""
        pairs: dict[int, tuple[object, object]] = {}
        for both in zip(*map(saving.optimizers_in, (original, ours)), strict=False):
            variables = zip(*(each.variables for each in both), strict=False)
            pairs |= {id(each[0]): each for each in (both, *variables)}
        pair(self._original, self._copy, pairs.values())
        self._listen()
        return [each for each, _ in pairs.values()]

    def catch_up(self, in_a_run: bool) -> None:
        changes = self._original.changes()
        for (key, name), follow in self._set.items():
            names = changes.setdefault(key, set())
            names.add(name) if follow else names.discard(name)
            if follow and name == watching_private.TRAINABLE:
                for weight in keras_private.own_weights(self._original.things[key]):
                    if id(weight) in self._original.twins:
                        changes.setdefault(id(weight), set()).add(name)
        if changes or self._assigned:
            with self._working():
                self._carry(self._original, self._copy, changes)
                self._set.clear()
                self._assign(in_a_run)

    def forget_assignments(self) -> None:
        """Before all of the copy's weights are overwritten."""
        kept = self._assigned.keys() & set(map(id, self._optimizers))
        self._assigned = {key: self._assigned[key] for key in kept}

    def update_original(self, variables: list[keras.Variable]) -> None:
        """Give it the copy's attributes, and the values of these variables of the copy."""
        ours = {id(self._original.twins[id(each)]) for each in self._optimizers}
        with self._working():
            changes = {key: names for key, names in self._copy.changes().items() if key not in ours}
            self._carry(self._copy, self._original, changes)
            for key in changes:
                twin = self._copy.twins[key]
                self._original.snapshots[id(twin)] = Snapshot(twin)
            originals = [self._copy.twins[id(each)] for each in variables]
            saving.pull(self._runtime, variables, originals)
            self._remember(originals)

    def note_attribute(self, layer: keras.Layer, name: str) -> None:
        if isinstance(getattr(type(layer), name, None), property):
            return  # what its setter does is noted in turn
        if id(layer) in self._original.things:
            self._set[id(layer), name] = not self._in_its_own_run()
        elif (key := (id(self._copy.twins.get(id(layer))), name)) in self._set:
            self._set[key] = False  # the later change counts

    def note_assignment(self, variable: keras.Variable, value: Any) -> None:
        key = id(variable)
        if key in self._original.things and self._runtime.has_value(value):  # noqa: SIM102
            if not self._in_its_own_run():
                before = self._assigned[key].before if key in self._assigned else _digest(variable)
                array = np.array(keras.ops.convert_to_numpy(value))
                self._assigned[key] = _Assignment(before, array)

    def _carry(self, source: Side, target: Side, changes: Changes) -> None:
        if changes:
            with self._runtime.host():
                carry(source, target, changes, lambda each: self._runtime.fetch(each.value))
            self._listen()

    def _assign(self, in_a_run: bool) -> None:
        assigned, self._assigned = self._assigned, {}
        twins = self._original.twins
        now = {key: _digest(self._runtime.fetch(twins[key].value)) for key in assigned}
        stale = [key for key, each in assigned.items() if now[key] not in each.digests]
        apart = [
            key for key in stale if self._last_given.get(key) not in (None, assigned[key].before)
        ]
        self._last_given |= {k: assigned[k].digests[1] for k in assigned.keys() & self._last_given}
        if apart and not in_a_run:
            warnings.warn(
                "The original model has been trained apart from the wrapper, so the weights that "
                "it was then given stay its own. Give them to the wrapper if it should have them.",
                stacklevel=2,
            )
            return
        for key in (key for key in assigned if now[key] == assigned[key].before):
            with self._runtime.scope():
                twins[key].assign(assigned[key].value)
        if stale:
            raise RuntimeError(
                f"{twins[stale[0]].path} was assigned in the original model, where it was out of "
                "date: the wrapper's has changed since. The new value may have been computed from "
                "the old one, so the wrapper has not taken it. Assign the wrapper's variable "
                "(`self.model` in a callback), or go through its `original_model`."
            )

    def _remember(self, variables: Iterable[keras.Variable]) -> None:
        self._last_given |= {id(each): _digest(each) for each in variables}

    def _listen(self) -> None:
        for thing in (*self._original.things.values(), *self._copy.things.values()):
            if isinstance(thing, keras.Layer):
                watching_private.report_attributes(thing, _attribute_set)
            elif isinstance(thing, keras.Variable) and id(thing) in self._original.things:
                watching_private.report_assignments(thing, _variable_assigned)

    def _in_its_own_run(self) -> bool:
        wrapper, frame = self._wrapper(), inspect.currentframe()
        compiled_apart = wrapper is not None and wrapper.compiled and not self._optimizers
        while frame := frame and frame.f_back:
            name = frame.f_code.co_name
            if name in _RUNS or (compiled_apart and name == "compile"):
                runner = frame.f_locals.get("self")
                ours = runner is wrapper or id(runner) in self._copy.things
                if isinstance(runner, keras.Layer | keras.Optimizer) and not ours:
                    return True
        return False

    @contextmanager
    def _working(self) -> Iterator[None]:
        token = _unnoticed.set(True)
        try:
            with self._runtime.eagerly():
                if sync := getattr(self._wrapper(), "state_sync", None):
                    sync()  # in the middle of a run, jax keeps the values outside the variables
                yield
        finally:
            _unnoticed.reset(token)


class AfterOtherCallbacks(keras.callbacks.Callback):
    """Takes over what they have changed, before the next step runs."""

    def __init__(self, wrapper: keras.Model) -> None:
        super().__init__()
        self._wrapper = wrapper

    def _catch_up(self, *args: object, **kwargs: object) -> None:
        self._wrapper._catch_up()

    def _hear_news(self, *args: object, **kwargs: object) -> None:
        if self._wrapper._follower.has_news:
            self._catch_up()

    on_train_batch_begin = on_test_batch_begin = on_predict_batch_begin = _catch_up
    on_train_batch_end = on_test_batch_end = on_predict_batch_end = _hear_news
    on_epoch_end = on_train_end = _catch_up


def _attribute_set(layer: keras.Layer, name: str) -> None:
    for follower in () if _unnoticed.get() else list(_followers):
        follower.note_attribute(layer, name)


def _variable_assigned(variable: keras.Variable, value: Any) -> None:
    for follower in () if _unnoticed.get() else list(_followers):
        follower.note_assignment(variable, value)


def _digest(value: Any) -> int:
    array = value if isinstance(value, np.ndarray) else keras.ops.convert_to_numpy(value)
    spill.release()
    return zlib.crc32(array.tobytes() if array.dtype.hasobject else np.ravel(array).view("B").data)
