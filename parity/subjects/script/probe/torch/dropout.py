"""Turns dropout off: ranks can't be expected to draw the masks that one device does."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

_FUNCTIONS = (
    *("dropout", "dropout1d", "dropout2d", "dropout3d"),
    *("alpha_dropout", "feature_alpha_dropout"),
)
_LAYERS = re.compile(r"(Dropout|DropPath|DropBlock|DropConnect|StochasticDepth)(\dd)?$")


def turn_off(notify: Callable[[], None]) -> None:
    for name in _FUNCTIONS:
        _without(nn.functional, name, 1, "p", 0.5, notify)
    _without(torch, "dropout", 1, "p", 0.5, notify)
    _without(nn.functional, "scaled_dot_product_attention", 4, "dropout_p", 0.0, notify)


@contextlib.contextmanager
def off_in(module: nn.Module, notify: Callable[[], None]) -> Iterator[None]:
    """For the modules that draw their masks without those functions."""
    if isinstance(module, nn.RNNBase) and module.dropout and module.training:
        module.dropout = 0.0
        notify()
    own = not type(module).__module__.startswith("torch.") and not any(module.children())
    if not (own and module.training and _LAYERS.search(type(module).__name__)):
        yield
        return
    notify()
    module.training = False
    try:
        yield
    finally:
        module.training = True


def _without(
    owner: Any, name: str, position: int, keyword: str, default: float, notify: Callable[[], None]
) -> None:
    function = getattr(owner, name)

    @functools.wraps(function)
    def without(*args: Any, **kwargs: Any) -> Any:
        if len(args) > position:
            rate, args = args[position], (*args[:position], 0.0, *args[position + 1 :])
        else:
            rate, kwargs = kwargs.get(keyword, default), {**kwargs, keyword: 0.0}
        if not torch.compiler.is_compiling() and rate and kwargs.get("training", True):
            notify()
        return function(*args, **kwargs)

    # TorchScript compiles a Python function from its source, and can't compile this wrapper.
    vars(without)["__prepare_scriptable__"] = lambda: function
    setattr(owner, name, without)
