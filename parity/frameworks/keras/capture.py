"""Records each layer's output during a forward pass."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras

from parity.core.keys import Key
from parity.frameworks.keras import private
from parity.frameworks.keras.names import named_layers

Tap = Callable[[Key, Any], Any]


class Capture:
    """Keras' own layers count as one step each: an engine may run their insides on local shards."""

    def __init__(self, model: keras.Layer) -> None:
        self.model = model
        self.layers = list(named_layers(model, into_built_in=False))

    @contextlib.contextmanager
    def outputs(
        self, trace_scope: Callable[[], object] = tuple, tap: Tap | None = None
    ) -> Iterator[dict[Key, Any]]:
        """Yields a dict that fills in execution order."""
        outputs = LayerOutputs(trace_scope, tap)
        with wrapped_calls(self.layers, outputs.record):
            yield outputs.found


class LayerOutputs:
    """Those of one pass. What `tap` returns replaces an output.

    `trace_scope` differs inside a loop's or a branch's body, from which no tensor may be taken.
    """

    def __init__(self, trace_scope: Callable[[], object], tap: Tap | None = None) -> None:
        self.found: dict[Key, Any] = {}
        self._calls: Counter[str] = Counter()
        self._trace_scope, self._ours, self._tap = trace_scope, trace_scope(), tap

    def in_scope(self) -> bool:
        return self._trace_scope() == self._ours

    @contextlib.contextmanager
    def nested(self) -> Iterator[dict[Key, Any]]:
        """Record in the present scope, and apart: the caller must carry the tensors out of it."""
        outer, self.found, self._ours = (self.found, self._ours), {}, self._trace_scope()
        try:
            yield self.found
        finally:
            self.found, self._ours = outer

    def record(self, name: str, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = call(*args, **kwargs)
        if not self.in_scope():
            return result
        self._calls[name] += 1
        leaves = keras.tree.flatten(result)
        changed = False
        for index, (part, leaf) in enumerate(named_leaves("", result)):
            if keras.ops.is_tensor(leaf):
                self.found[key := Key.of_layer(name, self._calls[name], part)] = leaf
                if self._tap and (tapped := self._tap(key, leaf)) is not leaf:
                    private.keep_mask(leaf, tapped)
                    self.found[key], leaves[index], changed = tapped, tapped, True
        return keras.tree.pack_sequence_as(result, leaves) if changed else result


@contextlib.contextmanager
def wrapped_calls(
    layers: Sequence[tuple[str, keras.Layer]], wrapper: Callable[..., Any]
) -> Iterator[None]:
    """Send each layer's `call` through `wrapper(name, call, *args, **kwargs)`."""
    before = [vars(layer).get("call") for _, layer in layers]
    for name, layer in layers:
        vars(layer)["call"] = functools.wraps(layer.call)(
            functools.partial(wrapper, name, layer.call)
        )
    try:
        yield
    finally:
        for (_, layer), call in zip(layers, before, strict=True):
            if call is None:
                del vars(layer)["call"]
            else:
                vars(layer)["call"] = call


def named_leaves(name: str, nest: Any) -> list[tuple[str, Any]]:
    """`name` for a lone tensor, else `name:KEY` for each."""
    return [
        (":".join([name, *map(str, path)]), leaf)
        for path, leaf in keras.tree.flatten_with_path(nest)
    ]


def models_outputs(nest: Any, training: bool = False) -> dict[Key, Any]:
    leaves = named_leaves("", nest)
    return {Key.of_output(part, training): leaf for part, leaf in leaves if leaf is not None}
