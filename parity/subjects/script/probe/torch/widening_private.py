"""Has torch's long sums computed in float64, which shows how far its own kernels are off.

Neither nudges nor the rounding of results can see inside a kernel. For other subjects a float64
twin does, and a script can't be made into one.
"""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

_NAMES = """
    mm addmm bmm baddbmm mv dot sum mean convolution convolution_backward embedding_dense_backward
    native_layer_norm native_layer_norm_backward native_group_norm native_group_norm_backward
    native_batch_norm_backward linalg_vector_norm _softmax_backward_data _log_softmax_backward_data
"""
_LONG_SUMS = frozenset(_NAMES.split())


class WideSums(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.overloadpacket.__name__ not in _LONG_SUMS or op._schema.is_mutable or types:
            return op(*args, **kwargs)
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        floats = {each.dtype for each in tensors if each.is_floating_point()}
        plain = all(each.layout == torch.strided and not each.is_mps for each in tensors)
        if floats != {torch.float32} or not plain or kwargs.get("dtype"):
            return op(*args, **kwargs)
        # Only the values are taken over: another kernel may lay its results out in another way.
        result = op(*args, **kwargs)
        args = [torch.float64 if each is torch.float32 else each for each in args]
        wide = op(*tree_map_only(torch.Tensor, _widened, args), **kwargs)
        for ours, exact in zip(tree_leaves(result), tree_leaves(wide), strict=True):
            if ours is not None and exact is not None and ours.shape == exact.shape:
                ours.copy_(exact)
        return result


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.double() if tensor.dtype == torch.float32 else tensor
