"""Patterns of a sharding plan that match nothing."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from warnings import WarningMessage

from parity.subjects import TorchModule
from parity.torch_modules.survey import Survey

_UNRESOLVED = re.compile(r"Parallelize plan key '(.*?)' could not be resolved")


def on_plan(
    subject: TorchModule, survey: Survey, warned: Iterable[WarningMessage]
) -> tuple[list[str], list[str]]:
    """What fails `placement`, and notes."""
    problems = [
        f"the pattern {pattern!r} of split= matches no parameter"
        for pattern in _patterns(subject)
        if not any(fnmatchcase(name, pattern) for name in survey.parameters)
    ]
    notes = []
    modules = [f".{name}" for name, _ in subject.module.named_modules(remove_duplicate=False)]
    for message in dict.fromkeys(str(each.message) for each in warned):
        # torch warns of the rest of a key wherever it stops matching, even if it matches elsewhere.
        if not (match := _UNRESOLVED.match(message)):
            notes.append(f"parallelize warned: {message.strip().partition(chr(10))[0]}")
        elif not any(fnmatchcase(name, f"*.{match[1]}") for name in modules):
            problems.append(f"{match[1]!r} in the plan of parallelize_module matches no module")
    return list(dict.fromkeys(problems)), notes


def meant_split(subject: TorchModule, name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in _patterns(subject))


def _patterns(subject: TorchModule) -> Iterable[str]:
    return [subject.split] if isinstance(subject.split, str) else subject.split
