"""Notes what a script runs through `torch.compile`, and may run that as it is written."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from parity.subjects.script.probe.torch import compiler_private as compiler

_NO_EFFECT_ON_RESULTS = ("fullgraph", "dynamic", "name")


class Compiled:
    def __init__(self) -> None:
        self.asked: set[str] = set()
        """What has been called, each with the compiler's options."""
        self.is_off = False

    def install(self) -> None:
        plain = torch.compile

        @functools.wraps(plain)
        def compile(model: Any = None, **options: Any) -> Any:
            result = plain(model, **options)  # as a decorator, that comes back here
            caller = str(sys._getframe(1).f_globals.get("__name__"))
            # Such operators as `flex_attention` and `cond` need the compiler, whatever it is told.
            is_torchs_own = caller.startswith("torch.") and caller != nn.Module.__module__
            if model is None or isinstance(model, type) or result is model or is_torchs_own:
                return result
            if not isinstance(result, nn.Module):
                return self._watched(result, model, options)
            result.forward = self._watched(result.forward, model, options)
            return result

        torch.compile = compile

    def _watched(self, compiled: Callable[..., Any], own: Any, options: dict[str, Any]) -> Any:
        text = _described(own, options)

        @compiler.not_compiled_alone
        def run(*args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling():
                self.asked.add(text)
            return (own if self.is_off else compiled)(*args, **kwargs)

        return functools.wraps(compiled)(run)


def _described(own: Any, options: dict[str, Any]) -> str:
    """Which modules they are is left out, since sharding wraps them and cuts them up."""
    is_module = isinstance(getattr(own, "__self__", own), nn.Module)
    name = "a module" if is_module else getattr(own, "__name__", type(own).__name__)
    backend = options.get("backend") or "inductor"
    others = (
        f"{key}={value}"
        for key, value in sorted(options.items())
        if value and value != "default" and key not in ("backend", *_NO_EFFECT_ON_RESULTS)
    )
    backend = backend if isinstance(backend, str) else getattr(backend, "__name__", "a backend")
    return " ".join([f"{name} with {backend}", *others])
