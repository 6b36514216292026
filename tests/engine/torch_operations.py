"""Operations to try on split tensors, on simulated ranks and under torchrun."""

import itertools
from unittest import mock

import numpy as np
import torch
from keras import ops
from torch.nn import functional

from tensor_parallel_keras.runtimes.torch.moves import forward_pass, pack, shards_of, whole
from tensor_parallel_keras.runtimes.torch.tensor import Cut, SplitTensor


def assign_a_slice(x, y):
    x = x * 2
    x[:, 1] = y[:, 0]
    return x


def change_after_use(x, y):
    x = x + 0
    before = x.sort(0)[0] + x.sort(1)[0] + x.sort(2)[0]
    x.mul_(y)
    return before + x.sort(0)[0] + x.sort(1)[0] + x.sort(2)[0]


@ops.custom_gradient
def odd_gradient(x):
    return x * 2, lambda *args, upstream: upstream * ops.cos(args[0])


def gradient_penalty(x, y):
    (gradient,) = torch.autograd.grad(torch.tanh(x @ y.mT).sum(), x, create_graph=True)
    return gradient**2


def seeded_dropout(x):
    torch.manual_seed(0)
    return functional.dropout(x, 0.5)


# Each gets two tensors of shape (4, 6, 5).
OPERATIONS = {
    "broadcast": lambda x, y: x[:, :1] * y + y[0] - x[..., :1] / 2 + y.sum(),
    "broadcast a split one": lambda x, y: x * y.sum(1, keepdim=True)[:1],
    "operators": lambda x, y: (2 - x) ** 2 / (1 + abs(y)) * ((x > 0) & ~(y > 0)) + 2**-x,
    "numpy": lambda x, y: x * ops.convert_to_tensor(np.arange(5, dtype="float32")),
    "where": lambda x, y: ops.where(x > 0, y, 0.5) + ops.clip(x, -0.5, 0.5),
    "in place": lambda x, y: (x + 1).mul_(y).add_(y[0]),
    "assign": assign_a_slice,
    "change after use": change_after_use,
    "cast": lambda x, y: x.double().to(torch.float32) + y.to(x),
    "reshape": lambda x, y: x.reshape(4, 30) + y.reshape(24, 5).reshape(4, 3, 2, 5).flatten(1),
    "ones in shapes": lambda x, y: (
        x[:, None].squeeze(1) + y.unsqueeze(-1).expand(4, 6, 5, 2).sum(3)
    ),
    "permute": lambda x, y: x.permute(2, 0, 1) + y.movedim(2, 0) + x.mT.transpose(0, 1),
    "index": lambda x, y: x[1, ..., None, 0:5] + y[-1:, :, None, :][0] + x[:, ::2].sum(),
    "fancy index": lambda x, y: x[y > 0].sum() + y[[0, 2], :, [1, 1]],
    "repeat": lambda x, y: ops.repeat(x, 2, axis=1) * y.repeat_interleave(2, 1),
    "join": lambda x, y: torch.cat([x, y], 1).reshape(4, 2, 6, 5) * torch.stack([y, x], 1),
    "split": lambda x, y: ops.split(x, 2, axis=1)[1] * y.chunk(2, 1)[0],
    "sums": lambda x, y: x.sum((0, 2)) + y.mean((0, 2)) + x.mean(0, keepdim=True).sum(-1),
    "other reductions": lambda x, y: x.amax(1) + y.var(1) + x.logsumexp(1) + (y > 1).any(1),
    "norms": lambda x, y: ops.norm(x, axis=1) + ops.norm(y) + ops.norm(y, ord=1, axis=1),
    "softmax": lambda x, y: ops.softmax(x) + ops.log_softmax(y, axis=1) + ops.cumsum(x, axis=0),
    "layer norm": lambda x, y: functional.layer_norm(x, (5,), y[0, 0], y[1, 1]),
    "pad": lambda x, y: functional.pad(x, (0, 0, 1, 2)),
    "pool": lambda x, y: functional.max_pool1d(x, 2) + functional.avg_pool1d(y, 2),
    "matmul": lambda x, y: (x @ y.mT) @ y[0] + (x @ y[0, 0])[..., None] + y[0, :, 0] @ x[0],
    "einsum": lambda x, y: torch.einsum("...k,jk", x, y[0]) + torch.einsum("bik,bjk->bij", x, y),
    "einsum, three": lambda x, y: torch.einsum("bik,bjk,bj->ij", x, y[:1], y[..., 0]),
    "diagonal": lambda x, y: torch.einsum("bii->b", x[:, :5]),
    "lookup": lambda x, y: ops.take(x.reshape(4, 30), [[3, 0, 3], [-1, 1, 2]], axis=0),
    "attention": lambda x, y: functional.scaled_dot_product_attention(
        x[None], y[None], y[None, :1], attn_mask=(y @ x.mT).detach()
    ),
    "convolution": lambda x, y: functional.conv1d(x, y),
    "grouped": lambda x, y: functional.conv1d(x, y[:, :3], groups=2),
    "grouped unevenly": lambda x, y: functional.conv1d(x, y.transpose(0, 1)[:, :3], groups=2),
    "depthwise": lambda x, y: functional.conv1d(x, y.permute(1, 0, 2).reshape(24, 1, 5), groups=6),
    "transposed": lambda x, y: functional.conv_transpose1d(x, y.transpose(0, 1), stride=2),
    "dropout": lambda x, y: seeded_dropout(x) + seeded_dropout(y.mT).mT,
    "no rule": lambda x, y: ops.top_k(x, 2)[0] + ops.roll(y, 1, axis=1)[..., :2],
    "custom gradient": lambda x, y: odd_gradient(x) * y,
    "vmap": lambda x, y: ops.vectorized_map(lambda row: row * y[0], x),
    "second derivative": gradient_penalty,
    # Above, these are mixed with others so that some part gathers on any layout.
    "one cast": lambda x, y: x.double().float(),
    "one softmax": lambda x, y: ops.softmax(x, axis=1),
    "one norm": lambda x, y: ops.norm(x, axis=1),
    "one layer norm": lambda x, y: functional.layer_norm(x.mT, (6,)),
    "one pool": lambda x, y: functional.max_pool1d(x.mT, 2),
    "one matmul": lambda x, y: x @ y.mT,
    "one attention": lambda x, y: functional.scaled_dot_product_attention(
        x.movedim(2, 0), y.movedim(2, 0), y.movedim(2, 0)
    ),
}

# Gathering gives the right values too, so only these show that a rule ran. With its operands split
# along these axes, an operation gathers nothing, and its output is split along that one.
ON_SHARDS = {
    "broadcast a split one": {(0, None): 0, (2, 2): 2},
    "operators": {(0, 0): 0, (1, None): 1, (None, 2): 2},
    "numpy": {(2, None): 2},
    "where": {(0, 0): 0, (None, 1): 1},
    "in place": {(1, 1): 1, (2, None): 2},
    "reshape": {(0, 0): 0},
    "ones in shapes": {(0, 0): 0, (1, 1): 1, (2, 2): 2},
    "permute": {(0, 0): 1, (1, 1): 2, (2, 2): 0},
    "index": {(2, 2): 2},
    "repeat": {(0, 0): 0, (1, 1): 1},
    "join": {(0, 0): 0, (2, 2): 3},
    "split": {(0, 0): 0, (2, 2): 2},
    "sums": {(1, 1): 1, (0, 2): None},
    "other reductions": {(2, 2): 1},
    "pad": {(2, None): 2},
    "einsum": {(1, None): 1, (None, 1): 2, (2, 2): None},
    "einsum, three": {(1, None): 0, (None, 1): 1},
    "lookup": {(0, None): None, (1, None): 2},
    "convolution": {(None, 0): 1, (1, 1): None},
    "grouped": {(None, 0): 1},
    "grouped unevenly": {(None, 1): 1},
    "depthwise": {(1, 1): 1},
    "transposed": {(None, 0): 1, (1, 1): None},
    "dropout": {(0, 0): 0, (2, 2): 2},
    "custom gradient": {(1, 1): 1},
    "second derivative": {(0, 0): 0},
    "one cast": {(1, None): 1},
    "one softmax": {(2, None): 2},
    "one norm": {(2, None): 1},
    "one layer norm": {(2, None): 1},
    "one pool": {(2, None): 1},
    "one matmul": {(0, 0): 0, (1, None): 1, (None, 1): 2, (2, 2): None},
    "one attention": {(2, 2): 0},
}


def outputs_and_gradients(operation, mesh, axes):
    """The values, and the layout: the output's split axis and the forward pass's gathers."""
    generator = torch.Generator().manual_seed(1)
    leaves = [torch.randn(4, 6, 5, generator=generator).requires_grad_() for _ in axes]
    with forward_pass():
        operands = []
        for leaf, axis in zip(leaves, axes, strict=True):
            cut = None if axis is None else Cut.even(mesh, axis, leaf.shape[axis])
            operands.append(leaf if cut is None else pack(shards_of(leaf, cut), cut))
        with mock.patch.object(Cut, "join", autospec=True, side_effect=Cut.join) as join:
            result = operation(*operands)
        split = result.cut.axis if isinstance(result, SplitTensor) else None
        layout = {"split along": split, "gathers": join.call_count}
        output = whole(result)
    cotangent = torch.randn(output.shape, generator=generator)
    return [output, *torch.autograd.grad(output, leaves, cotangent, allow_unused=True)], layout


def check_operations(mesh, layouts=None):
    """Every operation, with each operand whole or split along each axis."""
    assert ON_SHARDS.keys() <= OPERATIONS.keys()
    for name, operation in OPERATIONS.items():
        expected, _ = outputs_and_gradients(operation, mesh, (None, None))
        for axes in layouts or itertools.product([None, 0, 1, 2], repeat=2):
            try:
                found, layout = outputs_and_gradients(operation, mesh, axes)
                torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
                if axes in ON_SHARDS.get(name, ()):
                    assert layout == {"split along": ON_SHARDS[name][axes], "gathers": 0}, layout
            except Exception as error:
                error.add_note(f"In {name!r}, split along {axes} over {mesh.size} ranks.")
                raise
