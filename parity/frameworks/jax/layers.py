"""Marks what goes into a Flax model and what comes out of each of its layers, in Linen and NNX."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax

from parity.frameworks.jax import marks, trees
from parity.frameworks.jax.trees import Tree

INPUTS, BUFFERS, OUTPUT = "inputs", "buffers", "output"
"""The kinds of marks."""
_NO_BUFFERS = ("params", "intermediates", "perturbations")
"""Of Linen's collections."""


@contextlib.contextmanager
def marking() -> Iterator[None]:
    calls = _Calls()
    with contextlib.ExitStack() as stack:
        if linen := sys.modules.get("flax.linen"):
            stack.enter_context(linen.intercept_methods(calls.of_linen))
        if nnx := sys.modules.get("flax.nnx"):
            for kind in _with_a_call(nnx.Module):
                stack.callback(setattr, kind, "__call__", plain := vars(kind)["__call__"])
                kind.__call__ = calls.of_nnx(plain)
        yield


def plain_arrays(tree: Tree) -> dict[str, Any]:
    """Without random keys."""
    leaves = trees.named_leaves(tree)
    return {name: each for name, each in leaves if trees.is_array(each) and not trees.is_key(each)}


class _Calls:
    def __init__(self) -> None:
        self._open: list[str] = []
        """The paths of the layers that are being called, from the outermost."""
        self._paths: dict[int, str] = {}
        """Of the NNX modules in the outermost one, by their `id`."""

    def of_linen(self, method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        module, call = context.module, functools.partial(method, *args, **kwargs)
        if module.scope is None or context.method_name == "setup":
            return call()
        if not self._open:
            held = {k: v for k, v in module.variables.items() if k not in _NO_BUFFERS}
            _enter(args, kwargs, held)
        elif context.method_name != "__call__":
            return call()
        return self._layer("/".join(module.path), call)

    def of_nnx(self, plain: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(plain)
        def wrapped(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            nnx, call = sys.modules["flax.nnx"], functools.partial(plain, module, *args, **kwargs)
            if not self._open:
                modules = nnx.iter_modules(module)
                self._paths = {id(each): "/".join(map(str, path)) for path, each in modules}
                others = nnx.Not((nnx.Param, nnx.RngState, nnx.Intermediate))
                _enter(args, kwargs, nnx.state(module, nnx.All(nnx.Variable, others)))
            # A transform such as `nnx.scan` calls copies, whose place in the model is unknown.
            path = self._paths.get(id(module))
            return call() if path is None else self._layer(path, call)

        return wrapped

    def _layer(self, path: str, call: Callable[[], Any]) -> Any:
        if path in self._open[-1:]:  # as where it calls its base class
            return call()
        self._open.append(path)
        try:
            output = call()
        finally:
            self._open.pop()
        if _holds_variables(output):  # a copy of those would not be the model's own
            return output
        arrays = plain_arrays(output)
        return marks.through(OUTPUT, output, lambda name, _: name in arrays, path)


def _enter(args: Any, kwargs: Any, buffers: Tree) -> None:
    given = [each for each in (*args, *kwargs.values()) if not _holds_variables(each)]
    marks.note(INPUTS, plain_arrays(given))
    marks.note(BUFFERS, plain_arrays(buffers))


def _holds_variables(tree: Tree) -> bool:
    kinds = [trees.instance_of("flax.nnx", name) for name in ("Module", "Variable", "Rngs")]

    def is_one(node: object) -> bool:
        return any(is_kind(node) for is_kind in kinds)

    return any(map(is_one, jax.tree.leaves(tree, is_leaf=is_one)))


def _with_a_call(base: Any) -> set[Any]:
    below = {each for kind in base.__subclasses__() for each in _with_a_call(kind)}
    return below | {base} if "__call__" in vars(base) else below
