"""Dropout is off on both sides. This judges what it would have done: its rates and its masks."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

from parity.core.keys import Key
from parity.judge.ranks import in_words
from parity.judge.verdict import Verdict
from parity.subjects.script.lines import Dropout
from parity.subjects.script.matching.outputs import Layers
from parity.subjects.script.recording import Rank

Rates = Mapping[str, float]
"""How often each rate, in words, is applied in one call of a layer."""
_UNKNOWN = "a rate of its own"


def judge_dropout(
    verdict: Verdict,
    names: Mapping[int, str],
    reference: Rank,
    ranks: Sequence[Layers],
    step: int,
    is_split: bool,
) -> None:
    """`names` are those of the reference's layers."""
    ours, theirs = reference.steps[step], [each.run.steps[step] for each in ranks]
    if not any(each.dropout for each in (ours, *theirs)):
        return
    if all(each.dropouts is not None for each in (ours, *theirs)):
        _judge_rates(verdict, names, reference, ranks, step)
        runs = [each.run for each in ranks]
        problems = [*_recomputed_apart(runs, step)]
        problems += _replicas_apart(verdict, runs, step) if is_split else ()
        verdict.fact(_key("", "dropout's masks"), step, problems[0] if problems else "")
        if is_split and _shards_share_a_mask(runs, step):
            verdict.note(
                "Ranks that hold different shards of an activation would draw the same dropout "
                "mask for them. A seed for each rank there makes the masks independent."
            )
    elif ours.dropout != any(each.dropout for each in theirs):
        side = "reference" if ours.dropout else "candidate"
        verdict.fact(_key(""), step, f"only the {side} has any: look for a model left in eval()")
    else:
        problem = (
            "its rates can't be seen in compiled code, or in a recording of an earlier release. "
            "Record it again without the compiler, or set the rate to 0"
        )
        verdict.fact(_key(""), step, problem, if_so="inconclusive")


def _judge_rates(
    verdict: Verdict, names: Mapping[int, str], reference: Rank, ranks: Sequence[Layers], step: int
) -> None:
    """Each dropout counts for the innermost layer around it that both sides call."""
    sure = [{own: of for own, (of, known) in rank.layers.items() if known} for rank in ranks]
    calls = [_calls(rank.run, step, own.get) for rank, own in zip(ranks, sure, strict=True)]
    our_calls = _calls(reference, step, lambda layer: layer)
    shared = {layer: layer for each in calls for layer in each if layer in our_calls}
    ours = _rates(reference, step, shared, our_calls)
    problems: dict[int | None, tuple[str, bool]] = {}
    elsewhere: set[str] = set()
    for rank, own, called in zip(ranks, sure, calls, strict=True):
        theirs = _rates(rank.run, step, {k: v for k, v in own.items() if v in shared}, called)
        elsewhere |= set(theirs[None])
        if ours[None].keys() == theirs[None].keys() and (
            _sequences(rank.run, step) == _sequences(reference, step)
        ):
            continue  # the same dropouts in the same order, wherever the code has put them
        for layer in (each for each in shared if each in called and ours[each] != theirs[each]):
            text = (
                f"{in_words([rank.run.rank], verdict.mesh)} has {_in_words(theirs[layer])}, and "
                f"the reference {_in_words(ours[layer])}"
            )
            more = all(theirs[layer].get(rate, 0) >= times for rate, times in ours[layer].items())
            problems.setdefault(layer, (text, more and set(ours[layer]) == set(theirs[layer])))
    if elsewhere != set(ours[None]):
        found, wanted = (_in_words(dict.fromkeys(each, 1)) for each in (elsewhere, ours[None]))
        problems[None] = f"the candidate has {found}, and the reference {wanted}", False
    for place in [each for each in (*shared, None) if ours[each] or each in problems]:
        key = _key("" if place is None else names.get(place, ""))
        text, only_more_often = problems.get(place, ("", False))
        if only_more_often:
            text += ": that is right only if each time is for another part of the tensor"
        is_unknown = not text and _UNKNOWN in ours[place]
        if is_unknown:
            text = "its rate is unknown: keep that in a float attribute of the module"
        verdict.fact(key, step, text, "inconclusive" if only_more_often or is_unknown else "fail")


def _calls(run: Rank, step: int, as_references: Callable[[int], int | None]) -> Counter[int]:
    passes = run.steps[step].batches
    found = {
        (t.of, t.batch, t.call): None for t in run.tensors("output", step) if t.batch in passes
    }
    layers = (as_references(layer) for layer, _, _ in found)
    return Counter(each for each in layers if each is not None)


def _applied(run: Rank, step: int) -> list[Dropout]:
    facts = run.steps[step]
    forward = (each for each in facts.dropouts or () if not each.recomputed)
    return [each for each in forward if each.batch in facts.batches or not each.layers]


def _rates(
    run: Rank, step: int, shared: Mapping[int, int], calls: Counter[int]
) -> dict[int | None, Rates]:
    """By the reference's layer, or None for those outside all that are shared."""
    found: dict[int | None, Counter[str]] = defaultdict(Counter)
    for each in _applied(run, step):
        layer = next((shared[own] for own in reversed(each.layers) if own in shared), None)
        found[layer][_named(each)] += 1
    rates: dict[int | None, Rates] = defaultdict(dict)
    for layer, counts in found.items():
        times = 1 if layer is None else calls[layer] or 1
        rates[layer] = {rate: count / times for rate, count in counts.items()}
    return rates


def _sequences(run: Rank, step: int) -> set[tuple[str, ...]]:
    applied = [each for each in _applied(run, step) if each.layers]
    return {
        tuple(_named(e) for e in applied if e.batch == batch) for batch in run.steps[step].batches
    }


def _named(dropout: Dropout) -> str:
    rate = _UNKNOWN if dropout.rate is None else f"the rate {dropout.rate:.6g}"
    return f"{rate} of {dropout.kind}" if dropout.kind else rate


def _in_words(rates: Rates) -> str:
    texts = [rate if times == 1 else f"{rate} {times:g} times" for rate, times in rates.items()]
    return " and ".join(texts) or "none, as in eval()"


def _recomputed_apart(runs: Sequence[Rank], step: int) -> Iterator[str]:
    for run in runs:
        dropouts = [each for each in run.steps[step].dropouts or () if each.mask is not None]
        forward = [each for each in dropouts if not each.recomputed]
        for again in (each for each in dropouts if each.recomputed):
            same_input = [each for each in forward if each.value == again.value]
            if forward and again.mask not in {each.mask for each in same_input or forward}:
                yield (
                    "a recomputation draws another mask than the forward pass did, so the "
                    "gradients belong to another function: look for preserve_rng_state=False"
                )


def _replicas_apart(verdict: Verdict, runs: Sequence[Rank], step: int) -> Iterator[str]:
    """Ranks that have the same rows, and the same activation of them, hold replicas."""
    firsts: dict[tuple[int, int, int], tuple[int, int | None]] = {}
    for run in runs:
        met: Counter[tuple[int, int]] = Counter()
        for each in _applied(run, step):
            if each.value is None:
                continue
            met[place := (each.rows, each.value)] += 1
            rank, mask = firsts.setdefault((*place, met[place]), (run.rank, each.mask))
            if mask != each.mask:
                yield (
                    f"{in_words([rank, run.rank], verdict.mesh)} hold the same activation and "
                    "draw different masks for it: ranks along a model axis need the same seed there"
                )


def _shards_share_a_mask(runs: Sequence[Rank], step: int) -> bool:
    """That is no failure: it is common under tensor parallelism, and every entry has its rate."""
    values = defaultdict(set)
    for each in (each for run in runs for each in _applied(run, step) if each.value is not None):
        values[each.rows, each.mask].add(each.value)
    return any(len(each) > 1 for each in values.values())


def _key(layer: str, what: str = "dropout") -> Key:
    return Key("forward", f"{layer} ({what})" if layer else what, layer, "named")
