"""What a run was asked for, whether by flags, by pytest's options or by `check`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from parity.core import axes
from parity.core.errors import UsageError
from parity.core.jobs import RunOptions
from parity.core.mesh import Mesh
from parity.subjects.keras.registry import engine_named

PROFILES = ("quick", "full")


@dataclass(frozen=True)
class Settings(RunOptions):
    """An empty axis is left to the profile."""

    backend: tuple[str, ...] = ()
    engine: tuple[str, ...] = ()
    mesh: tuple[Mesh, ...] = ()
    dtype: tuple[str, ...] = ()
    optimizer: tuple[str, ...] = ()
    mode: tuple[str, ...] = ()
    profile: str = "quick"
    layers: int | None = None

    @classmethod
    def from_flags(cls, flags: Mapping[str, Any]) -> Self:
        """As the user typed them, for the command line or for pytest."""
        lists = {"backend", "engine", "dtype", "optimizer", "mode"}
        values = {**flags, **{name: comma_list(flags[name]) for name in lists & flags.keys()}}
        values["mesh"] = meshes(values.pop("world_size", None), flags.get("mesh", ()))
        values |= {name: flags[name].absolute() for name in ("data", "layout") if flags.get(name)}
        return cls(**values)

    def __post_init__(self) -> None:
        for axis, values, valid in [
            ("backend", (*self.backend, self.reference_backend), axes.BACKENDS),
            ("dtype", self.dtype, axes.DTYPES),
            ("optimizer", self.optimizer, axes.OPTIMIZERS),
            ("mode", self.mode, axes.MODES),
            ("device", (self.device,), axes.DEVICES),
            ("profile", (self.profile,), PROFILES),
        ]:
            for value in values:
                axes.one_of(axis, value, valid)
        if self.tf32 and self.device != "cuda":
            raise UsageError("TF32 is a mode of the device cuda")
        for name in self.engine:
            engine_named(name)
        axes.within("the number of steps", self.steps, 1, axes.MAX_STEPS)
        axes.within("the number of micro-batches", self.accumulate, 1, axes.MAX_MICRO_BATCHES)
        if self.layers is not None:
            axes.within("the number of layers", self.layers, 1, 1000)
        axes.within("the seed", self.seed, 0, 2**63)
        for name, limit in (("atol", self.atol), ("rtol", self.rtol)):
            if limit is not None and not 0 <= limit < math.inf:
                raise UsageError(f"{name} must be a finite number, 0 or more, not {limit}")
        for backend in self.backend:
            if backend not in axes.installed_backends():
                raise UsageError(axes.not_installed(backend))
        self._check_files()

    @property
    def backends(self) -> tuple[str, ...]:
        if not (backends := self.backend or axes.installed_backends()):
            extras = ", ".join(f"keras-parity[{name}]" for name in (*axes.BACKENDS, "all"))
            raise UsageError(f"no backend is installed: install one of {extras}")
        return backends

    @property
    def first_backend(self) -> str | None:
        """None if none is installed. Scripts need none."""
        return next(iter(self.backend or axes.installed_backends()), None)

    def _check_files(self) -> None:
        from parity.core.files.data import read_data
        from parity.core.files.layout import read_layout

        if self.data:
            read_data(self.data)
        if self.layout:
            read_layout(self.layout)


def comma_list(text: str | None) -> tuple[str, ...]:
    if text is None:
        return ()
    if not (values := tuple(dict.fromkeys(filter(None, map(str.strip, text.split(",")))))):
        raise UsageError(f"{text!r} is an empty list")
    return values


def meshes(world_sizes: str | None, named: Sequence[str]) -> tuple[Mesh, ...]:
    """From `--world-size` and each `--mesh`."""
    words = comma_list(world_sizes)
    try:
        sizes = list(map(int, words))
    except ValueError:
        raise UsageError(f"{world_sizes!r} is not a list of whole numbers, such as 2,4") from None
    return tuple(dict.fromkeys([*map(Mesh.of_size, sizes), *map(Mesh.named, named)]))
