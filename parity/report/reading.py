"""Reads a results.json, or says in one line why it can't."""

import json
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from parity.core.errors import UsageError
from parity.core.results import SCHEMA, Result, Results
from parity.core.wording import one_line


def results_file(path: Path) -> Path:
    return path / "results.json" if path.is_dir() else path


def read_results(path: Path) -> Results:
    """Reads a results.json, or the one in a folder."""
    path = Path(path)
    try:
        path = results_file(path)
        return _validate(_parse(path.read_bytes()))
    except FileNotFoundError:
        cause = "no such file"
        if nested := sorted(path.parent.glob("*/results.json")):
            cause += f"; did you mean {nested[0]}?"
    except OSError as error:
        cause = error.strerror or str(error)
    except UsageError as error:
        cause = str(error)
    raise UsageError(one_line(f"Can't read results from {path}: {cause}"))


def _parse(data: bytes) -> Any:
    try:
        text = data.decode(json.detect_encoding(data)).strip()
    except UnicodeDecodeError as error:
        raise UsageError(f"it is not UTF-8 or UTF-16 text (at byte {error.start})") from None
    if not text:
        raise UsageError("the file is empty")
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        if not text.startswith(("{", "[")):
            raise UsageError("it is not JSON; pass the results.json that a run wrote") from None
        hint = "" if text.endswith(("}", "]")) and error.pos < len(text) else "cut short or "
        raise UsageError(f"the JSON is {hint}damaged ({error})") from None
    except (RecursionError, ValueError) as error:
        raise UsageError(f"the JSON is damaged ({error})") from None


def _validate(document: Any) -> Results:
    if not isinstance(document, dict) or not {"schema", "results"} <= document.keys():
        raise UsageError('it is not a results.json, which has the keys "schema" and "results"')
    schema = document["schema"]
    if isinstance(schema, int) and schema > SCHEMA:
        raise UsageError(
            f"it has schema {schema}, and this release reads schema {SCHEMA}; upgrade keras-parity"
        )
    if schema != SCHEMA:
        raise UsageError(f"its schema is {schema!r:.40}, where the number {SCHEMA} is expected")
    for job in document["results"] if isinstance(document["results"], list) else ():
        _drop_nulls(job)
    try:
        return Results.model_validate(document)
    except ValidationError as error:
        first = error.errors()[0]
        where = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in first["loc"])
        found = "" if first["type"] == "missing" else f" (found {first['input']!r:.60})"
        raise UsageError(f"{where.lstrip('.')}: {first['msg']}{found}") from None


def _drop_nulls(job: Any) -> None:
    """Other programs write null for a message or a list that they don't have."""
    if isinstance(job, dict):
        for name in Result.model_fields.keys() & job.keys():
            if job[name] is None:
                del job[name]
