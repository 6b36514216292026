"""What Keras' torch trainer needs changed to train one model that is spread over the ranks."""

import warnings
from typing import Any

import keras

from tensor_parallel_keras.runtimes.torch import private
from tensor_parallel_keras.runtimes.torch.moves import forward_pass
from tensor_parallel_keras.runtimes.torch.runtime import Runtime, whole_output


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
            self.runtime.adapt(self.optimizer)

    def fit(self, *args: Any, **kwargs: Any) -> keras.callbacks.History:
        self.runtime.mesh.share_random_state()
        return super().fit(*args, **kwargs)

    def train_on_batch(self, *args: Any, **kwargs: Any) -> Any:
        self.runtime.mesh.share_random_state()
        return super().train_on_batch(*args, **kwargs)
