"""Runs a `Pair` or a `Derivatives` in the test's own worker."""

from pathlib import Path

import cloudpickle
import numpy as np

from parity.core.cases import Options
from parity.core.jobs import Case, Job, Source
from parity.loop import steps
from parity.loop.loading import build_subject

ROOT = Path(__file__).parent.parent
NO_PLACEMENT = (
    "Sharding was not checked: a Pair compares only outputs, so a candidate that never shards "
    "passes too. JaxModel and TorchModule check placement."
)


def normal(**shapes):
    rng = np.random.default_rng(0)
    return {name: rng.standard_normal(shape) for name, shape in shapes.items()}


def judged(subject, backend, ignore=None, **axes):
    """`subject` may also be "file.py:function", with `example=` for one of its pinned examples."""
    if isinstance(subject, str):
        file, function = subject.split(":")
        source = Source("function", str(ROOT / file), function, axes.pop("example", None))
    else:
        source = Source("pickle", payload=cloudpickle.dumps(subject))
    job = Job(Case("", "case", "case", "op", source, Options(ignore=ignore or {})), backend, **axes)
    subject = build_subject(job)
    job = subject.settle(job)
    return steps.run(job, subject.experiment(job))


def rows(result, check=None):
    return {row.name: row for row in result.tensors if check in (None, row.check)}


def failed(result):
    return [row.name for row in result.tensors if row.status == "fail" and row.check != "replicas"]


def said(result):
    return " ".join([result.message, *result.diagnosis, *result.notes])
