"""Writes a failing job as a case file that stands alone."""

import ast
import re
import textwrap
import tokenize
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from parity.core.jobs import Job
from parity.core.results import Result


@dataclass(frozen=True)
class _Statement:
    node: ast.stmt
    text: str

    @property
    def defines(self) -> set[str]:
        node = self.node
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            return {node.name}
        if isinstance(node, ast.Import | ast.ImportFrom):
            return {(each.asname or each.name).partition(".")[0] for each in node.names}
        if isinstance(node, ast.Assign | ast.AnnAssign):
            names = (each for each in ast.walk(node) if isinstance(each, ast.Name))
            return {each.id for each in names if isinstance(each.ctx, ast.Store)}
        return set()

    @property
    def uses(self) -> set[str]:
        return {each.id for each in ast.walk(ast.parse(self.text)) if isinstance(each, ast.Name)}


def case_file(job: Job, result: Result) -> str:
    """The case's function with what it needs of its file, and a case that pins the arguments."""
    source, options, name = job.case.source, job.case.options, job.case.name
    statements = list(_statements(Path(source.location), set()))
    # What defines no name is there for its effect.
    kept = [each for each in statements if not each.defines]
    needed = {name}.union(*(each.uses for each in kept))
    while more := [each for each in statements if each not in kept and each.defines & needed]:
        kept += more
        needed = needed.union(*(each.uses for each in more))
    kept = [each for each in statements if each in kept]
    imports = [each.text for each in kept if isinstance(each.node, ast.Import | ast.ImportFrom)]
    imports = sorted({*imports, "import parity"}, key=lambda text: ("__future__" not in text, text))
    rest = [each.text for each in kept if not isinstance(each.node, ast.Import | ast.ImportFrom)]

    keywords: dict[str, Any] = {"op": job.case.op, "backend": job.backend}
    if not (job.own_engine or job.engine == "tensor-parallel") or options.engines:
        keywords["engine"] = job.engine
    keywords |= {"mesh": job.mesh.sizes} if job.mesh.names else {"world_size": job.world_size}
    if options.ignore:
        keywords["ignore"] = dict(options.ignore)
    if not (options.split and (result.split_fraction or job.must_split)):
        keywords["split"] = False
    pinned = (
        f"_{name} = {name}\n\n\n"
        f"@parity.case({_keywords(keywords)})\n"
        f"def {name}():\n    return _{name}({_keywords(source.arguments)})"
    )
    story = f"Found by `parity search` in {job.dtype} with {job.optimizer}. {result.message}"
    head = textwrap.indent(textwrap.fill(re.sub(r"[^\S ]|\0", " ", story), 98), "# ")
    return "\n\n\n".join([f"{head}\n\n" + "\n".join(imports), *rest, pinned]) + "\n"


def _keywords(values: Any) -> str:
    def text(value: Any) -> str:
        if isinstance(value, float) and not re.search(r"\d", repr(value)):
            return f'float("{value}")'
        return value.__name__ if callable(value) else repr(value)

    return ", ".join(f"{key}={text(value)}" for key, value in values.items())


def _statements(path: Path, seen: set[Path]) -> Iterator[_Statement]:
    """Without the case decorators, and with helper files in place of their imports."""
    seen.add(path)
    with tokenize.open(path) as file:
        lines = file.read().split("\n")
    for node in ast.parse("\n".join(lines)).body:
        if (
            isinstance(node, ast.ImportFrom)
            and (helper := path.with_name(f"{node.module}.py")).exists()
        ):
            if helper not in seen:
                yield from _statements(helper, seen)
            for each in node.names:
                if each.asname:
                    text = f"{each.asname} = {each.name}"
                    yield _Statement(ast.parse(text).body[0], text)
        elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
            decorators = [f"@{ast.unparse(each)}" for each in getattr(node, "decorator_list", [])]
            others = [each for each in decorators if not re.match(r"@(\w+\.)?case\b", each)]
            yield _Statement(node, "\n".join([*others, *lines[node.lineno - 1 : node.end_lineno]]))
