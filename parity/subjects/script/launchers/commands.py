"""Finds the launchers in a command, and gives the command with their options changed."""

import re
from collections.abc import Sequence

from parity.subjects.script.launchers.accelerate import Accelerate
from parity.subjects.script.launchers.deepspeed import DeepSpeed
from parity.subjects.script.launchers.launcher import Here, Launcher
from parity.subjects.script.launchers.mpirun import Mpirun
from parity.subjects.script.launchers.shell import ASSIGNMENT, Word, simple_commands
from parity.subjects.script.launchers.torchrun import Torchrun

_PROGRAMS: dict[str, type[Launcher]] = {
    "torchrun": Torchrun,
    "accelerate launch": Accelerate,
    "accelerate-launch": Accelerate,
    "deepspeed": DeepSpeed,
    "ds": DeepSpeed,
    **dict.fromkeys(["mpirun", "mpiexec", "orterun", "prterun"], Mpirun),
}
_MODULES: dict[str, type[Launcher]] = {
    "torch.distributed.run": Torchrun,
    "torch.distributed.launch": Torchrun,
    "accelerate.commands.launch": Accelerate,
    "accelerate.commands.accelerate_cli launch": Accelerate,
    "deepspeed.launcher.runner": DeepSpeed,
}
_BEFORE_A_PROGRAM = re.compile(
    r"env|exec|command|time|timeout|nice|ionice|nohup|stdbuf|taskset|numactl|xvfb-run|run|tool"
    r"|uvx?|pipx|poetry|pixi|pdm|hatch|rye|pipenv|conda|(micro)?mamba|\d[\w.,-]*|then|do|\{"
)
"""Programs that run another one, and words of theirs."""
_NAMES_A_PACKAGE = re.compile(r"-[nepw]|--(with|from|extra|group|package|name|env(ironment)?)")
_PYTHON = re.compile(r"python[\d.]*|\$\{?PYTHON\w*\}?")


def on_ranks(command: str, ranks: int) -> str:
    """On this host alone. A command that names no launcher stays as it is."""
    launchers = _launchers_in(command)
    for each in launchers:
        each.set_ranks(ranks)
    return _edited(command, launchers)


def has_launcher(command: str) -> bool:
    return bool(_launchers_in(command))


def has_other_hosts(command: str) -> bool:
    return any(each.has_other_hosts() for each in _launchers_in(command))


def fitted(command: str, here: Here) -> tuple[str, dict[str, str]]:
    """The command as it is run, and what it needs in its environment."""
    launchers = _launchers_in(command)
    # torchrun takes its defaults from the environment, so this reaches one in a shell script too.
    environment = {"PET_MASTER_PORT": str(here.port)}
    for each in launchers:
        each.fit(here)
        environment |= each.environment
    return _edited(command, launchers), environment


def _edited(command: str, launchers: Sequence[Launcher]) -> str:
    edits = [edit for each in launchers for edit in each.edits]
    for start, end, text in sorted(edits, reverse=True):
        command = command[:start] + text + command[end:]
    return command


def _launchers_in(command: str) -> list[Launcher]:
    return list(filter(None, map(_launcher_of, simple_commands(command))))


def _launcher_of(words: Sequence[Word]) -> Launcher | None:
    """Only the program counts, so that no argument of a script is taken for a launcher."""
    for at, word in enumerate(words):
        before = words[at - 1].text if at else ""
        if ASSIGNMENT.match(word.text) or _NAMES_A_PACKAGE.fullmatch(before):
            continue
        if word.text == "-m":  # as in `uv run -m`
            return _of_python(words[at:])
        if _PYTHON.fullmatch(word.program):
            return _of_python(words[at + 1 :])
        if launcher := _named(re.sub(r"^(mpi\w+)\.\w+$", r"\1", word.program), words[at:]):
            return launcher
        may_be_a_value = re.fullmatch(r"--?\w[\w-]*", before) and not word.text.endswith(".py")
        if not (
            word.text[:1] == "-" or may_be_a_value or _BEFORE_A_PROGRAM.fullmatch(word.program)
        ):
            break
    return None


def _of_python(words: Sequence[Word]) -> Launcher | None:
    """`words` follow the interpreter's name."""
    while words and words[0].text.startswith("-"):
        if found := re.fullmatch(r"-[BEIOPSbdqsuv]*m(.*)", words[0].text):
            words = words if found[1] else words[1:]
            return _named(found[1] or words[0].text, words, _MODULES) if words else None
        words = words[2:] if words[0].text in ("-W", "-X") else words[1:]
    return _named(words[0].program, words) if words else None


def _named(
    name: str, words: Sequence[Word], known: dict[str, type[Launcher]] = _PROGRAMS
) -> Launcher | None:
    """`name` is what the first of the words stands for."""
    if kind := known.get(name):
        return kind(words[0], words[1:])
    if words[1:] and (kind := known.get(f"{name} {words[1].text}")):
        return kind(words[1], words[2:])
    return None
