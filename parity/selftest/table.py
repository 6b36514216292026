"""Prints what the selftest found."""

import itertools
import math
from collections.abc import Iterator, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from parity.selftest.faults import FAULTS
from parity.selftest.scripts import ENGINE
from parity.selftest.trials import Trial

_USUAL = ("allclose", "assert_close")
_LEAST_WIDTH = 180  # in a log, a row stays on one line


def print_trials(trials: Sequence[Trial], console: Console) -> None:
    if not console.is_terminal:
        console.width = max(console.width, _LEAST_WIDTH)
    for title, grouped in itertools.groupby(trials, _title):
        group = list(grouped)
        console.print(Text(f"\n{title}", "bold"))
        console.print(_table(group))
        for line in _summary(group):
            console.print(Text(line))
    console.print()
    for name, is_script in (("Cases", False), ("Scripts", True)):
        if group := [each for each in trials if (each.result.engine == ENGINE) == is_script]:
            console.print(Text(f"{name} in all, {next(_summary(group))}", "bold"))
    for trial in trials:
        if not trial.as_it_should_be:
            result = trial.result
            console.print(Text(f"\n{result.id}: {result.status}. {result.message}", "red"))
            console.print(Text(result.reproduce), soft_wrap=True)


def _title(trial: Trial) -> str:
    result = trial.result
    axes = ", ".join(f"{name}={size}" for name, size in result.mesh.items() if name != "world")
    ranks = f"{result.world_size} ranks{f' ({axes})' if axes else ''}"
    return f"{result.op.partition(':')[0]} on {result.backend}, {ranks}, {result.dtype}"


def _table(trials: Sequence[Trial]) -> Table:
    usual = _USUAL if any(trial.usual for trial in trials) else ()
    table = Table(box=None, pad_edge=False, padding=(0, 1, 0, 0))
    for name in ("#", "planted", "parity", "check", "first seen at", "right place", "gap ÷ floor"):
        table.add_column(
            name, justify="right" if name in ("#", "gap ÷ floor") else "left", overflow="fold"
        )
    for name in usual:
        table.add_column(name)
    for trial in trials:
        planted, result, first = trial.planted, trial.result, trial.result.first_divergence
        is_fault = planted.check is not None
        judged = result.status in ("pass", "fail")
        table.add_row(
            str(FAULTS.index(planted) + 1) if usual and planted in FAULTS else "",
            Text(planted.text),
            _word(is_fault, result.status == "pass") if judged else Text(result.status, "red"),
            first.check if first else "",
            Text(
                first.tensor + (f", step {first.step}" if first.step > 1 else "") if first else ""
            ),
            ("yes" if trial.located else Text("no", "yellow")) if first and is_fault else "",
            f"{margin:.3g}"
            if (margin := trial.margin) is not None and math.isfinite(margin)
            else "",
            *(_word(is_fault, trial.usual[name]) if trial.usual else "" for name in usual),
        )
    return table


def _word(is_fault: bool, passes: bool) -> Text:
    if is_fault:
        return Text("missed", "red") if passes else Text("caught", "green")
    return Text("passes", "green") if passes else Text("false alarm", "red")


def _summary(trials: Sequence[Trial]) -> Iterator[str]:
    faults = [each for each in trials if each.planted.check]
    correct = [each for each in trials if not each.planted.check]

    def line(name: str, caught: int, passed: int, located: str = "") -> str:
        return (
            f"{name}: {caught} of {len(faults)} faults caught{located}; "
            f"{passed} of {len(correct)} correct variants pass."
        )

    caught, passed = (sum(each.as_it_should_be for each in group) for group in (faults, correct))
    yield line("parity", caught, passed, f", {sum(each.located for each in faults)} located")
    if trials and all(each.usual for each in trials):
        for name in _USUAL:
            caught = sum(not each.usual[name] for each in faults)
            yield line(name, caught, sum(each.usual[name] for each in correct))
