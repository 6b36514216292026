"""What a side's first run has shown of its loop, and what follows from that for the other runs."""

from collections.abc import Iterator, Sequence
from typing import Any

from parity.core.errors import CaseError
from parity.core.wording import count, listed
from parity.subjects.script.matching.readers import Side
from parity.subjects.script.recording import Rank


def orders_from(first_run: Sequence[Rank]) -> dict[str, Any]:
    """So that a later run need not find it out again."""
    steps = [each.steps[1] for each in first_run]
    by_hand = any(each.without_optimizer for each in steps)
    return {"by_hand": by_hand, "undone": min(each.undone for each in steps)}


def compiled_by(ranks: Sequence[Rank]) -> set[str]:
    return {each for run in ranks for step in run.steps.values() for each in step.compiled}


def compile_alike(reference: Rank, ranks: Sequence[Rank]) -> bool:
    """If they don't, compilation is among what is being tested, and has to stay on."""
    return compiled_by([reference]) == compiled_by(ranks)


def refuse_other_accumulation(reference: Rank, ranks: Sequence[Rank]) -> None:
    """Each call of `optax.MultiSteps` is a step, so the sides' steps would have other rows."""
    theirs = ranks[0].steps
    if any(s.held_back != theirs[n].held_back for n, s in reference.steps.items() if n in theirs):
        raise CaseError(
            "The sides accumulate over other numbers of steps with optax.MultiSteps. Give both the "
            "same every_k_schedule."
        )


def refuse_larger_batch(reference: Rank, ranks: Sequence[Rank]) -> None:
    """Of a jax script, whose reference can't be fed."""
    ours, theirs = (
        sum(sum(each.rows(1)) for each in Side(runs).data_ranks) for runs in ([reference], ranks)
    )
    if theirs > ours and theirs % ours == 0:
        raise CaseError(
            f"A step has {count(theirs, 'row')} in the candidate and {ours} in the reference, and "
            "a jax reference is not fed. Give a --reference with the same global batch."
        )


def notes(reference: Rank, ranks: Sequence[Rank]) -> Iterator[str]:
    sides = {"reference": [reference], "candidate": ranks}
    off = [k for k, runs in sides.items() if compiled_by(runs) and runs[0].steps[1].compiler_off]
    if off:
        yield (
            f"Both sides compile {listed(sorted(compiled_by(ranks)))}. That was turned off in the "
            f"{' and the '.join(off)}, so that each layer is seen. To judge the compiled code, "
            "give a --reference that does not compile."
        )
    if any(each.steps[1].keeps_all for each in (reference, *ranks)):
        yield "Dropout keeps every entry, and still scales by its rate. Its masks are not compared."
    for side, runs in sides.items():
        firsts = [each.steps[1] for each in runs]
        if undone := max(each.undone for each in firsts):
            yield (
                f"The {side} takes {count(undone, 'step')} and then puts its first weights back. "
                "The steps after that are judged."
            )
        if any(each.dry for each in firsts):
            yield f"The {side} begins with a dry run, whose gradients it throws away."
        if any(each.may_be_undone for each in firsts):
            yield (
                f"The {side} keeps a copy of its first weights. If it puts them back later, only "
                "its warm-up was judged: turn that off."
            )
