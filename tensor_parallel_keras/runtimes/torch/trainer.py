"""What Keras' torch trainer needs changed to train one model that is spread over the ranks."""

import warnings
from typing import Any

import keras

from tensor_parallel_keras.runtimes.torch import private
from tensor_parallel_keras.runtimes.torch.moves import forward_pass
from tensor_parallel_keras.runtimes.torch.optimizers import step_in_blocks
from tensor_parallel_keras.runtimes.torch.runtime import Runtime, split_variable, whole_output
from tensor_parallel_keras.runtimes.torch.tensor import SplitTensor


class Trainer(private.SingleReplicaModel):
    runtime: Runtime

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with forward_pass():
            return keras.tree.map_structure(whole_output, super().__call__(*args, **kwargs))

    def compile(self, *args: Any, **kwargs: Any) -> None:
        super().compile(*args, **kwargs)
        if self.jit_compile:
            warnings.warn(
                "torch.compile cannot trace split tensors, so jit_compile=True has no effect.",
                stacklevel=3,
            )
        if self.optimizer is not None:
            _adapt(self.optimizer)

    def fit(self, *args: Any, **kwargs: Any) -> keras.callbacks.History:
        self.runtime.mesh.share_random_state()
        return super().fit(*args, **kwargs)

    def train_on_batch(self, *args: Any, **kwargs: Any) -> Any:
        self.runtime.mesh.share_random_state()
        return super().train_on_batch(*args, **kwargs)


def _zeros_without_memory(shape: Any, dtype: Any = None) -> Any:
    return keras.ops.zeros((), dtype).expand(shape)


def _adapt(optimizer: keras.Optimizer) -> None:
    """Make the optimizer, and any inside it, split each slot like its weight and step in blocks."""
    add_whole = type(optimizer).add_variable_from_reference
    inherited = add_whole is keras.Optimizer.add_variable_from_reference

    def add_slot(reference_variable: Any, *args: Any, **kwargs: Any) -> keras.Variable:
        if not isinstance(weight := getattr(reference_variable, "value", None), SplitTensor):
            return add_whole(optimizer, reference_variable, *args, **kwargs)
        if len(args) < 2 and kwargs.get("initializer", "zeros") == "zeros" and inherited:
            kwargs["initializer"] = _zeros_without_memory
        slot = add_whole(optimizer, reference_variable, *args, **kwargs)
        split_variable(slot, slot.value, weight.cut)
        return slot

    optimizer.add_variable_from_reference = add_slot
    private.offer_steps(optimizer, step_in_blocks)
    for inner in [
        getattr(optimizer, "inner_optimizer", None),
        *getattr(optimizer, "optimizers", ()),
    ]:
        if inner is not None:
            _adapt(inner)
