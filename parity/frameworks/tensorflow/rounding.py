"""Random rounding on TensorFlow: of each operation's results, as its graph is traced."""

from collections import OrderedDict
from collections.abc import Callable, Sequence

import tensorflow as tf

from parity.core.arrays import eps_of
from parity.frameworks import Function, Tensors
from parity.frameworks.rounding import last_bit_moves, of_log_sum
from parity.frameworks.tensorflow import private

_BITS = {tf.float32: tf.int32, tf.bfloat16: tf.int16, tf.float16: tf.int16}
_ONLY_MOVE_VALUES = """
    Abs BroadcastTo ConcatV2 Const ExpandDims Fill GatherNd GatherV2 Identity IdentityN Max Maximum
    Min Minimum Neg Pack Pad PadV2 Placeholder ReadVariableOp Relu ReluGrad Reshape ResourceGather
    ReverseV2 Roll Select SelectV2 Slice Split SplitV Squeeze StopGradient StridedSlice
    StridedSliceGrad Tile TopKV2 Transpose Unpack
"""
_EXACT = frozenset(_ONLY_MOVE_VALUES.split())
_LOG_SUMS = ("LogSoftmax", "SoftmaxCrossEntropyWithLogits", "SparseSoftmaxCrossEntropyWithLogits")


def in_a_graph(tensor: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    """Rounded, with the gradient of the tensor itself. A seed of 0 changes nothing."""
    if not isinstance(tensor, tf.Tensor) or tensor.dtype not in _BITS:
        return tensor
    value, ints = tf.stop_gradient(tensor), _BITS[tensor.dtype]
    moves = (seed != 0) & tf.math.is_finite(value) & (value != tf.floor(value))
    bits = tf.bitcast(value, ints) + tf.cast(_moves(value, seed), ints)
    return tensor + tf.where(moves, tf.bitcast(bits, value.dtype) - value, tf.zeros_like(value))


def function(plain: Function) -> Callable[[Tensors, int], Tensors]:
    """It has to be traceable. A loop or a branch counts as one operation."""

    def traced(names: Sequence[str], values: Sequence[tf.Tensor], seed: tf.Tensor) -> Tensors:
        def replaced(
            kind: str, inputs: Sequence[tf.Tensor], outputs: list[tf.Tensor]
        ) -> list[tf.Tensor]:
            if kind in _EXACT or (kind == "Cast" and inputs[0].dtype.size <= outputs[0].dtype.size):
                return outputs
            if kind in _LOG_SUMS and (first := outputs[0]).dtype in _BITS:
                error = of_log_sum(eps_of(first.dtype.name), inputs[0].shape[-1] or 1)
                outputs[0] += (
                    tf.cast(_moves(tf.stop_gradient(first), seed + 1), first.dtype) * error
                )
            return [in_a_graph(each, seed) for each in outputs]

        with private.replacing_results(replaced):
            return OrderedDict(plain(dict(zip(names, values, strict=True))))

    run = tf.function(traced, autograph=False)
    return lambda tensors, seed: run(tuple(tensors), tuple(tensors.values()), tf.constant(seed))


def _moves(value: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    sizes = tf.cast(tf.bitcast(tf.abs(value), _BITS[value.dtype]), tf.int32)
    return last_bit_moves(sizes, seed, tf.bitwise.right_shift)
