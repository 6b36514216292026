"""The wrapper on a mesh, each time with one fault in its data axis."""

import parity


def _wrapped(model, mesh):
    from tensor_parallel_keras import TensorParallelKeras

    return TensorParallelKeras(model, mesh=mesh)


def _unsummed(model, world_size, mesh):
    tp = _wrapped(model, mesh)
    if tp.runtime.batches:
        tp.runtime.batches.replicas.shared = list
    return tp


def _unsplit(model, world_size, mesh):
    from tensor_parallel_keras.runtimes.jax import runtime

    runtime.has_rows = lambda tensor, mesh: False
    return _wrapped(model, mesh)


UNSUMMED = parity.Engine.wrapping("unsummed", _unsummed, backends=("torch",))
UNSPLIT = parity.Engine.wrapping("unsplit", _unsplit, backends=("jax",))


@parity.case
def mlp():
    from keras import Input, Sequential, layers

    return Sequential([Input((8,)), layers.Dense(16, "tanh"), layers.Dense(4)])
