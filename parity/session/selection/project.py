"""`[tool.parity]` in the nearest pyproject.toml."""

from dataclasses import dataclass
from pathlib import Path

from parity.core.axes import one_of
from parity.core.errors import UsageError
from parity.core.files.text import read_toml


@dataclass(frozen=True)
class Project:
    file: Path | None = None
    targets: tuple[str, ...] = ()
    known_failures: Path | None = None


def project_at(folder: Path) -> Project:
    files = (each / "pyproject.toml" for each in (folder, *folder.parents))
    if (
        not (file := next((each for each in files if each.is_file()), None))
        or not file.stat().st_size
    ):
        return Project()
    tools = read_toml(file).get("tool", {})
    if not isinstance(table := tools.get("parity", {}) if isinstance(tools, dict) else {}, dict):
        raise UsageError(f"{file}: [tool.parity] must be a table")
    for key in table:
        one_of(f"key in [tool.parity] of {file}", key, ("targets", "known-failures"))
    targets, known = table.get("targets", []), table.get("known-failures", "")
    targets = [targets] if isinstance(targets, str) else targets
    if not isinstance(targets, list) or not all(
        isinstance(each, str) for each in [*targets, known]
    ):
        raise UsageError(
            f"{file}: [tool.parity] takes a list of targets, and one known-failures file"
        )
    return Project(
        file,
        tuple(each if each.startswith("hf://") else str(file.parent / each) for each in targets),
        file.parent / known if known else None,
    )
