"""Train one model over several processes.

torchrun --nproc-per-node 2 examples/torchrun_training.py
"""

import os

os.environ["KERAS_BACKEND"] = "torch"

import keras
import numpy as np
import torch

from tensor_parallel_keras import TensorParallelKeras

# Every process runs this script and must be given the same data.
x = np.random.default_rng(0).normal(size=(256, 32)).astype("float32")
y = np.sin(x[:, :4])

model = keras.Sequential(
    [keras.Input((32,)), keras.layers.Dense(256, "relu", name="up"), keras.layers.Dense(4)]
)
tp = TensorParallelKeras(model, world_size=int(os.environ.get("WORLD_SIZE", 2)))
tp.compile("adam", "mse")
losses = tp.fit(x, y, epochs=3, verbose=0).history["loss"]

shapes = [shard.shape for shard in tp.local_shards()["up/kernel"]]
print(f"ranks {tp.runtime.ranks} hold {shapes}; loss {losses[0]:.3f} to {losses[-1]:.3f}")

if torch.distributed.is_initialized():
    torch.distributed.destroy_process_group()
