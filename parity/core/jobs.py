"""A job: plain data that says what to build and how to run it."""

import os
import shlex
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from parity.core import axes
from parity.core.cases import Options
from parity.core.mesh import DEFAULT_MESH, Mesh
from parity.core.records import Status
from parity.core.results import Result

_SELFTEST = Path(__file__).parents[1] / "selftest" / "cases.py"


@dataclass(frozen=True)
class Source:
    """Where a subject comes from."""

    kind: Literal["function", "keras", "hub", "pickle"]
    location: str = ""
    """An absolute path, or hf://owner/name."""
    function: str = ""
    example: int | None = None
    """The pinned example that gives the arguments. They stay in the file: any object may be one."""
    arguments: Mapping[str, Any] = field(default_factory=dict)
    payload: bytes = field(default=b"", repr=False)
    safe_mode: bool = True
    own_plan: bool = False
    """Of a model on the hub: it comes from transformers if it has a tensor-parallel plan there."""
    layers: int | None = None
    """Of a model on the hub: how many of its blocks to keep."""


@dataclass(frozen=True)
class Case:
    """One subject: a case function with its arguments, a saved model, or what `check` was given."""

    file: str
    """As it stands in ids; empty for a subject that has no case file."""
    name: str
    label: str
    """The name with its arguments, such as `dense[units=13]`."""
    op: str
    source: Source
    options: Options = field(default_factory=Options)

    @property
    def id(self) -> str:
        return f"{self.file}::{self.label}" if self.file else self.label


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """What all jobs of a run have in common. Each is named as its flag is."""

    seed: int = 0
    steps: int = 2
    accumulate: int = 1
    """The candidate's batch goes through in so many micro-batches, and the reference's in one."""
    device: str = "cpu"
    tf32: bool = False
    atol: float | None = None
    rtol: float | None = None
    data: Path | None = None
    layout: Path | None = None
    reference_backend: str = "jax"

    def run_options(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(RunOptions)}


@dataclass(frozen=True)
class Job(RunOptions):
    case: Case
    backend: str
    engine: str = "tensor-parallel"
    """As `--engine` takes it."""
    mesh: Mesh = DEFAULT_MESH
    dtype: str = "float32"
    optimizer: str = "sgd"
    mode: str = "auto"
    checkpoint: bool = True
    must_split: bool = True
    """False where a profile chose the world size: if nothing divides by it, the job is a skip."""
    engine_name: str = ""
    """What an engine that is given by its file or module calls itself."""
    own_engine: bool = False
    """The subject brings its own candidate, and `engine` is only a label."""

    @property
    def world_size(self) -> int:
        return self.mesh.size

    @property
    def is_script(self) -> bool:
        return self.engine == axes.SCRIPT_ENGINE

    @property
    def id(self) -> str:
        if self.is_script:  # its commands decide the axes
            return f"{self.case.id}-{self.engine}"
        engine = self.engine_name or self.engine
        values = (self.backend, engine, self.mesh, self.dtype, self.optimizer, self.mode)
        return "-".join(map(str, (self.case.id, *values)))

    def seed_for(self, purpose: str) -> int:
        """A seed that depends on nothing but the run's seed and the case."""
        return zlib.crc32(f"{self.seed} {self.case.name} {purpose}".encode(errors="replace"))

    def result(self, status: Status, **fields: Any) -> Result:
        names = ("backend", "world_size", "dtype", "optimizer", "mode", "seed", "steps")
        return Result(
            id=self.id,
            op=self.case.op,
            case=self.case.name,
            engine=self.engine_name or self.engine,
            mesh=self.mesh.sizes,
            accumulate=self.accumulate,
            device=self.device,
            tf32=self.tf32,
            status=status,
            reproduce=self.command(),
            **{name: getattr(self, name) for name in names},
            **fields,
        )

    def command(self) -> str:
        """The command that reruns this job alone; empty if its subject is in no file."""
        source = self.case.source
        if not source.location:
            return ""
        target = source.location if source.kind == "hub" else _short(source.location)
        flags: dict[str, object] = {}
        if source.function:
            target += f":{source.function}"
        if source.kind == "function":
            flags["case"] = self.case.label
        flags["layers"] = source.layers
        engine = _short(self.engine) if os.path.isabs(self.engine) else self.engine
        flags |= {
            "backend": self.backend,
            "engine": None if self.own_engine else engine,
            "mesh" if self.mesh.names else "world-size": self.mesh,
            "dtype": self.dtype,
            "optimizer": self.optimizer if self.optimizer in axes.OPTIMIZERS else None,
        }
        if self.is_script:
            flags = {"case": flags.get("case")}
        for name, value in {"mode": self.mode, **self.run_options()}.items():
            if name != "tf32" and value != getattr(Job, name):
                flags[name.replace("_", "-")] = _short(value) if isinstance(value, Path) else value
        words = ["parity", "run", target]
        if self._is_selftests(flags):
            # Its case file lies wherever the package is installed. A bare name starts other ids.
            bare = self.case.label == self.case.name
            words = ["parity", "selftest", "-k", self.case.label + f"-{self.backend}" * bare]
            flags = {name: flags.get(name) for name in ("backend", "dtype", "seed")}
        for name, value in flags.items():
            if value is not None:
                words += [f"--{name}", str(value)]
        words += ["--tf32"] * self.tf32
        return shlex.join(words + ([] if source.safe_mode else ["--unsafe"]))

    def _is_selftests(self, flags: Mapping[str, object]) -> bool:
        """Whether `parity selftest` has this very job, given the flags of `parity run` for it."""
        options = self.case.options
        usual = {"case", "backend", "engine", "mesh", "world-size", "dtype", "optimizer", "seed"}
        return (
            Path(self.case.source.location) == _SELFTEST
            and all(name in usual or value is None for name, value in flags.items())
            and not self.tf32
            and self.mesh in (options.meshes or (DEFAULT_MESH,))
            and flags["optimizer"] in (None, Job.optimizer)
        )


def _short(path: str | Path) -> str:
    """Relative where it is below the working folder, and never mistaken for an option."""
    text = os.path.relpath(path) if Path(path).is_relative_to(Path.cwd()) else str(path)
    return f"./{text}" if text.startswith("-") else text
