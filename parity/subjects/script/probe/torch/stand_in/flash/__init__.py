"""Stands in for the common calls of `flash_attn`, for a script that imports it."""

import functools
import importlib
import importlib.machinery
import sys
from types import FrameType, ModuleType
from typing import Any

from parity.subjects.script.probe.torch.stand_in import callers
from parity.subjects.script.probe.torch.stand_in.flash import (
    attention,
    norms,
    padding,
    rotary,
    transformers_private,
)
from parity.subjects.script.probe.torch.stand_in.machine import Machine
from parity.subjects.script.probe.torch.stand_in.patching import Function, after_import

_PACKAGE = "flash_attn"
_MODULES = {
    "flash_attn": attention,
    "flash_attn.flash_attn_interface": attention,
    "flash_attn.bert_padding": padding,
    "flash_attn.layers": None,
    "flash_attn.layers.rotary": rotary,
    "flash_attn.ops": None,
    "flash_attn.ops.triton": None,
    "flash_attn.ops.triton.layer_norm": norms,
}


def install(machine: Machine) -> None:
    sys.meta_path.insert(0, importer := _Importer(machine))
    after_import(
        transformers_private.MODELS,
        lambda module: transformers_private.when_asked_for(module, importer.provide),
    )


class _Importer:
    """Whoever only looks for the package does not find it, unless it is installed."""

    def __init__(self, machine: Machine) -> None:
        self._machine, self._is_wanted = machine, False

    def provide(self) -> None:
        self._is_wanted = True
        importlib.import_module(_PACKAGE)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _MODULES:
            return None
        if name == _PACKAGE and not self._is_wanted:
            is_installed = importlib.machinery.PathFinder.find_spec(name)
            if not (is_installed or _is_imported_by_the_script(sys._getframe(1))):
                return None
        return importlib.machinery.ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: Any) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        source = _MODULES[module.__name__]
        for name in source.__all__ if source else ():
            setattr(module, name, self._noting(getattr(source, name)))
        if module.__name__ == _PACKAGE:
            vars(module)["__version__"] = "2.8.3"

    def _noting(self, function: Function) -> Function:
        @functools.wraps(function)
        def noting(*args: Any, **kwargs: Any) -> Any:
            self._machine.note(_PACKAGE)
            return function(*args, **kwargs)

        return noting


def _is_imported_by_the_script(frame: FrameType) -> bool:
    """The frames of Python's own import, and of other finders, come first."""
    while frame.f_back and (
        callers.package_of(frame) in ("importlib", "_frozen_importlib")
        or frame.f_code.co_name == "find_spec"
    ):
        if frame.f_globals["__name__"] == "importlib.util":  # it only looks
            return False
        frame = frame.f_back
    return callers.is_the_script(frame)
