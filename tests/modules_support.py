"""Runs `TorchModule` cases end to end, on real ranks."""

import contextlib
from pathlib import Path

from parity.core.jobs import Case, Job, Source
from parity.session.executor import Executor

EXAMPLES = Path(__file__).parents[1] / "examples"
EVERY_CHECK = (
    "placement",
    "forward",
    "loss",
    "gradient",
    "update",
    "state",
    "replicas",
    "checkpoint",
)


@contextlib.contextmanager
def judging(cases):
    """One worker serves every call."""

    def run(function, file=cases, axes=None, **arguments):
        source = Source("function", str(file), function, arguments=arguments)
        case = Case(file.name, function, function, function, source)
        return executor.run(Job(case, "torch", **axes or {}))

    with contextlib.closing(Executor()) as executor:
        yield run


def passed(result):
    assert result.status == "pass", f"{result.message}\n{result.details}"
    return result


def first(result):
    assert result.status == "fail", f"{result.message}\n{result.details}"
    return result.first_divergence.check, result.first_divergence.tensor


def names(result, check):
    return {row.name for row in result.tensors if row.check == check}
