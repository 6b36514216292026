"""Matrix products, lookups and attention."""

import string
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional

from tensor_parallel_keras.runtimes.torch.call import Call, Rule, follow, follow_broadcast, leader
from tensor_parallel_keras.runtimes.torch.moves import pack, shards_of, total, whole
from tensor_parallel_keras.runtimes.torch.tensor import SplitTensor

_BATCH = string.digits  # names for the axes behind an ellipsis, which no equation can use


def _product(call: Call, inputs: Sequence[str], output: str) -> Any:
    """Split one letter of an einsum: the result is split if it has that letter, else summed."""
    tensors = call.tensors
    operands = list(zip(tensors, inputs, strict=True))
    lengths: dict[str, int] = {}
    for tensor, letters in operands:
        if len(set(letters)) != tensor.ndim:  # a diagonal, or a mistake for torch to report
            return NotImplemented
        for letter, length in zip(letters, tensor.shape, strict=True):
            if lengths.setdefault(letter, length) == 1:
                lengths[letter] = length
            elif length not in (1, lengths[letter]):
                return NotImplemented

    splits = [
        (tensor, letters[tensor.cut.axis])
        for tensor, letters in operands
        if isinstance(tensor, SplitTensor)
        and tensor.shape[tensor.cut.axis] == lengths[letters[tensor.cut.axis]]
    ]
    if not splits:
        return NotImplemented
    lead, letter = max(splits, key=lambda split: (split[0].is_weight, split[1] in output))
    if letter not in output and not lead.is_weight and len(splits) == 1:
        return NotImplemented  # one gather is cheaper than a sum now and a gather backward

    parts = [follow(tensor, lead.cut, letters.find(letter)) for tensor, letters in operands]
    results = call.on_ranks(lead.cut, parts)
    if letter in output:
        return pack(results, lead.cut.on(output.index(letter)))
    return total(results, lead.cut)


def _batch(count: int) -> str:
    return _BATCH[: max(count, 0)][::-1]  # counted from the right, as broadcasting does


def _einsum(call: Call) -> Any:
    equation, tensors = call.args[0], call.tensors
    if not isinstance(equation, str):
        return NotImplemented
    left, arrow, output = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(tensors):
        return NotImplemented
    hidden = [t.ndim - len(term) + 3 for t, term in zip(tensors, terms, strict=True)]
    hidden = [count if "..." in term else 0 for count, term in zip(hidden, terms, strict=True)]
    if not arrow:
        output = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    inputs = [term.replace("...", _batch(n)) for term, n in zip(terms, hidden, strict=True)]
    return _product(call, inputs, output.replace("...", _batch(max(hidden))))


def _matmul(call: Call) -> Any:
    if len(call.args) != 2:
        return NotImplemented
    a, b = call.args
    rows, columns = "m" * (a.ndim > 1), "n" * (b.ndim > 1)
    inputs = [_batch(a.ndim - 2) + rows + "k", _batch(b.ndim - 2) + "k" + columns]
    return _product(call, inputs, _batch(max(a.ndim, b.ndim) - 2) + rows + columns)


def _embedding(call: Call) -> Any:
    """With the vocabulary split, each rank gives zeros for the ids of the others."""
    options = [call.kwargs.get(name) for name in ("padding_idx", "max_norm")]
    if call.func is not functional.embedding or options != [None, None]:
        return NotImplemented
    ids, table = call.args
    if (
        not isinstance(table, SplitTensor)
        or call.kwargs["sparse"]
        or call.kwargs["scale_grad_by_freq"]
    ):
        return NotImplemented
    ids, cut = whole(ids), table.cut
    shards = shards_of(table, cut)
    if cut.axis == 1:
        return pack([functional.embedding(ids, shard) for shard in shards], cut.on(ids.ndim))

    # An id that no rank has must fail on every rank, as it does on one device.
    functional.embedding(ids, torch.empty(len(table), 1, device=ids.device))
    terms = []
    for shard, (start, length) in zip(shards, cut.spans, strict=True):
        here = (ids >= start) & (ids < start + length)
        rows = shard if length else functional.pad(shard, (0, 0, 0, 1))
        found = functional.embedding(torch.where(here, ids - start, 0), rows)
        terms.append(torch.where(here.unsqueeze(-1), found, 0))
    return total(terms, cut)


def _attention(call: Call) -> Any:
    """Each rank attends with its own heads."""
    tensors = call.tensors
    lead = leader(
        [t for t in tensors[:3] if isinstance(t, SplitTensor) and t.cut.axis == t.ndim - 3]
    )
    if lead is None or not all(lead.cut.sizes) or call.argument(4, "dropout_p"):
        return NotImplemented
    heads = lead.shape[-3]
    if any(t.ndim > lead.ndim or (t.ndim > 2 and t.shape[-3] not in (1, heads)) for t in tensors):
        return NotImplemented
    parts = [follow_broadcast(tensor, lead.cut, lead.ndim) for tensor in tensors]
    return pack(call.on_ranks(lead.cut, parts), lead.cut)


RULES: dict[str, Rule] = {
    **dict.fromkeys(["__matmul__", "bmm", "matmul", "mm"], _matmul),
    "einsum": _einsum,
    "embedding": _embedding,
    "scaled_dot_product_attention": _attention,
}
