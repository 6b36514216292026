"""Tells case files from other Python files without running them."""

import ast
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TypeGuard


def case_files(folder: Path) -> Iterator[Path]:
    """Names that begin with `_` are helpers."""
    for path in sorted(folder.glob("*")):
        if path.name.startswith((".", "_")):
            continue
        if path.is_dir() and not path.is_symlink() and not (path / "pyvenv.cfg").exists():
            yield from case_files(path)
        elif path.suffix == ".py" and declares_cases(path):
            yield path


def declares_cases(path: Path) -> bool:
    """Whether a file uses `parity.case` as it is imported, and not merely inside a test."""
    try:
        source = path.read_bytes().replace(b"\0", b"")  # UTF-16 then fails to import, visibly
    except OSError:
        return False
    if b"parity" not in source or b"case" not in source:
        return False
    try:
        body = ast.parse(source).body
    except (SyntaxError, ValueError):
        return bool(re.search(rb"@(\w+\.)?case\b", source))
    roots = [root for each in body for root in (each.decorator_list if _is_test(each) else [each])]
    nodes = [node for root in roots for node in ast.walk(root)]
    spellings = set()
    for node in nodes:
        if isinstance(node, ast.Import):
            spellings |= {f"{a.asname or a.name}.case" for a in node.names if a.name == "parity"}
        elif isinstance(node, ast.ImportFrom) and node.module == "parity":
            spellings |= {a.asname or "case" for a in node.names if a.name in ("case", "*")}
    return any(
        isinstance(node, ast.Attribute | ast.Name) and ast.unparse(node) in spellings
        for node in nodes
    )


def declares_tests(path: Path) -> bool:
    try:
        body = ast.parse(path.read_bytes()).body
    except (SyntaxError, ValueError):
        return False
    methods = [node for each in body if isinstance(each, ast.ClassDef) for node in each.body]
    return any(map(_is_test, [*body, *methods]))


def _is_test(node: ast.stmt) -> TypeGuard[ast.FunctionDef | ast.AsyncFunctionDef]:
    return isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name.startswith("test")
