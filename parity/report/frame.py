"""A results.json as a table."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from parity.core.errors import UsageError
from parity.core.records import CHECKS, Divergence
from parity.core.results import Result
from parity.core.wording import magnitude
from parity.report import reading

if TYPE_CHECKING:
    import pandas

_OF_DIVERGENCE = {f"first_{name}": name for name in Divergence.model_fields}
_AS_THEY_ARE = [
    name for name in Result.model_fields if name not in ("first_divergence", "tensors", "plan")
]


def read_results(path: str | os.PathLike[str]) -> "pandas.DataFrame":
    """A pandas DataFrame with a row per job, from a results.json or the folder that has one.

    The columns are the fields of a job but for `tensors` and `plan`; each check's status, under its
    name; `ratio`, the largest gap ÷ floor; and the first divergence, as `first_check`,
    `first_tensor`, `first_step`, `first_layer` and `first_direction`.
    """
    try:
        import pandas
    except ImportError:
        raise UsageError(
            "parity.read_results needs pandas: pip install 'keras-parity[pandas]'"
        ) from None
    rows = [_row(job) for job in reading.read_results(Path(path)).results]
    frame = pandas.DataFrame(rows, columns=[*_AS_THEY_ARE, *CHECKS, "ratio", *_OF_DIVERGENCE])
    floats = dict.fromkeys(("ratio", "k", "split_fraction"), "float64")
    return frame.astype({**floats, "first_step": "Int64"})


def _row(job: Result) -> dict[str, Any]:
    first = dict(job.first_divergence or {})
    return {
        **job.model_dump(include=set(_AS_THEY_ARE)),
        **{str(check): status for check, status in job.checks.items()},
        "ratio": max(job.ratios.values(), key=magnitude, default=None),
        **{column: first.get(name) for column, name in _OF_DIVERGENCE.items()},
    }
