"""A launcher in a command: its own options, which end where the script's begin."""

import re
import shlex
import socket
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from parity.subjects.script.launchers.shell import Word

Edit = tuple[int, int, str]
"""A span of the command, and the text that takes its place."""


@dataclass(frozen=True)
class Here:
    """What a launcher has to know to start its ranks on this machine."""

    port: int
    gpus: int | None = None
    """How many ranks "one for each GPU" means, where there is no GPU to count."""


@dataclass(frozen=True)
class _Option:
    name: str
    value: str
    prefix: str
    """What comes before the value in its last word."""
    start: int
    """Where the word before it ends."""
    last: Word

    @property
    def end(self) -> int:
        return self.last.end


class Launcher(ABC):
    """Options are named without their first dashes, and with `_` for the others."""

    FLAGS: ClassVar[frozenset[str]]
    """The options that take no value."""
    ALIASES: ClassVar[dict[str, str]] = {}
    ABBREVIATED: ClassVar[frozenset[str]] = frozenset()
    """Options that are known by their beginning too, as far as they matter here."""

    def __init__(self, last: Word, rest: Sequence[Word]) -> None:
        """`last` ends the launcher's name."""
        self.edits: list[Edit] = []
        self.environment: dict[str, str] = {}
        self._after_name, self._options = last.end, list[_Option]()
        self.script = list(rest)
        """The program that it launches, with that one's arguments."""
        while self.script and re.match(r"--?\w", self.script[0].text):
            self._options.append(self._take_option())

    @abstractmethod
    def set_ranks(self, ranks: int) -> None:
        """So many in all, on this host alone."""

    @abstractmethod
    def has_other_hosts(self) -> bool: ...

    @abstractmethod
    def fit(self, here: Here) -> None:
        """Start as many ranks as on a machine with GPUs, and on a port that no other run has."""

    def has(self, *names: str) -> bool:
        return any(each.name in names for each in self._options)

    def value(self, name: str, default: str = "") -> str:
        return next((each.value for each in reversed(self._options) if each.name == name), default)

    def drop(self, *names: str) -> None:
        self.edits += [(each.start, each.end, "") for each in self._options if each.name in names]

    def put(self, option: str, value: str | int) -> None:
        """It keeps the spelling that the command has, if it has the option."""
        name, text = self._name_of(option), shlex.quote(str(value))
        found = [each for each in self._options if each.name == name]
        self.edits += [(each.last.start, each.end, each.prefix + text) for each in found]
        if not found:
            self.add(f"{option} {text}")

    def add(self, text: str) -> None:
        self.edits.append((self._after_name, self._after_name, f" {text}"))

    def _take_option(self) -> _Option:
        start = self._options[-1].end if self._options else self._after_name
        word = self.script.pop(0)
        spelled, attached = self._split(word.text)
        name = self._name_of(spelled)
        if attached is not None:
            return _Option(name, attached, word.text.removesuffix(attached), start, word)
        values = [self.script.pop(0) for _ in self.script[: self._count_values(name)]]
        return _Option(name, values[-1].text if values else "", "", start, (word, *values)[-1])

    def _split(self, word: str) -> tuple[str, str | None]:
        """As argparse does: `--name=value`, `-nvalue`, or a name alone."""
        found = re.fullmatch(r"(--?[\w-]+)=(.*)", word, re.DOTALL) or re.fullmatch(
            r"(-\w)(.+)", word
        )
        return (found[1], found[2]) if found else (word, None)

    def _count_values(self, name: str) -> int:
        """An option of a later release is taken for a flag if no value can follow it."""
        following = self.script[0].text if self.script else ""
        return int(name not in self.FLAGS and not re.match(r"--?[a-z]|.*\.py$", following))

    def _name_of(self, spelled: str) -> str:
        name = spelled.lstrip("-").replace("-", "_")
        if spelled.startswith("--") and name not in self.ABBREVIATED:
            longer = [each for each in self.ABBREVIATED if each.startswith(name)]
            name = longer[0] if len(longer) == 1 else name
        return self.ALIASES.get(name, name)


def is_local(host: str) -> bool:
    own = socket.gethostname()
    return host in ("localhost", "127.0.0.1", own, own.partition(".")[0])


def names_other_hosts(hostfile: str) -> bool:
    try:
        with open(hostfile, errors="replace") as file:
            hosts = re.findall(r"^\s*([\w.-]+)", file.read(), re.MULTILINE)
    except OSError:  # the launcher will say so, or do without it
        return False
    return not all(map(is_local, hosts))


def is_several(number: str) -> bool:
    return number.isdecimal() and int(number) > 1
