"""Every use of torch's private names by the harness."""

import gc
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from parity.core.holdings import CollectiveLog
from parity.frameworks.torch.tensors import local

_NAMESPACES = ("c10d", "_c10d_functional", "_c10d_functional_autograd", "_dtensor")
_KINDS = {
    "allreduce": "all-reduce",
    "allgather": "all-gather",
    "reducescatter": "reduce-scatter",
    "alltoall": "all-to-all",
    "broadcast": "broadcast",
    "scatter": "scatter",
    "gather": "gather",
    "reduce": "reduce",
    "send": "send",
}


class Recorder(TorchDispatchMode):
    """Counts collectives, and sees which of them gather a value made from one weight alone."""

    def __init__(self, weights: Mapping[str, Any]) -> None:
        super().__init__()
        self._counts: Counter[str] = Counter()
        self._gathered: set[str] = set()
        # By address; the tensor is kept so that the address is not used again.
        self._made_from: dict[int, tuple[str, Any]] = {}
        self._sizes: dict[str, int] = {}
        for name, weight in weights.items():
            if (part := local(weight)).numel():
                self._made_from[_address(part)] = name, part
                self._sizes[name] = part.numel()

    def log(self) -> CollectiveLog:
        return CollectiveLog(dict(self._counts), frozenset(self._gathered))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # DTensor comes back with local operations and collectives
        result = op(*args, **(kwargs or {}))
        inputs = _plain([args, kwargs])
        sources = [self._made_from.get(_address(each), (None,))[0] for each in inputs]
        if op.namespace in _NAMESPACES:
            name = op.__name__.replace("_", "")
            if kind := next((kind for word, kind in _KINDS.items() if word in name), None):
                self._counts[kind] += 1
                for each, source in zip(inputs, sources, strict=True):
                    if kind == "all-gather" and source and each.numel() >= self._sizes[source]:
                        self._gathered.add(source)
        elif len(set(sources)) == 1 and sources[0] and "like" not in op.__name__:
            for each in _plain(result):
                self._made_from[_address(each)] = sources[0], each
        return result


def in_backward() -> bool:
    """As when activation checkpointing runs a layer again."""
    return bool(torch._C._current_graph_task_id() != -1)


def ranks_are_real() -> bool:
    return bool(dist.is_initialized() and dist.get_backend() != "fake")


def forget_meshes() -> None:
    """DTensor's caches hold on to meshes, and they to a destroyed process group and its threads."""
    _clear_sharding_prop_cache()
    for each in gc.get_objects():
        if type(each) is DeviceMesh:
            vars(each).get("_pg_registry", {}).clear()


def inductor(graph: Any, examples: Any) -> Any:
    """What `torch.compile` does with a graph by default."""
    return torch._dynamo.lookup_backend("inductor")(graph, examples)


def _plain(nest: Any) -> list[Any]:
    kinds = (torch.Tensor, torch.nn.Parameter)
    return [
        each
        for each in tree_leaves(nest)
        if type(each) in kinds
        and each.layout == torch.strided
        and not each.is_meta
        and each.numel()
    ]


def _address(tensor: Any) -> int:
    return int(tensor.untyped_storage().data_ptr())
