"""The words of a command and where each lies, so that one can change and the others stay."""

import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePath

ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_PIECE = r"""\\[^\n]|'[^']*'|"(?:\\.|[^"\\])*"|\$\((?:[^()]|\([^()]*\))*\)|`[^`]*`|[^\s;&|<>()\\]"""
_TOKEN = re.compile(rf"\\\n|#[^\n]*|(?P<word>(?:{_PIECE})+)|(?P<operator>[;&|<>()\n])", re.DOTALL)
_PLAINLY_QUOTED = re.compile(r"""'[^']*'|"[^"\\]*\"""")


@dataclass(frozen=True)
class Word:
    text: str
    """Without its quotes. Nothing in it is expanded."""
    start: int
    end: int

    @property
    def program(self) -> str:
        return PurePath(self.text).name


def as_text(words: Sequence[str]) -> str:
    """What followed `--`, for the shell. A single word is a whole command already."""
    return words[0] if len(words) == 1 else " ".join(map(_quoted, words))


def simple_commands(text: str, start: int = 0, end: int | None = None) -> Iterator[list[Word]]:
    """Those between the shell's operators, and those in the text of an `sh -c`."""
    words: list[Word] = []
    for token in _TOKEN.finditer(text, start, len(text) if end is None else end):
        if token["operator"]:
            yield words
            words = []
        elif token["word"] and _wants_text(words) and _PLAINLY_QUOTED.fullmatch(token[0]):
            yield from simple_commands(text, token.start() + 1, token.end() - 1)
        elif token["word"]:
            words.append(Word(_unquoted(token[0]), *token.span()))
    yield words


def _wants_text(words: Sequence[Word]) -> bool:
    if len(words) < 2 or words[-2].program not in ("sh", "bash", "dash", "zsh"):
        return False
    return bool(re.fullmatch(r"-[a-z]*c", words[-1].text))


def _quoted(word: str) -> str:
    """In quotes, the name of an assignment would be taken for a program."""
    name = ASSIGNMENT.match(word)
    return name[0] + shlex.quote(word[name.end() :]) if name else shlex.quote(word)


def _unquoted(word: str) -> str:
    try:
        return " ".join(shlex.split(word))
    except ValueError:  # the shell will say what is wrong with it
        return word
