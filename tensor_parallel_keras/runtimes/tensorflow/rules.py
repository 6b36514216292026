"""The ops that DTensor is trusted with, and the axes along which each can be split.

A rule labels the axes of an op's inputs and outputs, as an einsum equation does. Splitting a label
splits every axis that has it, and the ranks combine their results if no output has it. An axis
labelled None stays whole. An op with no rule never reaches DTensor, which lacks many and gets some
wrong in silence. tests/engine/test_tensorflow_ops.py checks every op here on every axis.
"""

import math
import string
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import tensorflow as tf

from tensor_parallel_keras.runtimes.tensorflow.graph import (
    ASSIGNS,
    READ,
    AttrValue,
    Node,
    Value,
    is_lookup,
)

Labels = Sequence[Hashable]


@dataclass(frozen=True)
class Signature:
    inputs: Sequence[Labels]
    outputs: Sequence[Labels]


ELEMENTWISE = """
    Abs Add AddN AddV2 Cast Cos DivNoNan Elu EluGrad Equal Erf Erfc Exp Floor Greater GreaterEqual
    IsFinite IsNan LeakyRelu LeakyReluGrad Less LessEqual Log Log1p LogicalAnd LogicalNot LogicalOr
    Maximum Minimum Mul Neg NotEqual OnesLike Pow RealDiv Reciprocal ReciprocalGrad Relu Relu6
    Relu6Grad ReluGrad Rsqrt RsqrtGrad SelectV2 Selu SeluGrad Sigmoid SigmoidGrad Sign Sin Softplus
    Sqrt SqrtGrad Square SquaredDifference Sub Tanh TanhGrad ZerosLike
""".split()  # noqa: SIM905
PRODUCTS = ("MatMul", "BatchMatMulV2", "Einsum", "GatherV2")
RESHAPES = ("Reshape", "ExpandDims", "Squeeze")
_DTYPES = (tf.float16, tf.bfloat16, tf.float32, tf.float64, tf.int32, tf.int64, tf.bool)


def signature(node: Node) -> Signature | None:
    """None where DTensor is not to run this node."""
    if node.op not in RULES:
        return None
    fixed = settings(node.op, len(node.inputs))
    ready = all(
        value.constant is not None if index in fixed else _suits(value)
        for index, value in enumerate([*node.inputs, *node.outputs])
    )
    return RULES[node.op](node) if ready else None


def settings(op: str, inputs: int) -> range:
    """The positions of the inputs that say what to do, such as an axis, and hold no data."""
    if op == "Split":
        return range(1)
    if op in ("ConcatV2", "GatherV2"):
        return range(inputs - 1, inputs)
    if RULES.get(op) in (_reduce, _reshape, _transpose, _resize, _split):
        return range(1, inputs)
    return range(0)


def _suits(value: Value) -> bool:
    return (value.stored or value.dtype) in _DTYPES and bool(value.shape.num_elements())


def _axes(value: Value, skip: Sequence[int] = ()) -> list[int | None]:
    rank = value.shape.rank
    return [None if axis in skip or axis - rank in skip else axis for axis in range(rank)]


def _setting(value: Value) -> list[int]:
    assert value.constant is not None
    return value.constant.reshape(-1).tolist()


def _aligned(shape: Sequence[int], target: Sequence[int]) -> list[int | None]:
    """The labels of a shape that is broadcast to `target`."""
    first = len(target) - len(shape)
    return [axis if size == target[axis] else None for axis, size in enumerate(shape, first)]


def _elementwise(node: Node) -> Signature:
    (output,) = node.outputs
    return Signature([_aligned(v.shape, output.shape) for v in node.inputs], [_axes(output)])


def _variable(node: Node) -> Signature | None:
    if any(value.shape != node.inputs[0].shape for value in node.inputs):
        return None
    return Signature([_axes(v) for v in node.inputs], [_axes(v) for v in node.outputs])


def _channels_last(node: Node) -> bool:
    return "data_format" not in node.attrs or node.attrs["data_format"].s == b"NHWC"


def _bias_add(node: Node) -> Signature | None:
    return _elementwise(node) if _channels_last(node) else None


def _bias_add_grad(node: Node) -> Signature | None:
    labels = _axes(node.inputs[0])
    return Signature([labels], [labels[-1:]]) if _channels_last(node) else None


def _matmul(node: Node) -> Signature:
    def flipped(*names: str) -> bool:
        return any(node.attrs[name].b for name in names if name in node.attrs)

    batch = node.outputs[0].shape[:-2]
    a, b = (_aligned(value.shape[:-2], batch) for value in node.inputs)
    left = "ki" if flipped("transpose_a", "adj_x") else "ik"
    right = "jk" if flipped("transpose_b", "adj_y") else "kj"
    return Signature([[*a, *left], [*b, *right]], [[*range(len(batch)), *"ij"]])


def _einsum(node: Node) -> Signature | None:
    equation = node.attrs["equation"].s.decode()
    terms = equation.replace("->", ",").split(",")
    values = [*node.inputs, *node.outputs]
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)
    sizes: dict[str, int] = {}
    for index, (term, value) in enumerate(zip(terms, values, strict=True)):
        hidden = value.shape.rank - len(term.replace("...", ""))
        term = terms[index] = term.replace("...", spare[len(spare) - hidden :])
        agree = all(sizes.setdefault(x, n) == n for x, n in zip(term, value.shape, strict=True))
        if not agree or len(set(term)) < len(term):
            return None
    # DTensor does not read an ellipsis.
    spelled = ",".join(terms[:-1]) + "->" + terms[-1]
    node.attrs = {**node.attrs, "equation": AttrValue(s=spelled.encode())}
    return Signature(terms[:-1], terms[-1:])


def _gather(node: Node) -> Signature | None:
    if not is_lookup(node):
        return None
    whole = [None] * node.inputs[1].shape.rank
    return Signature([["row", "column"], whole], [[*whole, "column"]])


def _reduce(node: Node) -> Signature | None:
    source, (output,) = node.inputs[0], node.outputs
    if node.op == "Mean" and not source.dtype.is_floating:
        return None
    kept = _axes(source, _setting(node.inputs[1]))
    if output.shape.rank < source.shape.rank:
        kept = [label for label in kept if label is not None]
    return Signature([_axes(source)], [kept])


def _l2_loss(node: Node) -> Signature:
    return Signature([_axes(node.inputs[0])], [[]])


def _softmax(node: Node) -> Signature:
    labels = _axes(node.inputs[0], [-1])
    return Signature([labels], [labels])


def _reshape(node: Node) -> Signature:
    """Two axes hold the same shards if as many entries come before the one as before the other."""

    def starts(shape: Sequence[int]) -> list[int | None]:
        return [math.prod(shape[:axis]) if size > 1 else None for axis, size in enumerate(shape)]

    before, after = starts(node.inputs[0].shape.as_list()), starts(node.outputs[0].shape.as_list())
    return Signature(
        [[label if label in after else None for label in before]],
        [[label if label in before else None for label in after]],
    )


def _transpose(node: Node) -> Signature:
    source = node.inputs[0]
    return Signature([_axes(source)], [[x % source.shape.rank for x in _setting(node.inputs[1])]])


def _resize(node: Node) -> Signature:
    """For ops that leave alone each axis whose size they keep."""
    labels = _aligned(node.inputs[0].shape, node.outputs[0].shape)
    return Signature([labels], [[x if x in labels else None for x in _axes(node.outputs[0])]])


def _concat(node: Node) -> Signature:
    labels = _axes(node.outputs[0], _setting(node.inputs[-1]))
    return Signature([labels] * (len(node.inputs) - 1), [labels])


def _split(node: Node) -> Signature:
    if node.op == "Split":
        labels = _axes(node.inputs[1], _setting(node.inputs[0]))
        return Signature([[], labels], [labels] * len(node.outputs))
    labels = _axes(node.inputs[0], _setting(node.inputs[2]))
    return Signature([labels], [labels] * len(node.outputs))


def _stack(node: Node) -> Signature:
    stacked = node.outputs[0] if node.op == "Pack" else node.inputs[0]
    labels = _axes(stacked, [node.attrs["axis"].i if "axis" in node.attrs else 0])
    parts = [label for label in labels if label is not None]
    if node.op == "Pack":
        return Signature([parts] * len(node.inputs), [labels])
    return Signature([labels], [parts] * len(node.outputs))


RULES: dict[str, Callable[[Node], Signature | None]] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    **dict.fromkeys((READ, *ASSIGNS), _variable),
    **dict.fromkeys(("MatMul", "BatchMatMulV2"), _matmul),
    **dict.fromkeys(("Sum", "Mean", "Max", "Min", "All", "Any"), _reduce),
    **dict.fromkeys(RESHAPES, _reshape),
    **dict.fromkeys(("BroadcastTo", "Tile", "Slice", "Pad"), _resize),
    **dict.fromkeys(("Split", "SplitV"), _split),
    **dict.fromkeys(("Pack", "Unpack"), _stack),
    "BiasAdd": _bias_add,
    "BiasAddGrad": _bias_add_grad,
    "ConcatV2": _concat,
    "Einsum": _einsum,
    "GatherV2": _gather,
    "L2Loss": _l2_loss,
    "Softmax": _softmax,
    "Transpose": _transpose,
}
