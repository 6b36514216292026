"""Reads a results.json, or says in one line why it can't."""

import contextlib
import itertools
import json
import os
import re
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from parity.core.errors import UsageError
from parity.core.files.text import TOO_DEEP, json_is_too_deep
from parity.core.results import SCHEMA, Result, Results
from parity.core.wording import one_line

JOURNALS = "unfinished-*.jsonl"
MAX_BYTES = 2 << 30
_CHUNK = 4 << 20


def read_results(path: Path) -> Results:
    """Reads a results.json, or the one in a folder. If the folder's last run was killed, it reads
    the jobs that had finished."""
    path = Path(path)
    try:
        if path.is_dir() and (killed := _journals_since_the_report(path)):
            return _of_killed_runs(killed, path / "results.json")
        path = path / "results.json" if path.is_dir() else path
        return _validate(_parse(_read(path)))
    except FileNotFoundError:
        cause = "no such file"
        if nested := sorted(path.parent.glob("*/results.json")):
            cause += f"; did you mean {nested[0]}?"
    except OSError as error:
        cause = error.strerror or str(error)
    except MemoryError:
        cause = "it does not fit in this machine's memory"
    except UsageError as error:
        cause = str(error)
    raise UsageError(one_line(f"Can't read results from {path}: {cause}"))


def journals_in(folder: Path) -> list[Path]:
    """Not a file of the user's that only has such a name."""
    found = []
    for path in sorted(folder.glob(JOURNALS)):
        with contextlib.suppress(OSError), path.open("rb") as file:
            if re.match(rb'\{"schema": \d+, "environment": ', file.read(64)):
                found.append(path)
    return found


def read_journal(path: Path) -> Results:
    """A header, and a job on each line. A line that was being written at the end is left out."""
    documents = []
    for line in _read(path).split(b"\n"):
        with contextlib.suppress(UsageError):
            documents.append(_parse(line))
    header, *jobs = documents or [{"schema": SCHEMA}]
    return _validate({**header, "partial": True, "results": jobs})


def _of_killed_runs(journals: list[Path], report: Path) -> Results:
    """With the verdicts that they took over from the report before them."""
    runs = [read_journal(each) for each in journals]
    resumed = {mark for run in runs for mark in (run.model_extra or {}).pop("resumed", ())}
    earlier = read_results(report).results if resumed and report.exists() else []
    latest = {result.id: result for result in earlier if result.fingerprint in resumed}
    latest |= {result.id: result for run in runs for result in run.results}
    return runs[-1].model_copy(update={"results": list(latest.values())})


def _journals_since_the_report(folder: Path) -> list[Path]:
    files = sorted([*folder.glob("results.json"), *journals_in(folder)], key=os.path.getmtime)
    return [*itertools.takewhile(lambda each: each.match(JOURNALS), reversed(files))][::-1]


def _read(path: Path) -> bytes:
    """What is plainly no results.json is refused by its start."""
    too_large = UsageError(f"it is over the limit of {MAX_BYTES >> 30} GiB")
    with path.open("rb") as file:
        if os.fstat(file.fileno()).st_size > MAX_BYTES:
            raise too_large
        parts = [file.read(_CHUNK)]
        start = parts[0].decode(json.detect_encoding(parts[0]), "replace").lstrip()
        if json_is_too_deep(start):
            raise UsageError(TOO_DEEP)
        while start.startswith("{") and (part := file.read(_CHUNK)):
            parts.append(part)
            if len(parts) * _CHUNK > MAX_BYTES:
                raise too_large
    return b"".join(parts)


def _parse(data: bytes) -> Any:
    try:
        text = data.decode(json.detect_encoding(data)).strip()
    except UnicodeDecodeError as error:
        raise UsageError(f"it is not UTF-8 or UTF-16 text (at byte {error.start})") from None
    if not text:
        raise UsageError("the file is empty")
    if json_is_too_deep(text):
        raise UsageError(TOO_DEEP)
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        if not text.startswith(("{", "[")):
            raise UsageError("it is not JSON; pass the results.json that a run wrote") from None
        hint = "" if text.endswith(("}", "]")) and error.pos < len(text) else "cut short or "
        raise UsageError(f"the JSON is {hint}damaged ({error})") from None
    except ValueError as error:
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
