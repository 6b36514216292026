"""What the user asked `parity script` for."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from parity.core.credentials.hiding import Credentials
from parity.core.mesh import Mesh
from parity.subjects.script.files.choosing import Files
from parity.subjects.script.launchers.shell import as_text


@dataclass(frozen=True)
class Script:
    reference: str
    candidate: str | Path
    """A command for the shell, or a folder that `--record` has written."""
    steps: int | None = None
    """None takes two, and more until every weight has been trained."""
    timeout: float = 300.0
    """For each run."""
    seed: int = 0
    mesh: Mesh | None = None
    layout: Mapping[str, Sequence[str | None]] = field(default_factory=dict)
    layout_file: Path | None = None
    atol: float | None = None
    rtol: float | None = None
    files: Files = field(default_factory=Files)
    dtype: str | None = None
    """A precision, narrower than the reference's, that the candidate is meant to have."""
    device: str = "auto"
    same_data: bool = False
    """The reference must draw the candidate's rows by itself, and is not fed them."""
    typed: tuple[str, ...] = ()
    """The candidate's words, if they followed `--`."""
    is_derived: bool = False
    """The reference is the candidate's command on one rank."""
    world_size: int | None = None
    """How many CPU devices jax has in the candidate."""
    then: str | None = None
    """A command that resumes the candidate, once that has run to its end."""
    metrics: Mapping[str, str] = field(default_factory=dict)
    """By name: a regex whose group is a number that both commands print."""

    def jax_devices(self, is_reference: bool) -> int:
        """0 leaves it to the command."""
        if not (self.world_size or self.is_derived):
            return 0
        return 1 if is_reference else self.world_size or 2

    @property
    def name(self) -> str:
        """Of the script's file, if the command has one."""
        files = [each for each in self.reference.split() if each.strip("'\"").endswith(".py")]
        return Path(files[0].strip("'\"")).name if files else "script"

    @property
    def stated_dtype(self) -> str | None:
        """The float type whose rounding `dtype` allows. int8 has as many digits as bfloat16."""
        return "bfloat16" if self.dtype == "int8" else self.dtype

    @property
    def is_fixed(self) -> bool:
        """Its tolerances are given."""
        return self.atol is not None or self.rtol is not None

    def command(self) -> str:
        plain = Script(self.reference, self.candidate)
        words = [] if self.is_derived else ["--reference", self.reference]
        words += [] if self.typed else ["--candidate", str(self.candidate)]
        for name in ("steps", "timeout", "seed", "mesh", "layout_file", "atol", "rtol", "dtype"):
            if (value := getattr(self, name)) != getattr(plain, name):
                words += [f"--{name.removesuffix('_file')}", str(value)]
        if self.then:
            words += ["--then", self.then]
        for name, pattern in self.metrics.items():
            words += ["--metric", f"{name}={pattern}"]
        if self.world_size:
            words += ["--world-size", str(self.world_size)]
        if self.device != plain.device:
            words += ["--device", self.device]
        if self.same_data:
            words.append("--same-data")
        if self.files.way != plain.files.way:
            words += ["--files", self.files.way]
        for folder in self.files.writable:
            words += ["--writable", str(folder)]
        if self.typed:
            text = as_text(self.typed)
            # A credential is found by the words around it, and its variable needs a shell.
            words += ["--", *(self.typed if Credentials().in_command(text) == text else [text])]
        return shlex.join(["parity", "script", *words])
