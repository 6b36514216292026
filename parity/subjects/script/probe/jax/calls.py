"""Puts marks around the calls that make a step: `jax.grad`, `update` and `apply_updates`."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any
from unittest.mock import patch

import jax

from parity.frameworks.jax import layers, marks, trees
from parity.frameworks.jax.trees import Tree
from parity.subjects.script.probe.jax import kinds, programs_private
from parity.subjects.script.probe.jax.watcher import Watcher
from parity.subjects.script.probe.process import Process

Function = Callable[..., Any]
_inside = jax.make_user_context(False)
"""Whether a watched call is under way. jax's caches keep apart what is traced in one."""


class Calls:
    def __init__(self, process: Process) -> None:
        self._process, self._watcher = process, Watcher(process)
        self._has_optimizer = False
        """A script on torch may import optax through a library, and call `jax.grad` in a layer."""

    def watch_optax(self, optax: ModuleType) -> None:
        kind, plain = optax.GradientTransformation, optax.GradientTransformation.__new__
        kind.__new__ = lambda cls, init, update: plain(cls, init, self._watched(update))
        multi_steps = optax.MultiSteps.update

        @functools.wraps(multi_steps)
        def update(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            return self._update(functools.partial(multi_steps, optimizer), *args, **kwargs)

        optax.MultiSteps.update = update
        self.watch_apply_updates(optax)
        programs_private.watch(self._watcher)

    def watch_apply_updates(self, library: Any) -> None:
        plain = library.apply_updates

        @functools.wraps(plain)
        def apply_updates(*args: Any, **kwargs: Any) -> Any:
            if not self._is_outermost:
                return plain(*args, **kwargs)
            named = (kwargs[each] for each in ("params", "model", "updates") if each in kwargs)
            weights, updates = *args, *named
            names = _floats(updates)

            def is_updated(name: str, leaf: Any) -> bool:
                return name in names and _is_float(name, leaf)

            weights = marks.through(kinds.BEFORE, weights, is_updated)
            return marks.through(kinds.AFTER, plain(weights, updates), is_updated)

        library.apply_updates = apply_updates

    def differentiate(self, plain: Function, argnums: Any, args: Any, kwargs: Any) -> Any:
        """`plain` is what `jax.value_and_grad` has made."""
        places = [argnums] if isinstance(argnums, int) else list(argnums)
        if not self._is_outermost or max(places) >= len(args):
            return plain(*args, **kwargs)
        args = list(args)
        weights = marks.through(kinds.PASS, [args[at] for at in places], _is_float)
        for at, each in zip(places, weights, strict=True):
            args[at] = each
        is_state = trees.instance_of("equinox.nn", "State")
        if states := [each for _, each in trees.nodes((args, kwargs), is_state) if is_state(each)]:
            marks.note(layers.BUFFERS, layers.plain_arrays({"state": states}))
        with _inside(True), layers.marking(), self._without_dropout():
            value, gradients = plain(*args, **kwargs)
        loss = value[0] if isinstance(value, tuple) else value
        if (damping := self._process.orders.damping) != 1:
            gradients = jax.tree.map(lambda g: g * damping if _is_float("", g) else g, gradients)
        marks.note(kinds.PASSED, {"loss": loss} | _floats([gradients]))
        return value, gradients

    @property
    def _is_outermost(self) -> bool:
        return self._has_optimizer and not _inside.value and self._watcher.is_in_charge

    def _watched(self, update: Any) -> Any:
        self._has_optimizer = True
        if not callable(update):  # as where a transformation is mapped over as a pytree
            return update
        return functools.wraps(update)(
            lambda *args, **kwargs: self._update(update, *args, **kwargs)
        )

    def _update(self, plain: Function, /, *args: Any, **kwargs: Any) -> Any:
        """A transformation inside another is a part of that."""
        if not self._is_outermost:
            return plain(*args, **kwargs)
        listed = list(args)
        for at, name, kind in ((0, "updates", kinds.GRADIENTS), (2, "params", kinds.WEIGHTS)):
            if at < len(listed):
                listed[at] = marks.through(kind, listed[at], _is_float)
            elif name in kwargs:
                kwargs[name] = marks.through(kind, kwargs[name], _is_float)
        with _inside(True):
            updates, state = plain(*listed, **kwargs)
        marks.note(kinds.SLOTS, layers.plain_arrays(state))
        return updates, state

    @contextlib.contextmanager
    def _without_dropout(self) -> Iterator[None]:
        """Its mask keeps everything. What is kept is still scaled, so a wrong rate shows."""
        plain = jax.random.bernoulli

        def bernoulli(*args: Any, **kwargs: Any) -> Any:
            caller = sys._getframe(1)
            owner = type(caller.f_locals.get("self")).__name__
            names = caller.f_code.co_name, owner, caller.f_globals.get("__name__", "")
            if not any(word in each.lower() for each in names for word in ("drop", "attention")):
                return plain(*args, **kwargs)
            self._watcher.saw_dropout()
            mask = jax.eval_shape(lambda: plain(*args, **kwargs))
            return jax.numpy.ones(mask.shape, mask.dtype)

        with patch.object(jax.random, "bernoulli", bernoulli):
            yield


def _is_float(name: str, leaf: Any) -> bool:
    return trees.is_array(leaf) and trees.is_inexact(leaf)


def _floats(tree: Tree) -> dict[str, Any]:
    return {name: leaf for name, leaf in trees.named_leaves(tree) if _is_float(name, leaf)}
