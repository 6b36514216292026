"""Small uses of each op that the TensorFlow runtime gives to DTensor, run split and whole."""

import keras
import numpy as np
import tensorflow as tf

from tensor_parallel_keras.runtimes.tensorflow import Runtime, dispatch, rules, variables
from tensor_parallel_keras.runtimes.tensorflow.schedule import Place

SHAPE = (4, 8, 12)
raw = tf.raw_ops
_rng = np.random.default_rng(0)


def other(x, *shape):
    """An ordinary operand, the same for both sides."""
    return tf.constant(np.random.default_rng(1).normal(size=shape), x.dtype)


def _unary(op):
    positive = op in ("Log", "Log1p", "Reciprocal", "Rsqrt", "Sqrt")
    name = "features" if op in ("Elu", "LeakyRelu", "Relu", "Relu6", "Selu", "Softplus") else "x"
    return lambda x: getattr(raw, op)(**{name: tf.abs(x) + 1 if positive else x})


def _binary(op):
    return lambda x: getattr(raw, op)(x=tf.abs(x), y=other(x, 8, 1))


ELEMENTWISE = {
    **{
        op: _unary(op)
        for op in """Abs Cos Elu Erf Erfc Exp Floor IsFinite IsNan LeakyRelu Log Log1p Neg OnesLike
        Reciprocal Relu Relu6 Rsqrt Selu Sigmoid Sign Sin Softplus Sqrt Square Tanh ZerosLike
        """.split()  # noqa: SIM905
    },
    **{
        op: _binary(op)
        for op in """Add AddV2 DivNoNan Equal Greater GreaterEqual Less LessEqual Maximum Minimum
        Mul NotEqual Pow RealDiv SquaredDifference Sub""".split()  # noqa: SIM905
    },
    "logic": lambda x: tf.where(~(x > 0) & (x > -1) | (x > 2), x, other(x, 12)),
    "elu_grad": lambda x: raw.EluGrad(gradients=x, outputs=other(x, *SHAPE)),
    "selu_grad": lambda x: raw.SeluGrad(gradients=x, outputs=other(x, *SHAPE)),
    "add_n": lambda x: tf.add_n([x, other(x, *SHAPE), x]),
    "cast": lambda x: tf.cast(x * 3, tf.int32),
}

ACROSS_AXES = {
    "bias": lambda x: tf.nn.bias_add(x, x[0, 0]),
    "bias_grad": lambda x: raw.BiasAddGrad(out_backprop=x),
    "outer": lambda x: tf.reduce_sum(x, 0, keepdims=True) * tf.reduce_mean(x, 1, keepdims=True),
    "mean": lambda x: tf.reduce_mean(x, [0, -1]),
    "max": lambda x: tf.reduce_max(x, 1),
    "min": lambda x: tf.reduce_min(x, [0, 2], keepdims=True),
    "all": lambda x: tf.reduce_all(x > -1.5, [0, 1]),
    "any": lambda x: tf.reduce_any(x > 2, [1, 2]),
    "count": lambda x: tf.reduce_sum(tf.cast(x > 0, tf.int32)),
    "l2": tf.nn.l2_loss,
    "softmax": tf.nn.softmax,
    "matmul": lambda x: tf.matmul(tf.reshape(x, (32, 12)), other(x, 8, 12), transpose_b=True),
    "gram": lambda x: tf.matmul(x, x, transpose_a=True),
    "batch": lambda x: tf.matmul(x, other(x, 12, 4)),
    "spread": lambda x: tf.matmul(other(x, 2, 1, 4, 8), x),
    "einsum": lambda x: tf.einsum("abc,dbc->adb", x, other(x, 4, 8, 12)),
    "ellipsis": lambda x: tf.einsum("...c,cd->...d", x, other(x, 12, 4)),
    "lone": lambda x: tf.einsum("abc,cd->ad", x, other(x, 12, 4)),
    "swap": lambda x: tf.einsum("abc->ca", x),
    "rows": lambda x: tf.gather(tf.reduce_sum(x, 0), [[7, 0, 7], [3, 4, 1]]),
    "merge": lambda x: tf.reshape(x, (4, -1)),
    "divide": lambda x: tf.reshape(x, (1, 4, 4, 2, 1, 4, 3)),
    "regroup": lambda x: tf.reshape(x, (8, 4, 12)),
    "squeeze": lambda x: tf.squeeze(tf.expand_dims(x, 1) * 2, 1),
    "transpose": lambda x: tf.transpose(x, (2, 0, 1)),
    "tile": lambda x: tf.tile(x, (1, 2, 1)),
    "broadcast": lambda x: tf.broadcast_to(tf.expand_dims(x, 2), (3, 4, 8, 2, 12)),
    "slice": lambda x: tf.slice(x, (0, 2, 0), (-1, 4, 12)),
    "strided": lambda x: x[..., None, 1:7, :],
    "index": lambda x: x[1, :, -3:],
    "step": lambda x: x[:, ::-1, ::2],
    "pad": lambda x: tf.pad(x, [(0, 0), (1, 3), (0, 0)]),
    "concat": lambda x: tf.concat([x, other(x, 4, 4, 12), x], -2),
    "split": lambda x: tf.split(x, 2, -1)[1],
    "split_v": lambda x: tf.split(x, [2, 6], 1)[1],
    "stack": lambda x: tf.stack([x, other(x, *SHAPE)], -2),
    "unstack": lambda x: tf.unstack(x, axis=0)[2],
}

UNKNOWN = {
    "top_k": lambda x: tf.math.top_k(x, 3).values,
    "cumsum": lambda x: tf.cumsum(x, 2) * x,
    "mask": lambda x: tf.reduce_sum(tf.boolean_mask(x, x[:, 0, 0] > 0), 0) * x,
    "scan": lambda x: tf.scan(lambda a, b: tf.tanh(a) + b, x),
    "cond": lambda x: tf.cond(tf.reduce_sum(x) > 0, lambda: x * x, lambda: tf.sin(x)),
    "case": lambda x: tf.switch_case(tf.argmax(x[0, 0], output_type="int32"), [lambda: -x] * 2),
    "random": lambda x: x * tf.random.stateless_normal(SHAPE, [1, 2]),
    "text": lambda x: tf.strings.length(tf.strings.as_string(x, precision=1)),
    "diagonal": lambda x: tf.einsum("aab->ab", tf.reshape(x, (4, 4, 24))),
    "empty": lambda x: tf.concat([x[:0] * 2, x], 0),
}


def compare(uses, axis, world_size, dtype="float32", tolerance=1e-5):
    """Check each use's value and gradient on an input split along `axis`; return DTensor's ops."""
    runtime = Runtime(world_size)
    value = _rng.normal(size=SHAPE)
    plain, split = (keras.Variable(value, dtype=dtype) for _ in range(2))
    variables.move(split, "x", runtime.mesh, axis)

    def run(variable):
        results = {}
        for name, use in uses.items():
            with tf.GradientTape() as tape:
                y = results[name] = use(tf.convert_to_tensor(variable))
            if y.dtype.is_floating:
                gradient = tape.gradient(y, variable, other(y, *y.shape))
                if gradient is not None:
                    results[f"gradient of {name}"] = tf.convert_to_tensor(gradient)
        return results

    function = tf.function(lambda: run(split), autograph=False).get_concrete_function()
    found, expected = function(), run(plain.value)
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape), name
        a, b = (each.numpy().astype("float64") for each in (found[name], tensor))
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * abs(b).max(), err_msg=name)
    (program,) = dispatch._functions[function.inference_fn].values()
    on_mesh = [stage for stage in program.stages if stage.place is Place.MESH]
    return {task.node.op for stage in on_mesh for task in stage.tasks}


def untested(ops):
    return set(rules.RULES) - ops - set(rules.ASSIGNS)
