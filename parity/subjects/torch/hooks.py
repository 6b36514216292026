"""The user's own functions, and how they are called."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from difflib import get_close_matches
from typing import Any

from parity.core.axes import one_of
from parity.core.errors import CaseError

_SYNONYMS = {
    "model": "module",
    "opt": "optimizer",
    "optim": "optimizer",
    "params": "parameters",
    "outputs": "output",
    "batch": "inputs",
    "targets": "target",
    "lr_scheduler": "scheduler",
    "device_mesh": "mesh",
    "path": "folder",
    "dir": "folder",
    "directory": "folder",
}
_ONLY_BY_NAME = ("scheduler", "accumulate")


@dataclass(frozen=True)
class Hooks:
    loss: Callable[..., Any] | None = None
    backward: Callable[..., Any] | None = None
    finish_gradients: Callable[..., Any] | None = None
    optimizer: Any = None
    step: Callable[..., Any] | None = None
    save: Callable[..., Any] | None = None
    load: Callable[..., Any] | None = None
    gather: Callable[..., Any] | None = None
    train_step: Callable[..., Any] | None = None
    rename: Callable[..., Any] | None = None


def read_hooks(given: Any) -> Hooks:
    """From a dict, or from the attributes of any object."""
    names = [field.name for field in fields(Hooks)]
    if given is None:
        return Hooks()
    if isinstance(given, Mapping):
        found, suspects = dict(given), list(given)
    else:
        found = {name: getattr(given, name) for name in names if hasattr(given, name)}
        # An object may have helpers of its own, so only a near miss is taken for a slip.
        public = [name for name in dir(given) if not name.startswith("_")]
        suspects = [name for name in public if get_close_matches(name, names, cutoff=0.85)]
        if not found and not suspects:
            raise CaseError(f"hooks= takes a dict or an object with any of {', '.join(names)}")
    for name in suspects:
        one_of("hook", name, names, CaseError)
    for name, hook in found.items():
        if hook is not None and not callable(hook):
            raise CaseError(f"the hook {name!r} must be a function, not {type(hook).__name__}")
    hooks = Hooks(**found)
    if bool(hooks.save) != bool(hooks.load):
        raise CaseError("the hooks 'save' and 'load' go together: give both or neither")
    parts = [name for name in ("loss", "backward", "finish_gradients", "step") if found.get(name)]
    if hooks.train_step and parts:
        raise CaseError(f"'train_step' is the whole step, so the hook {parts[0]!r} would never run")
    return hooks


def wanted(function: Callable[..., Any], offered: list[str]) -> list[tuple[str | None, str]]:
    """For each required argument: its keyword if it needs one, and which offer it gets.

    An argument that is named after an offer gets that one. The others get the rest, in order.
    """
    try:
        signature = inspect.signature(getattr(function, "forward", function))
    except ValueError:  # a builtin
        return [(None, offered[0])]
    arguments = [
        each
        for each in signature.parameters.values()
        if each.default is each.empty and each.kind != each.VAR_KEYWORD
    ]
    meanings = [_SYNONYMS.get(each.name, each.name) for each in arguments]
    if offered[0] == "output" and meanings[:1] == ["inputs"]:
        meanings[0] = "output"  # as in loss(inputs, targets)
    rest = [name for name in offered if name not in (*meanings, *_ONLY_BY_NAME)]
    plan: list[tuple[str | None, str]] = []
    for argument, meaning in zip(arguments, meanings, strict=True):
        if meaning not in offered and not rest:
            name = getattr(function, "__name__", type(function).__name__)
            raise CaseError(f"{name}{signature} can be given only {', '.join(offered)}")
        keyword = argument.name if argument.kind == argument.KEYWORD_ONLY else None
        plan.append((keyword, meaning if meaning in offered else rest.pop(0)))
    return plan


def call(function: Callable[..., Any], **offers: Any) -> Any:
    """Call it with as many of the offers as it asks for."""
    plan = wanted(function, list(offers))
    return function(
        *(offers[name] for keyword, name in plan if keyword is None),
        **{keyword: offers[name] for keyword, name in plan if keyword is not None},
    )


def asks_for(function: Callable[..., Any] | None, offer: str) -> bool:
    """For an offer that is given only by name."""
    if function is None:
        return False
    arguments = inspect.signature(function).parameters.values()
    return any(_SYNONYMS.get(a.name, a.name) == offer and a.default is a.empty for a in arguments)
