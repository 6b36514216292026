"""Tells the cases that return a `parity.Script`, before jobs are planned for them.

Such a case is one job, and not one for each backend and world size. Building every case to find
out would build every model, so only a function whose code leads to `Script` is called.
"""

import contextlib
import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from types import CodeType
from typing import Any

from parity.core.axes import BACKENDS, SCRIPT_ENGINE
from parity.core.cases import Options
from parity.core.credentials.hiding import Credentials
from parity.core.errors import UsageError
from parity.processes.modules import is_users
from parity.subjects import Script

_IMPORTS_A_FRAMEWORK = re.compile(
    rf"^(import|from) ({'|'.join(['keras', *BACKENDS])})".encode(), re.MULTILINE
)


def may_need_no_framework(path: Path) -> bool:
    """Whether it is worth listing a case file in a worker that has none."""
    text = path.read_bytes()
    return bool(re.search(rb"\b[Ss]cript\b", text)) and not _IMPORTS_A_FRAMEWORK.search(text)


def is_script(options: Options) -> bool:
    return SCRIPT_ENGINE in options.engines


def credentials_if_script(
    function: Callable[..., Any], arguments: Mapping[str, Any], options: Options
) -> Credentials | None:
    """Those of the case's commands, to keep out of its name. None if it is no script."""
    if not (is_script(options) or _leads_to_script(function, {})):
        return None
    texts = [each for each in arguments.values() if isinstance(each, str)]
    try:
        built = function(**arguments)
    except KeyboardInterrupt:
        raise
    except BaseException:  # its job will raise it again, and report it; pytest's skip is one
        return Credentials(texts)
    if isinstance(built, Script):
        texts += built.texts
    return Credentials(texts) if isinstance(built, Script) or is_script(options) else None


def for_a_script(name: str, options: Options) -> Options:
    """Raises `UsageError` if the case has an option that a script would ignore."""
    given = {
        "backend": options.backends,
        "engine": set(options.engines) - {SCRIPT_ENGINE},
        "world_size or mesh": options.meshes,
        "ignore": options.ignore,
    }
    if idle := next((each for each, value in given.items() if value), None):
        raise UsageError(f"case {name}: a parity.Script takes no {idle} from @parity.case")
    return replace(options, engines=(SCRIPT_ENGINE,))


def _leads_to_script(value: object, seen: dict[int, object]) -> bool:
    """Through the user's own functions and modules, and their lists and dicts."""
    if value is Script or isinstance(value, Script):
        return True
    if id(value) in seen:
        return False
    seen[id(value)] = value
    if inspect.isfunction(value) and is_users(value.__code__.co_filename):
        names = set(_names_in(value.__code__))
        used = [value.__globals__[name] for name in names if name in value.__globals__]
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # it has no value yet
                used.append(cell.cell_contents)
        modules = [vars(each) for each in used if inspect.ismodule(each)]
        used += [each[name] for each in modules for name in names if name in each]
        examples = getattr(getattr(value, "parity_case", None), "examples", ())
        reached = [*used, value.__defaults__, examples]
        return "Script" in names or _leads_to_script(reached, seen)
    if type(value) in (dict, list, tuple):
        items: Any = value.values() if isinstance(value, dict) else value
        return any(_leads_to_script(each, seen) for each in items)
    return False


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)
