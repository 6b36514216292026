"""Finds the moment at which a script has imported its libraries, and has run nothing of its own."""

import ast
import builtins
import importlib.util
import inspect
import itertools
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any


def after_the_libraries(then: Callable[[], None]) -> bool:
    """False, and nothing is called, unless the main script is amid a run of such imports."""
    script = vars(sys.modules["__main__"])
    frames = [each for each, _ in traceback.walk_stack(None) if each.f_globals is script]
    if len(frames) != 1 or not (last := _last_of_the_run(frames[0])):
        return False
    plain = builtins.__import__
    wanted = last.names[-1].name if isinstance(last, ast.Import) else last.module

    def importing(name: str, *args: Any, **kwargs: Any) -> Any:
        module = plain(name, *args, **kwargs)
        if name == wanted and sys._getframe(1) is frames[0] and frames[0].f_lineno >= last.lineno:
            if builtins.__import__ is importing:
                builtins.__import__ = plain
            then()
        return module

    builtins.__import__ = importing
    return True


def _last_of_the_run(frame: FrameType) -> ast.Import | ast.ImportFrom | None:
    """None if that is the statement that is under way."""
    try:
        body = ast.parse(inspect.getsource(sys.modules["__main__"])).body
    except (OSError, TypeError):  # as under `python -c`
        return None
    rest = (each for each in body if (each.end_lineno or 0) >= frame.f_lineno)
    run = list(itertools.takewhile(_imports_libraries, rest))
    last = run[-1] if run and run[-1].lineno > frame.f_lineno else None
    return last if isinstance(last, ast.Import | ast.ImportFrom) else None


def _imports_libraries(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.ImportFrom):
        return not statement.level and _is_a_library(statement.module or "")
    return isinstance(statement, ast.Import) and all(_is_a_library(n.name) for n in statement.names)


def _is_a_library(name: str) -> bool:
    top = name.partition(".")[0]
    module = sys.modules.get(top)
    spec = getattr(module, "__spec__", None) if module else importlib.util.find_spec(top)
    folders = Path(spec.origin or "").parts if spec else ()
    return top in sys.stdlib_module_names or not {"site-packages", "dist-packages"}.isdisjoint(
        folders
    )
