"""Writes api.md from the docstrings of the public names: `python docs/make_api.py`.

It reads the source and imports nothing, so it needs no framework.
"""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGES = ("parity", "tensor_parallel_keras")
METHODS = ("TorchModule.from_transformers",)


def tree_of(module):
    path = ROOT.joinpath(*module.split("."))
    return ast.parse(
        (path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text()
    )


def definition(module, name):
    """The last, since overloads come before it."""
    nodes = list(ast.walk(tree := tree_of(module)))
    if own := [each for each in tree.body if getattr(each, "name", None) == name]:
        return own[-1]
    imports = (each for each in nodes if isinstance(each, ast.ImportFrom))
    found, alias = next((i, a) for i in imports for a in i.names if (a.asname or a.name) == name)
    return definition(found.module, alias.name)


def signature(node):
    if isinstance(node, ast.ClassDef):
        init = [each for each in node.body if getattr(each, "name", "") == "__init__"]
        if init:
            return signature(init[0])
        fields = [each for each in node.body if isinstance(each, ast.AnnAssign)]
        own = [each for each in fields if "ClassVar" not in ast.unparse(each.annotation)]
        return ", ".join(f.target.id + (f"={ast.unparse(f.value)}" if f.value else "") for f in own)
    for each in ast.walk(node.args):
        if isinstance(each, ast.arg):
            each.annotation = None
    return re.sub(r"^(self|cls)(, |$)", "", ast.unparse(node.args))


def markdown(docstring):
    """Each entry of a section such as `Args:` becomes an item of a list."""
    text = re.sub(r"^([A-Z]\w+):$", r"*\1*\n", docstring, flags=re.MULTILINE)
    text = re.sub(r"^    (\*{0,2}\w+): ", r"- `\1`: ", text, flags=re.MULTILINE)
    return re.sub(r"^ {8}", "  ", text, flags=re.MULTILINE)


def entry(name, node, level):
    arguments = signature(node)
    call = f"`{name}({arguments})`\n\n" if arguments else ""
    yield f"{'#' * level} {name}\n\n{call}{markdown(ast.get_docstring(node))}\n"
    for each in node.body if isinstance(node, ast.ClassDef) else ():
        if isinstance(each, ast.FunctionDef) and f"{node.name}.{each.name}" in METHODS:
            yield from entry(f"{node.name}.{each.name}", each, level + 1)


def page():
    parts = ["# API reference\n\nMade from the docstrings by `docs/make_api.py`.\n"]
    for package in PACKAGES:
        parts.append(f"## `{package}`\n")
        assigned = (each for each in tree_of(package).body if isinstance(each, ast.Assign))
        names = next(each.value for each in assigned if each.targets[0].id == "__all__")
        for name in ast.literal_eval(names):
            parts += entry(name, definition(package, name), 3)
    return "\n".join(parts)


if __name__ == "__main__":
    (ROOT / "docs" / "api.md").write_text(page())
