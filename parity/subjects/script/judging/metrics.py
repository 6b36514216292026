"""The `metric` check: numbers that both commands print."""

import re
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal, InvalidOperation

import numpy as np

from parity.core.keys import Key
from parity.core.wording import count
from parity.judge.constants import SAME_BACKWARD, K
from parity.judge.floors import Floor
from parity.judge.step import Expected, Step, judge_step
from parity.judge.verdict import Verdict
from parity.subjects.script.judging.expected import Question
from parity.subjects.script.recording import Rank


def judge_metrics(
    verdict: Verdict,
    metrics: Mapping[str, str],
    reference: Rank,
    ranks: Sequence[Rank],
    question: Question,
) -> None:
    """The first rank that prints a metric speaks for the candidate."""
    step = len(reference.steps)
    share = SAME_BACKWARD if question == "maths" else verdict.tolerance.eps**0.5
    for name, pattern in metrics.items():
        ours, *by_rank = (list(_numbers(pattern, each.printed)) for each in (reference, *ranks))
        theirs = next(filter(None, by_rank), [])
        if len(ours) != len(theirs) or not ours:
            problem = (
                f"once training has begun, the reference prints {count(len(ours), 'number')} that "
                f"its regex finds, and the candidate {len(theirs)}. Mend that, or raise --steps"
            )
            verdict.fact(Key.named("metric", name), step, problem, if_so="inconclusive")
            continue
        for number, (a, b) in enumerate(zip(ours, theirs, strict=True), 1):
            key = Key("metric", f"{name}#{number}" if number > 1 else name, name, "named")
            if not (a.is_finite() and b.is_finite()):
                problem = f"the candidate prints {b}, and the reference {a}"
                verdict.fact(key, step, problem, "inconclusive" if str(a) == str(b) else "fail")
                continue
            # Rounding may tip the last digit that is printed. A count has no such digit.
            digit = 10.0 ** int(min(each.as_tuple().exponent for each in (a, b)))
            floor = max(1.5 * digit * (digit != 1), share * abs(float(a))) / K
            expected = Expected({key: np.asarray(float(a))}, {key: Floor(floor, floor)})
            judge_step(verdict, step, expected, Step({key: np.asarray(float(b))}))
            row = verdict.rows[-1]
            if row.status == "fail":
                row.note = f"the candidate prints {b}, and the reference {a}"
            elif row.status == "inconclusive":
                row.sensitivity, row.note = None, f"{a} has too few digits to tell: print more"


def _numbers(pattern: str, text: str) -> Iterator[Decimal]:
    for found in re.finditer(pattern, text, re.MULTILINE):
        try:
            yield Decimal((found[1] or "").strip(" ,;").rstrip("."))
        except InvalidOperation:
            continue
