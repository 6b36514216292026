"""Python runs this as it starts, in every process of a command under `parity script`.

It sets up the process for its private view of the files. Then it waits for the import of a
framework, and only then loads the probe: the standard library is all that is used before that.
"""

import builtins
import importlib.machinery
import importlib.util
import json
import os
import sys
from types import ModuleType
from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))
_ROOT = os.path.normpath(os.path.join(_HERE, "..", "..", ".."))
PACKAGE = "_parity_probe"
"""The name of the package `parity` in a script's process."""
_LEFT_EMPTY = ("subjects", "subjects.torch")
"""Packages whose `__init__` imports the rest of the harness, and all that it depends on."""
_OLDEST_PYTHON, _OLDEST_TORCH = (3, 10), (2, 4)
_SEEDED = {"random": "seed", "numpy.random": "seed", "torch": "manual_seed"}
_PROBED = ("torch", "keras", "torch.distributed.fsdp", "accelerate", "jax", "optax", "equinox")
_for_files: "dict[str, Any]" = {}
"""By module: what the run's private view of the files does once that is imported."""
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),  # a batch script has no step, and is one process
)


def launched_as() -> "tuple[int, int] | None":
    """The rank and the world size, if a launcher has set them.

    What launched `parity` itself did not launch the reference.
    """
    orders = json.loads(os.environ.get("PARITY_SCRIPT", "{}"))
    inherited = orders.get("inherited", "").split() if orders.get("reference") else []
    return next((place for said, place in launchers().items() if said not in inherited), None)


def launchers() -> "dict[str, tuple[int, int]]":
    """What each has set in the environment: as text such as `RANK=0/2`, and as numbers."""
    found = {}
    for names in _LAUNCHERS:
        rank, size = (os.environ.get(name, "") for name in names)
        if rank.isdecimal() and size.isdecimal() and int(rank) < int(size):
            found[f"{names[0]}={rank}/{size}"] = int(rank), int(size)
    return found


def _seed() -> int:
    """A generator is seeded as it is imported, so the script's own seed comes later and wins."""
    orders, rank = json.loads(os.environ["PARITY_SCRIPT"]), (launched_as() or (0,))[0]
    if processes := sys.modules.get("multiprocessing.process"):
        kind, _, number = processes.current_process().name.partition("-")
        rank = int(number) - 1 if kind == "SpawnProcess" and number.isdecimal() else rank
    return int(orders["seed"] + rank) % 2**32


def _imported(module: ModuleType) -> None:
    if module.__name__ in _for_files:
        _for_files[module.__name__](module)
    if module.__name__ in _SEEDED:
        getattr(module, _SEEDED[module.__name__])(_seed())
    if module.__name__ in _PROBED:
        _probe(module).imported(module)


def _probe(framework: ModuleType) -> Any:
    """Of the harness that started the command, whatever is installed in this environment."""
    if sys.version_info < _OLDEST_PYTHON:
        _refuse("Python", _OLDEST_PYTHON, sys.version.split()[0])
    if framework.__name__ == "torch":
        release = tuple(int(each) for each in framework.__version__.split(".")[:2])
        if release < _OLDEST_TORCH:
            _refuse("torch", _OLDEST_TORCH, framework.__version__)
    return importlib.import_module(f"{PACKAGE}.subjects.script.probe")


def _refuse(name: str, oldest: "tuple[int, int]", found: str) -> None:
    needed = f"{name} {oldest[0]}.{oldest[1]} or later"
    sys.stderr.write(f"RuntimeError: parity needs {needed}, and {sys.executable} has {found}\n")
    os._exit(1)  # the script might catch an exception, and go on unwatched


class _OwnPackage:
    """Finds the harness as `PACKAGE`, so that the script may have a `parity` of its own."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        top, *rest = name.split(".")
        if top != PACKAGE:
            return None
        place = os.path.join(_ROOT, *rest)
        files = (os.path.join(place, "__init__.py"), f"{place}.py")
        if not (file := next(filter(os.path.exists, files), None)):
            return None
        return importlib.util.spec_from_file_location(name, file, loader=_OwnLoader(name, file))


class _OwnLoader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        if module.__name__.partition(".")[2] not in _LEFT_EMPTY:
            vars(module)["__builtins__"] = {**vars(builtins), "__import__": _import_own}
            super().exec_module(module)


def _import_own(name: str, *args: Any, **kwargs: Any) -> ModuleType:
    """What an `import` statement in one of the harness's modules calls."""
    top, dot, rest = name.partition(".")
    return builtins.__import__(PACKAGE + dot + rest if top == "parity" else name, *args, **kwargs)


def _load(spec: Any) -> Any:
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _enter_private_files() -> None:
    """Python would report a failure here and go on, with the user's files unguarded."""
    package = os.path.join(os.path.dirname(_HERE), "files", "inside", "__init__.py")
    try:
        inside = _load(importlib.util.spec_from_file_location("_parity_files", package))
        _for_files.update(inside.install())
    except Exception as error:
        sys.stderr.write(f"parity: can't run under {sys.executable}: {error!r}\n")
        os._exit(1)


class _AfterImport:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _SEEDED and name not in _PROBED and name not in _for_files:
            return None
        finders = [each for each in sys.meta_path if each is not self]
        found = (f.find_spec(name, path, target) for f in finders if hasattr(f, "find_spec"))
        spec: Any = next(filter(None, found), None)
        if spec and spec.loader:
            run = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                run(module)
                if module.__name__ == name:
                    _imported(module)

            spec.loader.exec_module = exec_module
        return spec


def _run_the_one_that_this_hides() -> None:
    others = [each for each in sys.path if os.path.abspath(each) != _HERE]
    if spec := importlib.machinery.PathFinder.find_spec("sitecustomize", others):
        _load(spec)


if __name__ == "sitecustomize":
    if "PARITY_SCRIPT" in os.environ:
        _enter_private_files()
        sys.meta_path[:0] = _AfterImport(), _OwnPackage()
        if "random" in sys.modules:
            _imported(sys.modules["random"])
    _run_the_one_that_this_hides()
